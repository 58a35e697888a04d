"""The staging buffer, which holds copies of samples until they are stored."""

from collections.abc import Iterable, Sequence

from tiffin.errors import InvalidArgument
from tiffin.samples._format import aligned
from tiffin.samples._tensors import Array, Source, new_memory, new_pinned_memory, raw_array_at


def staged_size(sources: Sequence[Source], copy: bool) -> int:
    return sum(aligned(source.field.size) for source in sources if _is_staged(source, copy))


def _is_staged(source: Source, copy: bool) -> bool:
    # A GPU tensor must be copied on the caller's thread, after the work on its current stream.
    return copy or not source.is_on_host


class Staging:
    """One buffer. It is not thread-safe.

    It does not track allocations. They are derived from the sender's queue, so an interrupted put
    cannot leak space.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        try:
            self._memory = new_memory(size)
        except (MemoryError, ValueError):
            raise InvalidArgument(
                f"buffer_size is {size} bytes, which this host cannot allocate; ask for less"
            ) from None
        self._is_pinned = False

    def find_space(self, size: int, taken: Iterable[tuple[int, int]]) -> int | None:
        """Return the lowest offset that fits, so that unneeded pages are never touched."""
        start = 0
        for first, end in sorted(taken):
            if first - start >= size:
                break
            start = max(start, end)
        return start if start + size <= self.size else None

    def fill(self, offset: int, sources: Sequence[Source], copy: bool) -> list[Array]:
        """Copy the sources that need staging to `offset`. Returns an array for every source."""
        if not self._is_pinned and any(source.is_on_cuda for source in sources):
            # The samples that wait in the old buffer keep it alive.
            self._memory, self._is_pinned = new_pinned_memory(self.size), True
        arrays = []
        for source in sources:
            if _is_staged(source, copy):
                arrays.append(raw_array_at(self._memory, offset, source.field))
                source.copy_to(arrays[-1])
                offset += aligned(source.field.size)
            else:
                arrays.append(source.raw)
        return arrays
