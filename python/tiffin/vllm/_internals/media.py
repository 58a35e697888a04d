"""Identifies a request's images, audio and video by the tensors that the model receives."""

import threading
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from tiffin.vllm._content_labels import ContentLabels
from tiffin.vllm._log import warn
from tiffin.vllm._tensor_digests import sha256


class MediaIdentifier:
    """Thread-safe. A non-empty `refusal` is the reason why this engine cannot identify media.

    vLLM's identifier is not enough. It does not cover the processor's files, and with processor
    arguments it looks like a content digest even if it comes from a client's `uuid`.
    """

    def __init__(self, refusal: str) -> None:
        self._refusal = refusal
        self._lock = threading.Lock()
        self._contents = ContentLabels()
        # Keyed by the `id` of an input, which vLLM's cache reuses for every repeat of the item.
        self._digests: dict[int, str] = {}

    def identify(self, item: Any) -> str | None:
        """Return None if the item's content cannot be identified."""
        if reason := self._refusal or _unsupported_reason(item):
            warn("media", "a request skips the store from a media item onwards, because %s", reason)
            return None
        digest = self._digest_of(item.data)
        with self._lock:
            is_only = self._contents.put(item.identifier, digest)
        if not is_only:
            # vLLM may use either content, since its own caches are keyed by the identifier.
            warn("media", "a request skips the store from a media item whose `uuid` was reused")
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


def _unsupported_reason(item: Any) -> str:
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
