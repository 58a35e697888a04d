"""Sums the bits of the weights, in a way that is independent of the number of ranks.

Engines with different numbers of ranks cannot compare checksums, so they identify their weights by
the files. These sums show whether the weights in memory differ all the same, as they do after a
patched loader. They cover unquantised linear layers, embeddings and norms, and ignore the order of
the numbers. Routed experts are left out, because an engine may hold only some of them.
"""

from collections.abc import Iterator

import torch
from torch import nn
from vllm.model_executor.layers.linear import (
    ColumnParallelLinear,
    LinearBase,
    QKVParallelLinear,
    RowParallelLinear,
)
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)

from tiffin.vllm._cache_layout import FLOAT_DTYPES

# Summing widens the numbers to 64 bits, which takes 32 MiB of GPU memory for this many.
_NUMBERS_AT_ONCE = 4 << 20


@torch.inference_mode()
def weight_sums(prefix: str, model: nn.Module) -> Iterator[tuple[str, str, int]]:
    """Yield a decoder layer, a shard of one of its weights, and the shard's sum.

    Totals by decoder layer do not depend on how a version of vLLM names or fuses its parts.
    Ranks that hold the same shard yield the same triple, so it counts once.
    """
    for name, layer in model.named_modules():
        weight = getattr(layer, "weight", None)
        if isinstance(weight, torch.Tensor) and weight.dtype in FLOAT_DTYPES and weight.numel():
            number = next(filter(str.isdigit, name.split(".")), "")
            for shard, rows in _shards(layer, weight):
                yield f"{prefix} {number}", f"{name} {shard}", _sum_of_bits(rows)


def _shards(layer: nn.Module, weight: torch.Tensor) -> list[tuple[str, torch.Tensor]]:
    if isinstance(layer, ParallelLMHead):  # No KV depends on it.
        return []
    if isinstance(layer, QKVParallelLinear):
        queries = layer.num_heads * layer.head_size
        kv_shard = layer.tp_rank // layer.num_kv_head_replicas
        return [(f"q {layer.tp_rank}", weight[:queries]), (f"kv {kv_shard}", weight[queries:])]
    # An embedding's padding is zeros.
    if isinstance(layer, ColumnParallelLinear | RowParallelLinear | VocabParallelEmbedding):
        return [(str(layer.tp_rank), weight)]
    # If the ranks split a norm, their sums differ, and so they are added up.
    return [("whole", weight)] if isinstance(layer, LinearBase) or weight.ndim == 1 else []


def _sum_of_bits(weight: torch.Tensor) -> int:
    rows = max(1, _NUMBERS_AT_ONCE * len(weight) // max(1, weight.numel()))
    bits = weight.view(torch.int32 if weight.element_size() == 4 else torch.int16)
    return int(sum(part.sum(dtype=torch.int64) for part in bits.split(rows)))
