"""Describes a worker's KV cache groups and layers, and rejects those that cannot be stored."""

from collections.abc import Mapping
from typing import Any

import torch
from vllm.distributed import parallel_state
from vllm.model_executor.layers.attention import PrefillPrefixLMAttention

from tiffin import kv
from tiffin.errors import InvalidArgument
from tiffin.vllm._cache_layout import CacheGroup, CacheLayer, WorkerCache, WorkerRanks
from tiffin.vllm._internals.heads import HeadSharding
from tiffin.vllm._internals.page_contents import STANDARD_LAYERS, describe_pages, is_dense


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
    sharding = HeadSharding(config, cache_config, worker_ranks)
    groups = []
    for group_id in cache_config.prefix_cacheable_group_ids:
        group = cache_config.kv_cache_groups[group_id]
        layers = [
            CacheLayer(
                name,
                tensors[name],
                spec.num_states,
                *describe_pages(config, spec, modules.get(name), tensors[name]),
                sharding.coords_of(name, spec, group),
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
        waits_for_layers=all(
            type(modules.get(name)) in STANDARD_LAYERS and is_dense(spec)
            for group in cache_config.kv_cache_groups
            for name, spec in group.kv_cache_specs.items()
        ),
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
