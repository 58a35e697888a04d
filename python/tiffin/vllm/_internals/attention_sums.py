"""Sums the bits of the attention weights, in a way that is independent of the number of ranks.

Engines with different numbers of ranks cannot compare checksums, so they identify their weights by
the files. These sums show whether the weights in memory differ all the same, as they do after a
patched loader. They ignore the order of the numbers, and skip quantised matrices.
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

from tiffin.vllm._cache_layout import FLOAT_DTYPES
from tiffin.vllm._internals.heads import attention_blocks

# Summing widens the numbers to 64 bits, which takes 32 MiB of GPU memory for this many.
_NUMBERS_AT_ONCE = 4 << 20


@torch.inference_mode()
def attention_sums(prefix: str, model: nn.Module) -> Iterator[tuple[str, str, int]]:
    """Yield an attention block, a shard of one of its matrices, and the shard's sum.

    Ranks that hold the same shard give it the same name.
    """
    for block_name, block, _ in attention_blocks(model):
        for name, layer in block.named_children():
            weight = getattr(layer, "weight", None) if isinstance(layer, LinearBase) else None
            if isinstance(weight, torch.Tensor) and weight.dtype in FLOAT_DTYPES and weight.numel():
                for shard, rows in _shards(layer, weight):
                    yield f"{prefix}.{block_name}", f"{name} {shard}", _sum_of_bits(rows)


def _shards(layer: LinearBase, weight: torch.Tensor) -> list[tuple[str, torch.Tensor]]:
    if not isinstance(layer, ColumnParallelLinear | RowParallelLinear):
        return [("whole", weight)]
    if not isinstance(layer, QKVParallelLinear):
        return [(str(layer.tp_rank), weight)]
    queries, kv_shard = (
        layer.num_heads * layer.head_size,
        layer.tp_rank // layer.num_kv_head_replicas,
    )
    return [(f"q {layer.tp_rank}", weight[:queries]), (f"kv {kv_shard}", weight[queries:])]


def _sum_of_bits(matrix: torch.Tensor) -> int:
    rows = max(1, _NUMBERS_AT_ONCE // max(1, matrix.shape[-1]))
    bits = matrix.view(torch.int32 if matrix.element_size() == 4 else torch.int16)
    return int(sum(part.sum(dtype=torch.int64) for part in bits.split(rows)))
