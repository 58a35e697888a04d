"""Describes one worker's KV tensors, and wraps them as `kv.Pages`.

Only a worker sees its tensors, and only the scheduler sees all ranks. So each worker describes its
layers in the handshake, and `merge_handshakes` decides how they are stored.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from tiffin import kv
from tiffin.errors import InvalidArgument
from tiffin.vllm._messages import LayerInfo, PageFormat, Rank, ShardCoords, TransferSetup

# The tokens in a stored block of the canonical form: the smallest block size of vLLM on a GPU.
CANONICAL_TOKENS = 16
# In `CacheLayer.row_content`, this precedes the name of a back end that shares with no other.
BACK_END_PREFIX = ", written by "
FLOAT_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class WorkerRanks:
    """A worker's pipeline, tensor and context-parallel ranks."""

    stage: int = 0
    tensor_rank: int = 0
    context_rank: int = 0


@dataclass(frozen=True)
class CacheLayer:
    name: str
    tensor: torch.Tensor  # [kernel blocks, heads, states, content], with any strides.
    block_states: int  # The states in one scheduler block, usually one for each token.
    content: str  # Everything that defines the bytes' meaning, except the order of the axes.
    row_content: str = ""  # The same for one head's row of one token, if that stands on its own.
    canonical_refusal: str = ""  # If set, why it may not.
    shard_coords: ShardCoords = (0, 0)


@dataclass(frozen=True)
class CacheGroup:
    """The layers on this rank that share one block table."""

    group_id: int  # The index of vLLM's KV cache group.
    layers: Sequence[CacheLayer]
    block_tokens: int
    attention: kv.Attention = kv.Attention.FULL
    window: int = 0


class WorkerCache:
    """One worker's KV tensors. Raises `InvalidArgument` for an unsupported cache.

    `layer_order` lists the model's layers in execution order, with or without a cache.
    `waits_for_layers` is true if every layer calls the connector before it reads its pages.
    """

    def __init__(
        self,
        groups: Sequence[CacheGroup],
        layer_order: Sequence[str],
        waits_for_layers: bool = False,
    ) -> None:
        self.waits_for_layers = waits_for_layers
        self.layers: list[LayerInfo] = []
        # For each layer: the tensor of `LayerInfo.as_laid_out`, and that of `LayerInfo.canonical`.
        self.tensors: list[tuple[Any, Any]] = []
        # For each name: an index into `layers`, of the last one that is read by then.
        self.layer_indices: dict[str, int] = {}
        by_name = {layer.name: (group, layer) for group in groups for layer in group.layers}
        for name in layer_order:
            if name in by_name:
                self._add(*by_name[name])
            self.layer_indices[name] = max(0, len(self.layers) - 1)

    def pages(self, setup: TransferSetup, rank: Rank) -> kv.Pages | None:
        """Return the pages that this rank loads and saves, or None if it has none."""
        mine = setup.assignments[rank]
        if not any(mine):
            return None
        tensors = [plain if setup.canonical_refusal else rows for plain, rows in self.tensors]
        return kv.Pages(
            setup.layout,
            [None if each is None else [tensors[index] for index in each.layers] for each in mine],
            [0 if each is None else each.shard for each in mine],
            shared=[each is not None and each.is_shared for each in mine],
            stage=rank[0],
            savers=[(0, 1) if each is None else each.savers for each in mine],
        )

    def _add(self, group: CacheGroup, layer: CacheLayer) -> None:
        rows = layer.tensor
        if rows.ndim != 4 or rows.stride(-1) != 1:
            raise InvalidArgument("a layer's cache is not [blocks, heads, tokens, content]")
        if rows.dtype not in FLOAT_DTYPES:
            rows = rows.view(torch.uint8)
        pages, axes = _in_memory_order(rows, layer.block_states)
        as_laid_out = PageFormat(
            group.group_id,
            group.block_tokens,
            group.attention,
            group.window,
            str(rows.dtype).removeprefix("torch."),
            tuple(pages.shape[1:]),
            f"{layer.content} {axes}",
        )
        refusal = layer.canonical_refusal
        if not refusal and rows.shape[2] % CANONICAL_TOKENS:
            refusal = f"its blocks of {rows.shape[2]} tokens are no multiple of {CANONICAL_TOKENS}"
        canonical = replace(as_laid_out, shape=tuple(rows.shape[1:]), content=layer.row_content)
        self.layers.append(
            LayerInfo(
                layer.name, layer.shard_coords, as_laid_out, None if refusal else canonical, refusal
            )
        )
        self.tensors.append((pages, rows))


def _in_memory_order(tensor: torch.Tensor, block_states: int) -> tuple[torch.Tensor, list[int]]:
    """Return a layer as pages whose axes are in memory order, and that order."""
    # One scheduler block may span several kernel blocks.
    pages = tensor.unflatten(0, (-1, block_states // tensor.shape[2]))
    axes = sorted(
        (axis for axis in (1, 2, 3) if pages.shape[axis] > 1), key=lambda axis: -pages.stride(axis)
    )
    return pages.permute(0, *(axis for axis in (1, 2, 3) if axis not in axes), *axes, 4), axes
