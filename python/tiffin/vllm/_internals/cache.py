"""Describes a worker's KV cache groups and layers, and rejects those that cannot be stored."""

from collections.abc import Mapping
from typing import Any

import torch
from vllm.distributed import parallel_state
from vllm.model_executor.layers.attention import (
    Attention,
    ChunkedLocalAttention,
    MLAAttention,
    PrefillPrefixLMAttention,
)
from vllm.v1.kv_cache_interface import AttentionSpec

from tiffin import kv
from tiffin.errors import InvalidArgument
from tiffin.vllm._cache_layout import CacheGroup, CacheLayer, WorkerCache, WorkerRanks

FLOAT_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
# These spec fields affect only where a page lies, not what it contains.
_PLACEMENT_FIELDS = ("block_stride_alignment", "page_size_padded")
# These call the connector before they read their pages. A subclass may skip that call.
_LAYERS_THAT_WAIT = (Attention, ChunkedLocalAttention, MLAAttention)


def current_worker_ranks() -> WorkerRanks:
    return WorkerRanks(
        parallel_state.get_pp_group().rank_in_group,
        parallel_state.get_tp_group().rank_in_group,
        parallel_state.get_dcp_group().rank_in_group,
    )


def describe_cache(
    config: Any, cache_config: Any, tensors: Mapping[str, torch.Tensor], worker_ranks: WorkerRanks
) -> WorkerCache:
    """Raises `InvalidArgument` for an unsupported cache."""
    _check_engine(config, cache_config)
    modules = config.compilation_config.static_forward_context
    groups = []
    for group_id in cache_config.prefix_cacheable_group_ids:
        group = cache_config.kv_cache_groups[group_id]
        layers = [
            CacheLayer(
                name,
                tensors[name],
                spec.num_states,
                _content(spec, modules.get(name), tensors[name]),
                shard_coords_of(spec, group, config, cache_config, worker_ranks),
            )
            for name, spec in group.kv_cache_specs.items()
        ]
        dcp_size = config.parallel_config.decode_context_parallel_size if group.dcp_sharded else 1
        if layers:
            groups.append(
                CacheGroup(group_id, layers, group.block_size * dcp_size, *_attention(group))
            )
    return WorkerCache(
        groups,
        layer_order=list({**modules, **tensors}),
        stage=worker_ranks.stage,
        interleave=config.parallel_config.cp_kv_cache_interleave_size,
        waits_for_layers=all(
            type(modules.get(name)) in _LAYERS_THAT_WAIT and is_dense(spec)
            for group in cache_config.kv_cache_groups
            for name, spec in group.kv_cache_specs.items()
        ),
    )


def is_dense(spec: Any) -> bool:
    """Whether the spec is attention with KV for every token, neither sparse nor compressed."""
    return bool(
        isinstance(spec, AttentionSpec) and spec.cache_role is None and spec.tokens_per_state == 1
    )


def most_shards(spec: Any) -> int | None:
    """The most shards that tensor parallelism can split a layer's KV into, or None for any."""
    return 1 if getattr(spec, "tp_replicated", False) else getattr(spec, "max_tp_shards", None)


def shard_coords_of(
    spec: Any, group: Any, config: Any, cache_config: Any, worker_ranks: WorkerRanks
) -> tuple[int, int]:
    """A rank's head shard and token shard. Ranks with equal results hold the same bytes."""
    ranks = config.parallel_config.tensor_parallel_size
    replicas = max(cache_config.kv_tp_replicas, ranks // min(ranks, most_shards(spec) or ranks))
    return (
        worker_ranks.tensor_rank // replicas,
        worker_ranks.context_rank if group.dcp_sharded else 0,
    )


def _check_engine(config: Any, cache_config: Any) -> None:
    model = config.model_config
    pools_all_tokens = model.pooler_config is not None and not model.is_prefix_caching_supported
    if model.is_diffusion or pools_all_tokens or not cache_config.prefix_cacheable_group_ids:
        raise InvalidArgument("this model's KV cannot be reused by prefix")
    if not _is_causal(config):
        raise InvalidArgument(
            "this model's attention is not causal, so its KV cannot be reused by prefix"
        )
    if _rescales_by_batch(config):
        raise InvalidArgument(
            "dynamic RoPE makes each key depend on the longest request of its step; keep "
            "--max-model-len within the model's max_position_embeddings"
        )
    if config.parallel_config.prefill_context_parallel_size > 1:
        raise InvalidArgument("prefill context parallelism is not supported; turn it off")
    if cache_config.host_group_ids:
        raise InvalidArgument("HiSparse is not supported; turn it off")


def _is_causal(config: Any) -> bool:
    """vLLM disables its own prefix cache for non-causal models, but still calls a connector."""
    model, modules = config.model_config, config.compilation_config.static_forward_context
    return (
        not config.attention_config.use_non_causal
        and getattr(model.hf_config, "is_causal", True) is not False
        and getattr(model.hf_text_config, "is_causal", True) is not False
        and not any(isinstance(module, PrefillPrefixLMAttention) for module in modules.values())
    )


def _rescales_by_batch(config: Any) -> bool:
    """Transformers' dynamic RoPE rescales per batch. vLLM's own has fixed frequencies."""
    if not config.model_config.using_transformers_backend():
        return False
    # Imported late, because it pulls in much of Transformers.
    from vllm.model_executor.models.transformers.utils import can_enable_torch_compile

    return not can_enable_torch_compile(config)


def _attention(group: Any) -> tuple[kv.Attention, int]:
    # Match the exact class: a subclass may assign tokens to blocks differently.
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


def _content(spec: Any, module: Any, tensor: torch.Tensor) -> str:
    """Everything that defines the meaning of a page's bytes, except the order of its axes."""
    if not isinstance(tensor, torch.Tensor):
        raise InvalidArgument("a layer's cache is not one tensor")
    backend = module.get_attn_backend().get_name() if hasattr(module, "get_attn_backend") else ""
    fields = {name: value for name, value in vars(spec).items() if name not in _PLACEMENT_FIELDS}
    # A back end may pack the same spec differently on different GPUs, as FlashInfer does with NVFP4
    # scales. So only plain keys and values are shared between architectures.
    device = tensor.device.type if _is_plain(spec) else _architecture(tensor.device)
    return f"{type(spec).__name__} {fields} {backend} {device}"


def _is_plain(spec: Any) -> bool:
    return (
        is_dense(spec)
        and not spec.kv_quant_mode
        and spec.dtype in FLOAT_DTYPES
        and spec.num_head_slots is None
        and spec.state_content_bytes is None
    )


def _architecture(device: torch.device) -> str:
    if device.type != "cuda":
        return device.type
    major, minor = torch.cuda.get_device_capability(device)
    return f"cuda {major}.{minor}"
