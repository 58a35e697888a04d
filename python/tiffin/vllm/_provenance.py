"""Tracks which weights computed each request's KV.

vLLM keeps its own caches and its running requests across a weight change. KV that builds on those
belongs to neither the old nor the new weights, and must not be saved.

So each part of those caches gets a label: the weights that wrote to it, or "mixed" if several did.
Weights are identified by a namespace, which stands for the base model, and by an adapter's digest.
"""

from collections.abc import Hashable
from typing import Any

from tiffin.vllm._content_labels import ContentLabels
from tiffin.vllm._log import warn
from tiffin.vllm._lookups import RequestState, WeightsId


class Provenance:
    """`is_only_connector` is true if no other connector loads KV into this engine."""

    def __init__(self, first_namespace: str, is_only_connector: bool) -> None:
        self._first_namespace = first_namespace
        self._is_only_connector = is_only_connector
        # Labels vLLM's prefix cache, in one part for each adapter name and path. vLLM hashes only
        # those, so different adapter weights under one name share cached blocks.
        self._prefixes = ContentLabels()
        # Labels the same cache by a prompt's first block hash, from which the others derive.
        self._roots = ContentLabels()
        self._encoder_outputs = ContentLabels()

    def record(
        self, state: RequestState, start: int, preemptions: int, weights: WeightsId | None
    ) -> None:
        """Record that `weights` compute the request's KV from token `start`. None means unknown."""
        request = state.request
        # The request is starting or resuming. `state.preemptions` is -1 until its first step.
        if start == 0 or preemptions != state.preemptions:
            state.preemptions = preemptions
            media_match = self._record_media(request, weights)
            prefix_matches = start == 0 or self._prefix_matches(request, weights)
            if weights is not None and not (media_match and prefix_matches):
                warn(
                    "stale",
                    "requests that hit what vLLM cached before a change of weights are not saved; "
                    "call %s",
                    "reset_prefix_cache()" if media_match else "reset_encoder_cache()",
                )
                weights = None
        elif weights != state.weights:
            # The weights changed in mid-request. The new ones may encode its remaining media.
            self._record_media(request, weights)
            weights = None
        state.weights = weights
        self._prefixes.put(_adapter_name(request), weights)
        if request.block_hashes:
            self._roots.put(request.block_hashes[0], weights)

    def clear_prefixes(self) -> None:
        self._prefixes.clear()
        self._roots.clear()

    def clear_encoder_outputs(self) -> None:
        self._encoder_outputs.clear()

    def _prefix_matches(self, request: Any, weights: WeightsId | None) -> bool:
        # Another connector may still serve KV that the initial weights computed.
        if weights is None or not (
            self._is_only_connector or weights.namespace == self._first_namespace
        ):
            return False
        root = request.block_hashes[0] if request.block_hashes else None
        # If the adapter's part is mixed, a prompt whose root has only these weights is still safe.
        # `has_only` is true for an absent key, but a root may be absent because the table is full.
        return self._prefixes.has_only(_adapter_name(request), weights) or (
            root in self._roots and self._roots.has_only(root, weights)
        )

    def _record_media(self, request: Any, weights: WeightsId | None) -> bool:
        """Return whether these weights computed all of the request's cached encoder outputs."""
        all_match = True
        for item in request.mm_features:
            # vLLM's identifier differs from the media's hash if the adapter applies to the encoder.
            # Otherwise the output depends only on the base model, so the label omits the adapter.
            label = weights and (weights.namespace if item.identifier == item.mm_hash else weights)
            all_match &= self._encoder_outputs.put(item.identifier, label)
        return all_match


def _adapter_name(request: Any) -> Hashable:
    lora = request.lora_request
    return None if lora is None else (lora.lora_name, lora.lora_path)
