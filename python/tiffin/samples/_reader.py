"""Defines `Reader`, with which a trainer receives samples."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any, Literal, TypeAlias, TypeVar

import numpy as np

from tiffin._options import Key
from tiffin._store import Store
from tiffin.errors import InvalidArgument, Timeout
from tiffin.samples._arguments import checked_store, format_key, key_bytes, positive_int, seconds
from tiffin.samples._fork import PerProcess
from tiffin.samples._format import IDENTITY_BYTES, parse
from tiffin.samples._gpu_read import read_to_gpu
from tiffin.samples._remover import DEFAULT_ATTEMPTS, MAX_ATTEMPTS, Removal, Remover
from tiffin.samples._tensors import Array, NumpyTensors, TorchTensors, new_memory, raw_array_at

Sample: TypeAlias = dict[str, Any]
T = TypeVar("T")

# In a cluster a key can be listed for a moment after its replica node has gone.
_UNREADABLE_PAUSE_SECONDS = 0.05


class Reader(PerProcess):
    """Waits for samples, and returns each as a dict of tensors on `device`.

    `timeout` is how long a call waits for its sample to be put, before it raises `Timeout`. A call
    that raises leaves the sample stored. A failed removal is tried up to `remove_attempts` times.
    A reader is safe to share between threads and across fork.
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
            store, positive_int(MAX_ATTEMPTS, remove_attempts, "remove_attempts")
        )
        self._tensors = TorchTensors(device) if framework == "torch" else NumpyTensors(device)
        super().__init__()

    def _reset(self) -> None:
        # The last sample whose removal was interrupted by Ctrl-C. The store may no longer have it.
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
        """Wait for a sample, and yield it without a copy. Remove it if the block ends normally.

        The tensors are read-only. PyTorch cannot enforce that, and writing to one kills the
        process. The dict is emptied after the block. A tensor that you keep stays valid, and keeps
        the sample's memory in use. On a device other than the CPU, the tensors are copies.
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
        """Remove the key as `take` would, for example after all ranks have read it."""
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
        wait_seconds = self._timeout if timeout is None else seconds(timeout)
        deadline = time.monotonic() + wait_seconds
        # Wait for a pending removal, or the sample that was already taken would be returned again.
        if not self._remover.wait_for_retries(wait_seconds, key):
            raise Timeout(
                f"the last sample {format_key(key)} is still being removed; check the node"
            )
        was_listed = False
        while (found := fetch(key)) is None:
            if was_listed:
                time.sleep(_UNREADABLE_PAUSE_SECONDS)
            if not self._wait_for_key(key, deadline):
                raise Timeout(
                    f"sample {format_key(key)} did not arrive in {wait_seconds:g} s; check that "
                    "its writer is running and has space, and that it was not taken or evicted"
                )
            was_listed = True
        return found

    def _wait_for_key(self, key: bytes, deadline: float) -> bool:
        if (remaining := deadline - time.monotonic()) > 0:
            with contextlib.suppress(Timeout):
                self._store.wait((key,), remaining)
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
        # A single read ensures that the header and the tensors come from the same put. The spare
        # byte detects a longer value that has replaced this one.
        memory = new_memory(size + 1)
        if self._store.get_into(key, memory, offset=0) != size:
            return None
        return self._unpack(key, memory[:size])

    def _view(self, key: bytes) -> tuple[Sample, bytes] | None:
        device = self._tensors.cuda_device
        if device is not None and (found := read_to_gpu(self._store, key, device)) is not None:
            return found
        with self._store.view(key) as data:
            # Each tensor keeps the array alive, and the array keeps the view alive.
            return None if data is None else self._unpack(key, np.frombuffer(data, np.uint8))

    def _unpack(self, key: bytes, value: Array) -> tuple[Sample, bytes]:
        sample = {
            field.name: self._tensors.make(field, raw_array_at(value, offset, field))
            for field, offset in parse(key, value.data, len(value))
        }
        return sample, value[:IDENTITY_BYTES].tobytes()
