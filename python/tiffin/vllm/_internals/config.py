"""Reads vLLM's configuration."""

from typing import Any

from tiffin.vllm._engine import Engine, WeightSource
from tiffin.vllm._internals.version import installed_version

_INCIDENTAL_CONFIG = {"_commit_hash", "_name_or_path", "transformers_version", "use_cache"}
_MEDIA_SETTINGS = ("mm_processor_kwargs", "media_io_kwargs", "video_pruning_rate")


def describe_engine(config: Any, cache_config: Any) -> Engine:
    parallel, media = config.parallel_config, config.model_config.multimodal_config
    return Engine(
        ranks=frozenset(
            (stage, rank)
            for stage in range(parallel.pipeline_parallel_size)
            for rank in range(parallel.tensor_parallel_size)
        ),
        may_span_hosts=(
            parallel.nnodes > 1 or parallel.distributed_executor_backend not in ("uni", "mp")
        ),
        is_consumer=config.kv_transfer_config.is_kv_consumer,
        is_producer=config.kv_transfer_config.is_kv_producer,
        block_tokens=tuple(group.block_size for group in cache_config.kv_cache_groups),
        lookahead=config.num_hash_lookahead_tokens,
        # With both caches off, vLLM names an image by its request, and such names repeat.
        media_are_hashed=bool(
            media is None
            or media.mm_processor_cache_gb
            or config.cache_config.enable_prefix_caching
        ),
    )


def weight_sources(config: Any) -> list[WeightSource]:
    """The model's, and then the draft model's if there is one."""
    loading = config.load_config
    return [
        WeightSource(
            model.model,
            model.revision,
            loading.download_dir,
            is_files=not model.model_weights and loading.load_format != "dummy",
        )
        for model in _models(config)
    ]


def settings_that_shape_kv(config: Any) -> list[object]:
    """Everything but the weights. Equal settings give equal JSON."""
    speculation = config.speculative_config
    return [
        installed_version(),
        config.cache_config.cache_dtype,
        config.num_hash_lookahead_tokens,
        speculation and speculation.method,
        [_arithmetic(model) for model in _models(config)],
    ]


def _models(config: Any) -> list[Any]:
    speculation = config.speculative_config
    if speculation is None or speculation.draft_model_config is None:
        return [config.model_config]
    return [config.model_config, speculation.draft_model_config]


def _arithmetic(model: Any) -> list[object]:
    config = _plain(model.hf_config.to_dict())
    media = model.multimodal_config
    return [
        config,
        model.dtype,
        model.quantization,
        _plain(getattr(model, "quantization_config", None)),
        model.model_impl,
        # LongRoPE picks its frequencies by the engine's longest sequence.
        "long_factor" in str(config) and model.max_model_len,
        media and [_plain(getattr(media, name, None)) for name in _MEDIA_SETTINGS],
    ]


def _plain(value: Any) -> object:
    if isinstance(value, dict):
        names = sorted(value.keys() - _INCIDENTAL_CONFIG, key=str)
        return [[str(name), _plain(value[name])] for name in names]
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value
