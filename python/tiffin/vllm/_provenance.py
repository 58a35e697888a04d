"""Which weights computed the KV that each request has.

vLLM keeps its own caches and its running requests across a change of weights. KV that builds on
those belongs to neither the old weights nor the new ones, and must not be saved.
"""

from collections.abc import Hashable
from typing import Any

from tiffin.vllm._labels import Labels
from tiffin.vllm._log import warn
from tiffin.vllm._lookups import Tracked, Weights


class Provenance:
    """`is_alone` says that no other connector loads KV into this engine."""

    def __init__(self, first_namespace: str, is_alone: bool) -> None:
        self._first_namespace = first_namespace
        self._is_alone = is_alone
        # vLLM's prefix cache, by the name and path of the adapter, which is all that it hashes.
        self._prefixes = Labels()
        # The same by the hash of a prompt's first block, from which all its other hashes follow.
        self._roots = Labels()
        self._encoder_outputs = Labels()

    def note(self, tracked: Tracked, start: int, preemptions: int, weights: Weights | None) -> None:
        """The request gets KV of `weights` from token `start` on. None stands for unknown ones."""
        request = tracked.request
        if start == 0 or preemptions != tracked.preemptions:
            tracked.preemptions = preemptions
            has_own_media = self._note_media(request, weights)
            has_own_prefix = start == 0 or self._prefix_is_of(request, weights)
            if weights is not None and not (has_own_media and has_own_prefix):
                warn(
                    "stale",
                    "requests that hit what vLLM cached before a change of weights are not saved; "
                    "call %s",
                    "reset_prefix_cache()" if has_own_media else "reset_encoder_cache()",
                )
                weights = None
        elif weights != tracked.weights:
            self._note_media(request, weights)
            weights = None
        tracked.weights = weights
        self._prefixes.put(_adapter_name(request), weights)
        if request.block_hashes:
            self._roots.put(request.block_hashes[0], weights)

    def clear_prefixes(self) -> None:
        self._prefixes.clear()
        self._roots.clear()

    def clear_encoder_outputs(self) -> None:
        self._encoder_outputs.clear()

    def _prefix_is_of(self, request: Any, weights: Weights | None) -> bool:
        # Another connector may go on serving the KV of the first weights.
        if weights is None or not (self._is_alone or weights.namespace == self._first_namespace):
            return False
        root = request.block_hashes[0] if request.block_hashes else None
        return self._prefixes.has_only(_adapter_name(request), weights) or (
            root in self._roots and self._roots.has_only(root, weights)
        )

    def _note_media(self, request: Any, weights: Weights | None) -> bool:
        """Whether any output of the encoder that vLLM has for the request is of these weights."""
        are_own = True
        for item in request.mm_features:
            # The two names differ if the adapter applies to the encoder.
            label = weights and (weights.namespace if item.identifier == item.mm_hash else weights)
            are_own &= self._encoder_outputs.put(item.identifier, label)
        return are_own


def _adapter_name(request: Any) -> Hashable:
    lora = request.lora_request
    return None if lora is None else (lora.lora_name, lora.lora_path)
