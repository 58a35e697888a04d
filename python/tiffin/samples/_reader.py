"""The trainer's end."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any, Literal, TypeAlias, TypeVar

import numpy as np

from tiffin._options import Key
from tiffin._store import Store
from tiffin.errors import InvalidArgument, Timeout
from tiffin.samples._arguments import checked_store, from_one_to, key_bytes, seconds, shown
from tiffin.samples._fork import PerProcess
from tiffin.samples._format import IDENTITY_BYTES, parse
from tiffin.samples._gpu_read import read_to_gpu
from tiffin.samples._removals import DEFAULT_ATTEMPTS, MAX_ATTEMPTS, Removal, Remover
from tiffin.samples._tensors import Array, NumpyTensors, TorchTensors, carrier_at, new_memory

Sample: TypeAlias = dict[str, Any]
T = TypeVar("T")

# In a cluster a key can be listed for a moment although its holder is gone.
_UNREADABLE_PAUSE_SECONDS = 0.05


class Reader(PerProcess):
    """Waits for samples, and gives each as a dict of tensors on `device`.

    `timeout` is how long a call waits for its sample to be put, before it raises `Timeout`. A call
    that raises leaves the sample stored. It is safe to share between threads and across fork.
    """

    def __init__(
        self,
        store: Store,
        *,
        framework: Literal["torch", "numpy"] = "torch",
        device: Any = "cpu",
        timeout: float = 60.0,
        remove_attempts: int = DEFAULT_ATTEMPTS,
    ) -> None:
        if framework not in ("torch", "numpy"):
            raise InvalidArgument(f"framework is {framework!r}; give 'torch' or 'numpy'")
        self._store = checked_store(store)
        self._timeout = seconds(timeout)
        self._remover = Remover(
            store, from_one_to(MAX_ATTEMPTS, remove_attempts, "remove_attempts")
        )
        self._tensors = TorchTensors(device) if framework == "torch" else NumpyTensors(device)
        super().__init__()

    def _start_afresh(self) -> None:
        # The last sample whose removal Ctrl-C cut short. The store may have it no longer.
        self._interrupted: dict[bytes, Sample] = {}

    @property
    def unremoved(self) -> list[bytes]:
        """Keys whose removal is being retried, or was given up."""
        return self._remover.unremoved()

    def take(self, key: Key, timeout: float | None = None) -> Sample:
        """Wait for a sample, copy it, and remove it. A failed removal is retried, not raised."""
        name = key_bytes(key)
        if (sample := self._interrupted.pop(name, None)) is not None:
            return sample
        sample, identity = self._await(name, timeout, self._copy)
        try:
            self._remover.remove(Removal(name, identity, was_stored=True))
        except BaseException:
            self._interrupted = {name: sample}
            raise
        return sample

    def read(self, key: Key, timeout: float | None = None) -> Sample:
        """Wait for a sample and copy it, but leave it for others."""
        return self._await(key_bytes(key), timeout, self._copy)[0]

    @contextlib.contextmanager
    def borrow(
        self, key: Key, timeout: float | None = None, *, remove: bool = True
    ) -> Iterator[Sample]:
        """Wait for a sample, and give it in place. It is removed if the block ends normally.

        The tensors are read-only: torch does not know that, and writing to one ends the process.
        The dict is emptied after the block. A tensor that is kept stays valid, and keeps the
        sample's room taken. On another device than the CPU, the tensors are copies.
        """
        name = key_bytes(key)
        sample, identity = self._await(name, timeout, self._view)
        try:
            yield sample
        finally:
            sample.clear()
        if remove:
            self._remover.remove(Removal(name, identity, was_stored=True))

    def remove(self, key: Key) -> None:
        """Remove whatever the key has, as `take` would: for when all ranks have read it."""
        self._remover.remove(Removal(key_bytes(key), None, was_stored=True))

    def close(self) -> None:
        """Wait for the removals that are being retried, up to the timeout. The store stays open."""
        self._remover.close(self._timeout)

    def __enter__(self) -> "Reader":
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if not isinstance(error, KeyboardInterrupt):
            self.close()

    def _await(self, key: bytes, timeout: float | None, fetch: Callable[[bytes], T | None]) -> T:
        patience = self._timeout if timeout is None else seconds(timeout)
        deadline = time.monotonic() + patience
        # Or the sample that was taken before would be given again.
        if not self._remover.settle(patience, key):
            raise Timeout(f"the last sample {shown(key)} is still being removed; check the node")
        was_listed = False
        while (found := fetch(key)) is None:
            if was_listed:
                time.sleep(_UNREADABLE_PAUSE_SECONDS)
            if not self._arrives(key, deadline):
                raise Timeout(
                    f"sample {shown(key)} did not come in {patience:g} s; check that its writer "
                    "runs and has room, and that it was neither taken nor, unpinned, evicted"
                )
            was_listed = True
        return found

    def _arrives(self, key: bytes, deadline: float) -> bool:
        if (left := deadline - time.monotonic()) > 0:
            with contextlib.suppress(Timeout):
                self._store.wait((key,), left)
                return True
        return False

    def _copy(self, key: bytes) -> tuple[Sample, bytes] | None:
        if not self._tensors.is_on_host:
            return self._view(key)  # Moving the tensors to their device is the copy.
        (size,) = self._store.size_many((key,))
        if size is None:
            return None
        if not isinstance(size, int):
            raise type(size)(*size.args)
        # One read, so header and tensors are of one put. The spare byte shows a longer value that
        # has taken this one's place.
        memory = new_memory(size + 1)
        if self._store.get_into(key, memory, offset=0) != size:
            return None
        return self._unpack(key, memory[:size])

    def _view(self, key: bytes) -> tuple[Sample, bytes] | None:
        device = self._tensors.cuda_device
        if device is not None and (found := read_to_gpu(self._store, key, device)) is not None:
            return found
        with self._store.view(key) as data:
            # The array keeps the view, and each tensor the array.
            return None if data is None else self._unpack(key, np.frombuffer(data, np.uint8))

    def _unpack(self, key: bytes, value: Array) -> tuple[Sample, bytes]:
        sample = {
            field.name: self._tensors.make(field, carrier_at(value, offset, field))
            for field, offset in parse(key, value.data, len(value))
        }
        return sample, value[:IDENTITY_BYTES].tobytes()
