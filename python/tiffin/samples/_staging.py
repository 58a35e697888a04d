"""The memory in which samples wait for the store."""

from collections.abc import Iterable, Sequence

from tiffin.errors import InvalidArgument
from tiffin.samples._format import aligned
from tiffin.samples._tensors import Array, Source, carrier_at, new_memory, new_pinned_memory


def staged_size(sources: Sequence[Source], copy: bool) -> int:
    return sum(aligned(source.field.size) for source in sources if _is_staged(source, copy))


def _is_staged(source: Source, copy: bool) -> bool:
    # Only the caller's thread knows the stream that a GPU's tensor must be read after.
    return copy or not source.is_on_host


class Staging:
    """One buffer, for one thread at a time.

    It keeps no account of what is taken. That follows from the queue, so an interrupted put can
    leak nothing.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        try:
            self._memory = new_memory(size)
        except (MemoryError, ValueError):
            raise InvalidArgument(
                f"buffer_size is {size} bytes, which this host cannot give; ask for less"
            ) from None
        self._is_pinned = False

    def find_room(self, size: int, taken: Iterable[tuple[int, int]]) -> int | None:
        """The lowest offset that fits, so that pages which are never needed are never touched."""
        start = 0
        for first, end in sorted(taken):
            if first - start >= size:
                break
            start = max(start, end)
        return start if start + size <= self.size else None

    def fill(self, offset: int, sources: Sequence[Source], copy: bool) -> list[Array]:
        """An array for each source: its copy from `offset` on, or itself."""
        if not self._is_pinned and any(source.is_on_cuda for source in sources):
            # The samples that wait in the old buffer keep it alive.
            self._memory, self._is_pinned = new_pinned_memory(self.size), True
        arrays = []
        for source in sources:
            if _is_staged(source, copy):
                arrays.append(carrier_at(self._memory, offset, source.field))
                source.copy_to(arrays[-1])
                offset += aligned(source.field.size)
            else:
                arrays.append(source.carrier)
        return arrays
