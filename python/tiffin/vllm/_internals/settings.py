"""Lists the settings of vLLM that engines must agree on: all but those named here as harmless.

A setting is harmless if it changes no KV, or changes only rounding, as the batch size or the choice
of kernel does. A setting that a new vLLM adds can therefore cost a miss, but never a wrong hit.
"""

import dataclasses
import enum
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from vllm import envs

# Keyed by config class. The keys already cover the weights, the page shapes and the content of
# media, so settings that only select those are harmless too.
_HARMLESS_TEXT = {
    "VllmConfig": """
        load_config offload_config aux_output_config watermark_config structured_outputs_config
        observability_config logging_config profiler_config kv_transfer_config kv_events_config
        ec_events_config ec_transfer_config ec_manager_config reasoning_config instance_id
        optimization_level performance_mode model_share_config weight_transfer_config
        watchdog_config shutdown_timeout""",
    "ModelConfig": """
        model model_weights revision hf_config_path hf_token hf_overrides config_format seed
        tokenizer tokenizer_mode tokenizer_revision skip_tokenizer_init trust_remote_code
        served_model_name allowed_local_media_path allowed_media_domains max_model_len
        spec_target_max_model_len allow_deprecated_quantization enforce_eager enable_prompt_embeds
        return_sampling_mask max_logprobs logprobs_mode use_fp64_gumbel enable_trace_replay
        generation_config override_generation_config logits_processors io_processor_plugin
        renderer_num_workers enable_sleep_mode sleep_preserve_parameter_names sleep_mode_backend
        sleep_mode_offload_cudagraph enable_nccl_comm_suspend checkpoint_prepare_on_startup
        enable_cumem_allocator""",
    "MultiModalConfig": """
        limit_per_prompt enable_mm_embeds mm_processor_cache_gb mm_processor_cache_type
        mm_shm_cache_max_object_size_mb mm_shm_cache_buffer_name mm_encoder_tp_mode
        mm_encoder_attn_backend interleave_mm_strings skip_mm_profiling mm_tensor_ipc
        mm_ipc_gpu_memory_gb""",
    "CacheConfig": """
        block_size user_specified_block_size kv_cache_layout prefix_match_unit hash_block_size
        gpu_memory_utilization num_gpu_blocks_override num_gpu_blocks num_cpu_blocks
        kv_cache_memory_bytes kv_cache_size_tokens kv_cache_max_concurrency enable_prefix_caching
        prefix_caching_hash_algo prefix_cache_retention_interval cache_hit_alignment_tokens
        enable_mamba_shared_prefix_checkpoint mamba_block_size effective_attention_block_size
        enable_extensible_kv_cache kv_offloading_size kv_offloading_backend _block_size_resolved
        _extensible_kv_cache_resolved""",
    "SchedulerConfig": """
        max_num_batched_tokens max_num_scheduled_tokens max_num_seqs max_num_active_seqs
        max_num_inflight_kv_loads max_async_kv_loads_per_step long_prefill_token_threshold
        long_prefill_token_threshold_adaptive pp_microbatch_min_tokens max_num_queued_reqs
        max_num_queued_tokens enable_chunked_prefill max_num_encoder_input_tokens
        encoder_cache_size policy disable_hybrid_kv_cache_manager scheduler_reserve_full_isl
        watermark prefill_schedule_interval enable_prefill_hold prefill_hold_ttft_weight
        prefill_hold_max_wait cache_aware_admission_window cache_aware_admission_threshold
        async_scheduling async_scheduling_depth stream_interval""",
    "ParallelConfig": """
        tensor_parallel_size pipeline_parallel_size
        data_parallel_size data_parallel_size_local data_parallel_rank data_parallel_rank_local
        data_parallel_index data_parallel_master_ip data_parallel_rpc_port data_parallel_backend
        data_parallel_master_port data_parallel_coordinator_startup_timeout_seconds
        data_parallel_external_lb data_parallel_hybrid_lb dp_sync_interval enable_expert_parallel
        enable_batch_sharded_sampling enable_ep_weight_filter enable_eplb eplb_config
        expert_placement_strategy all2all_backend _all2all_backend_auto_one_sided
        all2all_timeout_seconds max_parallel_loading_workers disable_custom_all_reduce
        enable_shm_tensor_arena enable_elastic_ep elastic_ep_max_dp_size enable_dbo ubatch_size
        dbo_decode_token_threshold dbo_prefill_token_threshold dbo_schedule dcp_comm_backend
        disable_nccl_for_dp_synchronization ray_workers_use_nsight ray_runtime_env placement_group
        distributed_executor_backend worker_extension_cls master_addr master_port node_rank nnodes
        numa_bind _numa_bind_auto numa_bind_nodes numa_bind_cpus assigned_physical_gpu_ids
        distributed_timeout_seconds cpu_distributed_timeout_seconds world_size rank
        _data_parallel_master_port_list _coord_store_port _api_process_count _api_process_rank
        _allow_auto_resolve_cp_interleave_size enable_fault_tolerance fault_tolerance_config""",
    "DeviceConfig": "device",
    "LoRAConfig": """
        max_lora_rank max_expert_lora_rank max_loras max_cpu_loras split_k_reduction
        fully_sharded_loras default_mm_loras specialize_active_lora max_lora_cls_labels""",
    "SpeculativeConfig": """
        model revision enforce_eager num_speculative_tokens num_speculative_tokens_per_batch_size
        max_model_len target_model_config target_parallel_config draft_load_config moe_backend
        tensor_parallel_size draft_tensor_parallel_size
        prompt_lookup_max prompt_lookup_min rejection_sample_method draft_sample_method
        draft_temperature_scale use_local_argmax_reduction enable_adaptive_verification""",
    "AttentionConfig": """
        backend flash_attn_version flash_attn_max_num_splits_for_cuda_graph mla_prefill_backend
        tq_max_kv_splits_for_cuda_graph backend_per_kind flex_attn_block_m flex_attn_block_n
        flex_attn_kv_block_size flex_attn_q_block_size""",
    "KernelConfig": """
        ir_op_priority enable_flashinfer_autotune enable_flashinfer_mm_encoder_autotune
        enable_rocm_segmented_attn_autotune enable_rocm_aiter_gemm_warmup enable_cutedsl_warmup
        enable_jit_warmup deepep_v2_do_expand deepep_v2_do_cpu_sync moe_backend linear_backend""",
    "CompilationConfig": """
        mode debug_dump_path cache_dir local_cache_dir compile_cache_save_format backend custom_ops
        ir_enable_torch_wrap splitting_ops compile_mm_encoder cudagraph_mm_encoder
        encoder_cudagraph_token_budgets encoder_cudagraph_max_token_budget
        encoder_cudagraph_max_vision_items_per_batch encoder_cudagraph_max_frames_per_batch
        cudagraph_decoder_replay decoder_replay_cudagraph_capture_sizes compile_sizes
        compile_ranges_endpoints inductor_compile_config cudagraph_mode use_breakable_cudagraph
        cudagraph_num_of_warmups cudagraph_capture_sizes prefill_cudagraph_capture_token_sizes
        max_prefill_cudagraph_capture_tokens decode_cudagraph_capture_request_sizes
        max_decode_cudagraph_capture_requests max_decode_cudagraph_capture_tokens
        cudagraph_copy_inputs cudagraph_specialize_lora use_inductor_graph_partition pass_config
        max_cudagraph_capture_size dynamic_shapes_config fast_moe_cold_start enabled_custom_ops
        disabled_custom_ops traced_files compilation_time encoder_compilation_time
        static_forward_context static_all_moe_layers""",
}
_HARMLESS = {kind: frozenset(names.split()) for kind, names in _HARMLESS_TEXT.items()}
# vLLM 0.35 lacks these settings, and behaves as 0.36 does with their defaults.
_NEW_IN_0_36 = {"flashinfer_paged_backend", "amd_kernels", "prefill_skip_draft_verification"}
# The harmless fields of a Hugging Face config.
_INCIDENTAL = {"_commit_hash", "_name_or_path", "transformers_version", "use_cache"}

# Each pattern matches the part of a variable's name after `VLLM_`.
_HARMLESS_VARIABLES = re.compile(
    "|".join(
        """
        .*_(PORT|HOST|IP) PORT .*TIMEOUT(_S|_SECONDS)? (.*_)?LOG(GING)?(_.*)? DEBUG_.* .*_DEBUG
        .*_PROFILING .*USAGE.* DO_NOT_TRACK API_KEY TRACE_FUNCTION RINGBUFFER_WARNING_INTERVAL
        PROCESS_NAME_PREFIX SERVER_DEV_MODE KEEP_ALIVE_ON_ENGINE_DEATH GPU_SYNC_CHECK
        (CACHE|CONFIG)_ROOT .*_CACHE_(DIR|PATH|MB) .*_SO_PATH RPC_BASE_PATH MODEL_REDIRECT_PATH
        TUNED_CONFIG_FOLDER ASSETS_.* USE_MODELSCOPE USE_FASTOKENS FASTSAFETENSORS_QUEUE_SIZE
        RELOAD_MODE BUILD_.* IMAGE_TAG DOCKER_BUILD_CONTEXT USE_PRECOMPILED.* SKIP_.*_SUFFIX
        MAIN_CUDA_VERSION .*CUDA_COMPATIBILITY.* HTTP_.* CHAT_TEMPLATE_FUEL TOOL_.* MEDIA_.*
        MAX_(MEDIA|AUDIO|EMBED|IMAGE|STOP|BAD|NUM_BAD|N|COMPLETION|TOKENIZE)_.* USE_RUST_.* RUST_.*
        ENFORCE_STRICT_TOOL_CALLING ENABLE_(RESPONSES_API_STORE|COHERE_API|STARTUP_PLAN)
        GPT_OSS_.* SYSTEM_START_DATE SKIP_MODEL_NAME_VALIDATION V1_.* USE_FLASHINFER_SAMPLER
        ALLOW_(LONG_MAX_MODEL_LEN|RUNTIME_LORA_UPDATING|INSECURE_SERIALIZATION) LORA_RESOLVER_.*
        DISABLE_(REQUEST_ID_RANDOMIZATION|COMPILE_CACHE|PYNCCL) KV_EVENTS_.* KV_CACHE_LAYOUT
        ENABLE_V1_MULTIPROCESSING WORKER_MULTIPROC_METHOD MQ_.* MSGPACK_.* USE_SPINLOOP_EXT
        OBJECT_STORAGE_SHM_BUFFER_NAME RAY_.* DP_.* RANDOMIZE_DP_DUMMY_INPUTS ELASTIC_EP_.* P2P_.*
        MOONCAKE_.* SKIP_P2P_CHECK PP_TRANSPORT GPU_NIC_PCIE_MAPPING NIC_SELECTION_VARS
        PP_LAYER_PARTITION
        NCCL_INCLUDE_PATH USE_NCCL_SYMM_MEM ALLREDUCE_.* DEEPEP_(BUFFER|HIGH|LOW|V2)_.* DBO_COMM_SMS
        CPU_(KVCACHE_SPACE|OMP_THREADS_BIND|NUM_OF_RESERVED_CPU) .*CUDAGRAPH.* .*WARMUP.* .*AOT_.*
        COMPILE_.* USE_STANDALONE_COMPILE USE_BYTECODE_HOOK ENABLE_INDUCTOR_.* WEIGHT_OFFLOADING_.*
        FLASHINFER_(WORKSPACE_BUFFER_SIZE|AUTOTUNE_SKIP_OPS) HAS_FLASHINFER_CUBIN
        """.split()  # noqa: SIM905 (As a list it would take a page.)
    )
)
_OTHER_VARIABLES = ("NVIDIA_TF32_OVERRIDE", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE")
_SCALARS = (bool, int, float, str, type(None))
_MAX_DEPTH = 16


def describe_settings(config: Any) -> dict[str, str]:
    """Everything in the engine's configuration that may affect its KV, by its dotted path."""
    described = {path: text for path, text in _flattened("", config, 0) if path}
    # LongRoPE selects its frequencies by the engine's maximum sequence length.
    if "long_factor" in repr(described):
        described["model_config.max_model_len"] = str(config.model_config.max_model_len)
    return described


def environment_that_shapes_kv() -> list[tuple[str, str]]:
    """The environment variables that are set, and may affect the KV of vLLM or its libraries."""
    names = [
        name
        for name in envs.environment_variables
        if name.startswith("VLLM_") and not _HARMLESS_VARIABLES.fullmatch(name[len("VLLM_") :])
    ]
    given = filter(os.environ.__contains__, sorted([*names, *_OTHER_VARIABLES]))
    return [(name, os.environ[name]) for name in given]


def _flattened(path: str, value: Any, depth: int) -> Iterator[tuple[str, str]]:
    """Equal values give equal texts. A value whose `repr` is an address matches no other."""
    if isinstance(value, enum.Enum | type) or callable(value) or depth > _MAX_DEPTH:
        yield path, repr(value)
    elif isinstance(value, set | frozenset):
        yield path, repr(sorted(repr(list(_flattened("", item, depth + 1))) for item in value))
    elif isinstance(value, list | tuple) and all(type(item) in _SCALARS for item in value):
        yield path, repr(list(value))
    elif (members := _members(value)) is None:
        yield path, repr(value)
    else:
        yield path, "list" if isinstance(value, tuple) else type(value).__name__
        for name in sorted(members.keys() - _INCIDENTAL, key=str):
            step = name if isinstance(name, str) and name.isidentifier() else repr(name)
            yield from _flattened(f"{path}.{step}" if path else step, members[name], depth + 1)


def _members(value: Any) -> Mapping[Any, Any] | None:
    """The parts of a value that count, or None if it has no parts."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if hasattr(value, "model_type") and hasattr(value, "to_dict"):
        return dict(value.to_dict())
    if not dataclasses.is_dataclass(value):
        return getattr(value, "__dict__", None) or None
    harmless = _HARMLESS.get(type(value).__name__, frozenset())
    counted = (field.name for field in dataclasses.fields(value) if field.name not in harmless)
    # An unset field is left out, so that it equals the same in a version that lacks the field.
    return {
        name: member
        for name in counted
        if (member := getattr(value, name, None)) is not None
        and not (name in _NEW_IN_0_36 and member == _default_of(value, name))
    }


def _default_of(config: Any, name: str) -> object:
    return type(config).__pydantic_fields__[name].get_default(call_default_factory=True)
