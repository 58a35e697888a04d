"""vLLM's cache groups and tensors, as a layout and its pages.

Only a worker sees its tensors, and only the scheduler sees all ranks. So each worker describes its
parts, and the scheduler joins them.
"""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, replace

import torch

from tiffin import kv
from tiffin.errors import InvalidArgument
from tiffin.vllm._messages import Duty, Part, Rank, RankCache, Setup


@dataclass(frozen=True)
class Position:
    """A worker's place among the ranks."""

    stage: int = 0
    tensor_rank: int = 0
    context_rank: int = 0


@dataclass(frozen=True)
class CacheLayer:
    name: str
    tensor: torch.Tensor  # [kernel blocks, heads, states, content], with any order in memory.
    block_states: int  # The states in one of the scheduler's blocks, usually one for each token.
    content: str  # Everything that gives the bytes their meaning, but for the order of the axes.
    share: tuple[int, int] = (0, 0)  # Which heads and which tokens this rank holds.


@dataclass(frozen=True)
class CacheGroup:
    """The layers on this rank that have one block table."""

    source: int  # The number of vLLM's group.
    layers: Sequence[CacheLayer]
    block_tokens: int
    attention: kv.Attention = kv.Attention.FULL
    window: int = 0


class OwnCache:
    """One worker's tensors. Raises `InvalidArgument` for a cache that cannot be served.

    `layer_order` names the layers in the order in which the model runs them. `interleave` is the
    run of tokens that context parallelism gives to one rank. `waits_for_layers` says that each
    layer calls the connector before it reads its pages.
    """

    def __init__(
        self,
        groups: Sequence[CacheGroup],
        layer_order: Sequence[str],
        stage: int = 0,
        interleave: int = 1,
        waits_for_layers: bool = False,
    ) -> None:
        self.parts: list[Part] = []
        self.tensors: list[list[torch.Tensor]] = []
        self.layer_numbers = {name: number for number, name in enumerate(layer_order)}
        self.waits_for_layers = waits_for_layers
        for group in groups:
            alike: dict[tuple[tuple[int, ...], str, tuple[int, int]], dict[str, torch.Tensor]] = {}
            for layer in group.layers:
                pages, axes = _as_pages(layer)
                kind = (tuple(pages.shape[1:]), f"{layer.content} {axes} {interleave}", layer.share)
                alike.setdefault(kind, {})[layer.name] = pages
            for (shape, page_format, share), members in alike.items():
                described = kv.Group(
                    name=" ".join(members),
                    layers=[self.layer_numbers[name] for name in members],
                    dtype="uint8",
                    page_shape=shape,
                    block_tokens=group.block_tokens,
                    page_format=page_format,
                    attention=group.attention,
                    window=group.window,
                    stage=stage,
                )
                self.parts.append(Part(group.source, described, share))
                self.tensors.append(list(members.values()))

    def pages(self, setup: Setup, rank: Rank, to_save: bool) -> kv.Pages | None:
        """None if this rank has nothing to move."""
        duties = [
            duty if duty and (duty.saves or not to_save) else None for duty in setup.duties[rank]
        ]
        if not any(duties):
            return None
        tensors = [None if duty is None else self.tensors[duty.part] for duty in duties]
        return kv.Pages(
            setup.layout, tensors, [0 if duty is None else duty.shard for duty in duties]
        )


def joined(ranks: Mapping[Rank, RankCache], expected: Set[Rank], revision: str) -> Setup:
    """Raises `InvalidArgument` with the reason, if any rank cannot be served."""
    for cache in ranks.values():
        if cache.refusal:
            raise InvalidArgument(cache.refusal)
    # A scheduler that sees only its own rank would give every rank's heads the same keys.
    if ranks.keys() != expected:
        raise InvalidArgument(
            f"the scheduler hears from {len(ranks)} of the engine's {len(expected)} ranks, as it "
            "does under torchrun; set --distributed-executor-backend to mp or ray"
        )
    groups, sources = [], []
    duties: dict[Rank, list[Duty | None]] = {rank: [] for rank in sorted(ranks)}
    for stage in sorted({stage for stage, _ in ranks}):
        own = {rank: ranks[rank].parts for rank in duties if rank[0] == stage}
        first = next(iter(own.values()))
        if any(
            [part.group for part in parts] != [part.group for part in first]
            for parts in own.values()
        ):
            raise InvalidArgument(f"the ranks of stage {stage} have caches of different shapes")
        for number, part in enumerate(first):
            holders: dict[tuple[int, int], list[Rank]] = {}
            for rank, parts in own.items():
                holders.setdefault(parts[number].share, []).append(rank)
            shares = sorted(holders)
            by_tokens = len({tokens for _, tokens in shares})
            groups.append(replace(part.group, shards=len(shares), context_shards=by_tokens))
            sources.append(part.source)
            for rank, of_rank in duties.items():
                share = own[rank][number].share if rank in own else None
                of_rank.append(
                    share and Duty(number, shares.index(share), holders[share][0] == rank)
                )
    formats = {rank: ranks[rank].document_format for rank in duties if ranks[rank].parts}
    refusal = next((ranks[rank].document_refusal for rank in formats if not formats[rank]), "")
    if not refusal and not any(cache.rotates for cache in ranks.values()):
        refusal = "the model has no rotary embedding"
    return Setup(kv.Layout("vllm", groups, revision), sources, duties, formats, refusal)


def _as_pages(layer: CacheLayer) -> tuple[torch.Tensor, list[int]]:
    """A layer's bytes with a page's axes in the order of memory, and that order."""
    tensor = layer.tensor
    if tensor.ndim != 4 or tensor.stride(-1) != 1:
        raise InvalidArgument("a layer's cache is not [blocks, heads, tokens, content]")
    # A block may be several of the kernel's.
    pages = tensor.view(torch.uint8).unflatten(0, (-1, layer.block_states // tensor.shape[2]))
    axes = sorted(
        (axis for axis in (1, 2, 3) if pages.shape[axis] > 1), key=lambda axis: -pages.stride(axis)
    )
    return pages.permute(0, *(axis for axis in (1, 2, 3) if axis not in axes), *axes, 4), axes
