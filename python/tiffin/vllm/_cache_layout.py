"""Translates vLLM's KV cache groups and tensors into a `kv.Layout` and `kv.Pages`.

Only a worker sees its tensors, and only the scheduler sees all ranks. So each worker describes its
own parts in the handshake, and the scheduler merges the descriptions.
"""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, replace

import torch

from tiffin import kv
from tiffin.errors import InvalidArgument
from tiffin.vllm._messages import (
    CachePart,
    HandshakeMetadata,
    Rank,
    ShardAssignment,
    ShardCoords,
    TransferSetup,
)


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

    `layer_order` lists the layers in execution order. `interleave` is the number of consecutive
    tokens that context parallelism assigns to one rank. `waits_for_layers` is true if every layer
    calls the connector before it reads its pages.
    """

    def __init__(
        self,
        groups: Sequence[CacheGroup],
        layer_order: Sequence[str],
        stage: int = 0,
        interleave: int = 1,
        waits_for_layers: bool = False,
    ) -> None:
        self.parts: list[CachePart] = []
        self.tensors: list[list[torch.Tensor]] = []
        self.layer_indices = {name: index for index, name in enumerate(layer_order)}
        self.waits_for_layers = waits_for_layers
        for group in groups:
            by_format: dict[tuple[tuple[int, ...], str, ShardCoords], dict[str, torch.Tensor]] = {}
            for layer in group.layers:
                pages, axes = _as_pages(layer)
                page_format = f"{layer.content} {axes} {interleave}"
                kind = (tuple(pages.shape[1:]), page_format, layer.shard_coords)
                by_format.setdefault(kind, {})[layer.name] = pages
            for (shape, page_format, shard_coords), members in by_format.items():
                described = kv.Group(
                    name=" ".join(members),
                    layers=[self.layer_indices[name] for name in members],
                    dtype="uint8",
                    page_shape=shape,
                    block_tokens=group.block_tokens,
                    page_format=page_format,
                    attention=group.attention,
                    window=group.window,
                    stage=stage,
                )
                self.parts.append(CachePart(group.group_id, described, shard_coords))
                self.tensors.append(list(members.values()))

    def pages(self, setup: TransferSetup, rank: Rank, to_save: bool) -> kv.Pages | None:
        """Return the pages that this rank loads or saves, or None if it has none."""
        mine = [
            each if each and (each.saves or not to_save) else None
            for each in setup.assignments[rank]
        ]
        if not any(mine):
            return None
        tensors = [None if each is None else self.tensors[each.part] for each in mine]
        shards = [0 if each is None else each.shard for each in mine]
        shared = [each is not None and each.is_shared for each in mine]
        return kv.Pages(setup.layout, tensors, shards, shared=shared)


def merge_handshakes(
    ranks: Mapping[Rank, HandshakeMetadata], expected: Set[Rank], revision: str
) -> TransferSetup:
    """Merge all ranks' handshakes. Raises `InvalidArgument` if any rank is unsupported."""
    for cache in ranks.values():
        if cache.refusal:
            raise InvalidArgument(cache.refusal)
    # A scheduler that sees only its own rank would give every rank's heads the same keys.
    if ranks.keys() != expected:
        raise InvalidArgument(
            f"the scheduler sees only {len(ranks)} of the engine's {len(expected)} ranks, as "
            "under torchrun; set --distributed-executor-backend to mp or ray"
        )
    groups, group_ids = [], []
    assignments: dict[Rank, list[ShardAssignment | None]] = {rank: [] for rank in sorted(ranks)}
    for stage in sorted({stage for stage, _ in ranks}):
        stage_parts = {rank: ranks[rank].parts for rank in assignments if rank[0] == stage}
        first = next(iter(stage_parts.values()))
        if any(
            [part.group for part in parts] != [part.group for part in first]
            for parts in stage_parts.values()
        ):
            raise InvalidArgument(f"the ranks of stage {stage} have caches of different shapes")
        for index, part in enumerate(first):
            sharers: dict[ShardCoords, list[Rank]] = {}
            for rank, parts in stage_parts.items():
                sharers.setdefault(parts[index].shard_coords, []).append(rank)
            shards = sorted(sharers)
            token_shards = len({tokens for _, tokens in shards})
            groups.append(replace(part.group, shards=len(shards), context_shards=token_shards))
            group_ids.append(part.group_id)
            for rank, rank_assignments in assignments.items():
                if rank not in stage_parts:
                    rank_assignments.append(None)
                    continue
                coords = stage_parts[rank][index].shard_coords
                hosts = [ranks[sharer].host for sharer in sharers[coords]]
                saves, is_shared = sharers[coords][0] == rank, hosts.count(ranks[rank].host) > 1
                rank_assignments.append(
                    ShardAssignment(index, shards.index(coords), saves, is_shared)
                )
    formats = {rank: ranks[rank].document_format for rank in assignments if ranks[rank].parts}
    refusal = next((ranks[rank].document_refusal for rank in formats if not formats[rank]), "")
    if not refusal and not any(cache.has_rope for cache in ranks.values()):
        refusal = "the model has no rotary embedding"
    layout = kv.Layout("vllm", groups, revision)
    return TransferSetup(layout, group_ids, assignments, formats, refusal)


def _as_pages(layer: CacheLayer) -> tuple[torch.Tensor, list[int]]:
    """Return a layer as byte pages whose axes are in memory order, and that order."""
    tensor = layer.tensor
    if tensor.ndim != 4 or tensor.stride(-1) != 1:
        raise InvalidArgument("a layer's cache is not [blocks, heads, tokens, content]")
    # One scheduler block may span several kernel blocks.
    pages = tensor.view(torch.uint8).unflatten(0, (-1, layer.block_states // tensor.shape[2]))
    axes = sorted(
        (axis for axis in (1, 2, 3) if pages.shape[axis] > 1), key=lambda axis: -pages.stride(axis)
    )
    return pages.permute(0, *(axis for axis in (1, 2, 3) if axis not in axes), *axes, 4), axes
