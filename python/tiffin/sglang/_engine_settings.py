"""Collects the SGLang settings that may affect the KV: all except those known to be harmless."""

import os
import re
from collections.abc import Mapping, Set

from sglang.srt import runtime_context
from sglang.srt.arg_groups.arg_utils import namespace_of
from sglang.srt.server_args import ServerArgs


def _any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(" ".join(patterns).split()))


# These groups cover the HTTP server, logging and placement. `_model` handles the few exceptions.
_HARMLESS_GROUPS = {"device", "observability", "serving"}
_HARMLESS_SETTINGS = _any_of(
    # Where the weights are, and how they are read. `_model` identifies the weights themselves.
    "model_path revision download_dir lora_paths weight_loader_.* weight_cache_.*",
    "speculative_draft_model_(path|revision)",
    # Addresses, and the rank.
    ".*_(port|ports|ip|addr|urls|endpoints?|ib_device|timeout) .*_rank(_offset)?(?<!lora_rank)",
    # Capacities and scheduling.
    "mem_fraction_static max_(running|queued)_requests.* max_(total|prefill)_tokens",
    "max_mamba_cache_size max_(host|device)_loras .*_ratio .*_explicitly_set",
    "chunked_prefill_size enable_(mixed_chunk|dynamic_chunking) disable_overlap_schedule",
    "prefill_(max_requests|decode_interval.*) .*prefill_delayer.* schedule_.* .*priority.*",
    "retraction_policy radix_eviction_.* device_lora_eviction_policy pp_max_micro_batch_size",
    "dp_size load_balance_method nnodes (disaggregation|hicache)_.* num_reserved_decode_tokens",
    # CUDA graphs, which replay the same kernels, and everything after the last layer.
    ".*cuda_?graph.* sampling_backend grammar_backend .*watermark.* enable_return_.*",
)
_HARMLESS_VARIABLES = _any_of(
    r"(.*_)?(LOG\w*|TRACE|PROFILER?|METRICS|DEBUG|TIMEOUT|INTERVAL|RANK|DIR|PATH|HOST|IP|PORT)(_.*)?",
    ".*_(RUN_ID|IMAGE_TAG|CACHE_MB|CACHE_SIZE_MB) .*_(HICACHE|DISAGGREGATION|MOONCAKE)_.*",
)


def engine_settings() -> dict[str, object]:
    """A setting that a later SGLang adds is included, so it can cost a miss but no wrong hit."""
    context = runtime_context.get_context()
    settings = {
        name: _comparable(context.config_leaf(name))
        for name, group in namespace_of(ServerArgs).items()
        if group not in _HARMLESS_GROUPS and not _HARMLESS_SETTINGS.fullmatch(name)
    }
    return settings | {
        name: value
        for name, value in sorted(os.environ.items())
        if name.startswith(("SGLANG_", "SGL_")) and not _HARMLESS_VARIABLES.fullmatch(name)
    }


def _comparable(value: object) -> object:
    """A set's order differs between processes."""
    if isinstance(value, Set):
        return sorted(map(str, value))
    return dict(value) if isinstance(value, Mapping) else value
