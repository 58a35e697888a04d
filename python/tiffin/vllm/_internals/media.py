"""Names a request's images, audio and video by what the model is given for them."""

import threading
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from tiffin.vllm._labels import Labels
from tiffin.vllm._log import warn
from tiffin.vllm._tensors import sha256


class MediaNamer:
    """For any number of threads. `refusal`, if given, says why this engine's media have no names.

    vLLM's identifier is not enough. It leaves out the processor's files, and with processor
    arguments it looks like a digest of the content even if it comes from a client's `uuid`.
    """

    def __init__(self, refusal: str) -> None:
        self._refusal = refusal
        self._lock = threading.Lock()
        self._contents = Labels()
        # By the id of an input, which vLLM's cache hands to every request that repeats it.
        self._digests: dict[int, str] = {}

    def name_of(self, item: Any) -> str | None:
        """None for an item whose content is not known."""
        if reason := self._refusal or _obstacle(item):
            warn("media", "a request skips the store from one of its media on, because %s", reason)
            return None
        digest = self._digest_of(item.data)
        with self._lock:
            is_only = self._contents.put(item.identifier, digest)
        if not is_only:
            # vLLM may compute with either, since its own caches go by the identifier.
            warn("media", "requests skip the store from media on whose `uuid` names two contents")
            return None
        return f"{item.modality} {item.identifier} {digest}"

    def _digest_of(self, data: Any) -> str:
        if not data:
            return ""
        if (digest := self._digests.get(id(data))) is None:
            fields = {name: field.data for name, field in data.items()}
            digest = self._digests[id(data)] = sha256(_tensors("", fields))
            weakref.finalize(data, self._digests.pop, id(data), None)
        return digest


def _obstacle(item: Any) -> str:
    if "uuid:" in item.identifier:
        return "a client's `uuid` does not identify the content"
    return "it came without its content" if item.is_metadata_only else ""


def _tensors(path: str, value: Any) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, Mapping | list | tuple):
        for name, part in sorted(value.items()) if isinstance(value, Mapping) else enumerate(value):
            yield from _tensors(f"{path}/{name}", part)
    elif isinstance(value, str | int | float | None):
        yield f"{path} is {value!r}", torch.empty(0)
    else:
        yield path, torch.as_tensor(value)
