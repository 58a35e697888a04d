"""Finds out which of a model's KV heads a rank holds."""

from collections.abc import Iterator
from typing import Any

from torch import nn
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.linear import QKVParallelLinear

from tiffin.vllm._cache_layout import WorkerRanks
from tiffin.vllm._internals.callers import calling_models


def most_shards(spec: Any) -> int | None:
    """The most shards that tensor parallelism can split a layer's KV into, if the spec says."""
    return 1 if getattr(spec, "tp_replicated", False) else getattr(spec, "max_tp_shards", None)


def _attention_blocks(model: nn.Module) -> Iterator[tuple[nn.Module, nn.Module]]:
    """Yield each module that owns an attention layer, and that layer."""
    for block in model.modules():
        for layer in block.children():
            if isinstance(layer, AttentionLayerBase):
                yield block, layer


class HeadSharding:
    """Create it while the model runner registers its KV cache.

    With more ranks than KV heads, neighbouring ranks hold the same head, but the cache's spec does
    not say so. Nor does the model's config, since layers may differ. So ranks count as equal only
    if the projection that computes the layer's keys and values says that they are.
    """

    def __init__(self, config: Any, cache_config: Any, worker_ranks: WorkerRanks) -> None:
        self._ranks: int = config.parallel_config.tensor_parallel_size
        self._least_replicas: int = cache_config.kv_tp_replicas
        self._worker_ranks = worker_ranks
        self._layers = config.compilation_config.static_forward_context
        self._projections: dict[int, Any] = {}  # By the id of the attention layer.
        for model in calling_models():
            for block, layer in _attention_blocks(model):
                found = [one for one in block.children() if isinstance(one, QKVParallelLinear)]
                self._projections[id(layer)] = found[0] if len(found) == 1 else None

    def coords_of(self, name: str, spec: Any, group: Any) -> tuple[int, int]:
        """A rank's head shard and token shard. Ranks with equal results hold the same bytes."""
        shards = most_shards(spec) or self._projected_heads(name, spec) or self._ranks
        replicas = max(self._least_replicas, self._ranks // min(self._ranks, shards))
        return (
            self._worker_ranks.tensor_rank // replicas,
            self._worker_ranks.context_rank if group.dcp_sharded else 0,
        )

    def _projected_heads(self, name: str, spec: Any) -> int | None:
        projection = self._projections.get(id(self._layers.get(name)))
        if projection is None or projection.tp_size != self._ranks:
            return None
        is_its_input = projection.num_kv_heads == getattr(spec, "num_kv_heads", None)
        return int(projection.total_num_kv_heads) if is_its_input else None
