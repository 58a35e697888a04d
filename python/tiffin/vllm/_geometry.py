"""vLLM's cache groups and tensors, as a layout and its pages.

Only a worker sees its tensors, and only the scheduler sees all ranks. So each worker describes its
parts, and the scheduler joins them.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from vllm.v1.kv_cache_interface import AttentionSpec

from tiffin import kv
from tiffin.errors import InvalidArgument
from tiffin.vllm._messages import Duty, Part, Rank, RankCache, Setup


@dataclass(frozen=True)
class Position:
    """A worker's place among the ranks."""

    stage: int = 0
    tensor_rank: int = 0
    context_rank: int = 0


class OwnCache:
    """One worker's tensors. Raises `InvalidArgument` for a cache that cannot be served."""

    def __init__(
        self,
        config: Any,
        cache_config: Any,
        tensors: Mapping[str, torch.Tensor],
        position: Position,
    ) -> None:
        _check_engine(config, cache_config)
        self.parts: list[Part] = []
        self.tensors: list[list[torch.Tensor]] = []
        layers = config.compilation_config.static_forward_context
        # In the order in which the model runs them.
        self.layer_numbers = {name: number for number, name in enumerate({**layers, **tensors})}
        for source in cache_config.prefix_cacheable_group_ids:
            group = cache_config.kv_cache_groups[source]
            alike: dict[tuple[tuple[int, ...], str, tuple[int, int]], dict[str, torch.Tensor]] = {}
            for name, spec in group.kv_cache_specs.items():
                pages, page_format = _as_pages(tensors[name], spec, layers.get(name), config)
                share = share_of(spec, group, config, cache_config, position)
                alike.setdefault((tuple(pages.shape[1:]), page_format, share), {})[name] = pages
            for (shape, page_format, share), members in alike.items():
                attention, window = _attention(group)
                ways = (
                    config.parallel_config.decode_context_parallel_size if group.dcp_sharded else 1
                )
                described = kv.Group(
                    name=" ".join(members),
                    layers=[self.layer_numbers[name] for name in members],
                    dtype="uint8",
                    page_shape=shape,
                    block_tokens=group.block_size * ways,
                    page_format=page_format,
                    attention=attention,
                    window=window,
                    stage=position.stage,
                )
                self.parts.append(Part(source, described, share))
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


def is_dense(cache_config: Any) -> bool:
    """Whether vLLM announces each layer to the connector before it reads that layer's pages."""
    specs = [spec for group in cache_config.kv_cache_groups for spec in group.distinct_specs]
    return all(
        isinstance(spec, AttentionSpec) and spec.cache_role is None and spec.tokens_per_state == 1
        for spec in specs
    )


def joined(ranks: Mapping[Rank, RankCache], revision: str) -> Setup:
    """Raises `InvalidArgument` with the reason, if any rank cannot be served."""
    for cache in ranks.values():
        if cache.refusal:
            raise InvalidArgument(cache.refusal)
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


def _check_engine(config: Any, cache_config: Any) -> None:
    model = config.model_config
    pools_all_tokens = model.pooler_config is not None and not model.is_prefix_caching_supported
    if model.is_diffusion or pools_all_tokens or not cache_config.prefix_cacheable_group_ids:
        raise InvalidArgument("this model's KV cannot be reused by prefix")
    if config.parallel_config.prefill_context_parallel_size > 1:
        raise InvalidArgument("prefill context parallelism is not supported; turn it off")
    if cache_config.host_group_ids:
        raise InvalidArgument("HiSparse is not supported; turn it off")


def _attention(group: Any) -> tuple[kv.Attention, int]:
    # By exact name: a subclass has rules of its own for which blocks hold what.
    manager, params = group.manager_cls.__name__, group.manager_config.params
    if manager == "FullAttentionManager":
        return kv.Attention.FULL, 0
    if manager == "SlidingWindowManager":
        return kv.Attention.SLIDING, group.sliding_window_reach + 1
    if manager == "ChunkedLocalAttentionManager":
        return kv.Attention.CHUNKED, params.attention_chunk_size
    if manager != "MambaManager":
        raise InvalidArgument(f"the blocks of vLLM's {manager} cannot be stored")
    if not params.enable_prefix_caching:
        raise InvalidArgument("vLLM keeps recurrent state only with prefix caching; turn that on")
    return kv.Attention.RECURRENT, 0


def _as_pages(tensor: torch.Tensor, spec: Any, layer: Any, config: Any) -> tuple[torch.Tensor, str]:
    """Bytes, with a page's axes in the order of memory, and all that gives them their meaning."""
    if not isinstance(tensor, torch.Tensor) or tensor.ndim != 4 or tensor.stride(-1) != 1:
        raise InvalidArgument("a layer's cache is not [blocks, heads, tokens, content]")
    # A block may be several of the kernel's.
    pages = tensor.view(torch.uint8).unflatten(0, (-1, spec.num_states // tensor.shape[2]))
    axes = sorted(
        (axis for axis in (1, 2, 3) if pages.shape[axis] > 1), key=lambda axis: -pages.stride(axis)
    )
    pages = pages.permute(0, *(axis for axis in (1, 2, 3) if axis not in axes), *axes, 4)
    backend = layer.get_attn_backend().get_name() if hasattr(layer, "get_attn_backend") else ""
    interleave = config.parallel_config.cp_kv_cache_interleave_size
    meaning = {name: value for name, value in vars(spec).items() if name not in _PLACEMENT_FIELDS}
    return (
        pages,
        f"{type(spec).__name__} {meaning} {backend} {tensor.device.type} {axes} {interleave}",
    )


# Where a page lies, not what is in it.
_PLACEMENT_FIELDS = ("block_stride_alignment", "page_size_padded")


def share_of(
    spec: Any, group: Any, config: Any, cache_config: Any, position: Position
) -> tuple[int, int]:
    ranks = config.parallel_config.tensor_parallel_size
    distinct = 1 if getattr(spec, "tp_replicated", False) else getattr(spec, "max_tp_shards", None)
    replicas = max(cache_config.kv_tp_replicas, ranks // min(ranks, distinct or ranks))
    return position.tensor_rank // replicas, position.context_rank if group.dcp_sharded else 0
