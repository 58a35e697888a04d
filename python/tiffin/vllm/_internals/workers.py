"""Lets the scheduler query the workers' models through vLLM's executor.

vLLM does not notify connectors when a model changes. But every API call that affects a worker is an
RPC of the executor, which lives in the scheduler's process, so those RPCs are intercepted here.
"""

import enum
from collections.abc import Callable
from typing import Any

from vllm.v1.engine.core import EngineCoreProc

from tiffin.errors import InvalidArgument
from tiffin.vllm._internals.adapters import AdapterMonitor
from tiffin.vllm._internals.weights import ModelMonitor
from tiffin.vllm._messages import ModelState
from tiffin.vllm._settings import Settings


class RpcEffect(enum.Enum):
    """What an RPC may do in a worker."""

    CLEARS_ENCODER_CACHE = enum.auto()
    LOADS_ADAPTERS = enum.auto()
    RESTORES_WEIGHTS = enum.auto()
    UPDATES_WEIGHTS = enum.auto()
    ANYTHING = enum.auto()  # The RPC is unknown, or runs the caller's own code.


# fmt: off
_HARMLESS = {
    "execute_model", "sample_tokens", "take_draft_token_ids", "execute_dummy_batch",
    "check_health", "probe_forward", "profile", "synchronize_device", "shutdown", "discard",
    "reset_mm_cache", "flush_aux_output", "release_late_interaction_query_cache",
    "notify_kv_cache_ready", "set_kv_cache_reclaimable", "get_kv_connector_handshake_metadata",
    "get_supported_tasks", "get_model_inspection", "get_encoder_timing_stats", "list_loras",
    "get_compilation_match_table", "compute_weight_checksums", "has_incomplete_weight_update",
    "supports_draft_weight_updates", "init_weight_transfer_engine", "checkpoint_prepare",
    "shutdown_weight_transfer_engine", "save_sharded_state", "save_tensorized_model",
}
# fmt: on
_EFFECTS = {
    "reset_encoder_cache": RpcEffect.CLEARS_ENCODER_CACHE,
    **dict.fromkeys(("add_lora", "remove_lora", "pin_lora"), RpcEffect.LOADS_ADAPTERS),
    **dict.fromkeys(("wake_up", "checkpoint_restore"), RpcEffect.RESTORES_WEIGHTS),
    **dict.fromkeys(
        ("sleep", "reload_weights", "reset_weights", "update_weights", "finish_weight_update"),
        RpcEffect.UPDATES_WEIGHTS,
    ),
    **dict.fromkeys(
        ("start_weight_update", "start_draft_weight_update"), RpcEffect.UPDATES_WEIGHTS
    ),
}


class WorkerRpc:
    """Each query waits for the steps in flight, and raises `InvalidArgument` on failure."""

    def __init__(self, core: Any, settings: Settings) -> None:
        self._executor = core.model_executor
        self._call = self._executor.collective_rpc
        # If so, the caller can modify the model without an RPC.
        self.are_in_callers_process = hasattr(self._executor, "driver_worker") and not isinstance(
            core, EngineCoreProc
        )
        self._query(_start_monitors, bool(settings.revision), settings.frozen_weights)

    def intercept_rpcs(self, before: Callable[[RpcEffect], None]) -> None:
        def intercepted(method: Any, *arguments: Any, **options: Any) -> Any:
            name = method if isinstance(method, str) else ""
            is_light_sleep = name == "sleep" and options.get("kwargs") == {"level": 1}
            if name not in _HARMLESS and not is_light_sleep:
                before(_EFFECTS.get(name, RpcEffect.ANYTHING))
            return self._call(method, *arguments, **options)

        self._executor.collective_rpc = intercepted

    def models(self) -> list[ModelState]:
        """Each rank reads all its weights, so the engine must be awake."""
        return self._query(_model_state)

    def adapters(self) -> dict[int, str | None]:
        """The loaded adapters' digests by id, with None for one that cannot be identified."""
        ranks = self._query(_adapter_digests)
        merged: dict[int, str | None] = {}
        for lora_id in set().union(*ranks):
            digests = [rank.get(lora_id) for rank in ranks]
            if None in digests:
                merged[lora_id] = None
            else:
                merged[lora_id] = digests[0] if len(set(digests)) == 1 else " ".join(digests)
        return merged

    def close(self) -> None:
        self._executor.collective_rpc = self._call

    def _query(self, query: Callable[..., Any], *arguments: object) -> list[Any]:
        try:
            results: list[Any] = self._call(_run_query, args=(query, *arguments))
        except RuntimeError as error:  # vLLM handles a failed worker at its own next RPC.
            raise InvalidArgument(f"a worker did not answer: {error}") from error
        for result in results:
            if isinstance(result, str):
                raise InvalidArgument(result)
        return results


# The functions below run in the workers.


def _run_query(worker: Any, query: Callable[..., Any], *arguments: object) -> Any:
    """Returns a failure as a string, since an exception would stop the engine."""
    try:
        return query(worker, *arguments)
    except InvalidArgument as error:
        return str(error)
    except Exception as error:  # The query runs model code, and allocates device memory.
        return f"the model could not be read: {error!r:.200}"


def _start_monitors(worker: Any, has_revision: bool, is_frozen: bool) -> None:
    runner = worker.model_runner
    if not hasattr(runner, "tiffin_model"):  # An engine may have several connectors.
        manager = getattr(runner, "lora_manager", None)
        runner.tiffin_adapters = None if manager is None else AdapterMonitor(manager, is_frozen)
        runner.tiffin_model = ModelMonitor(worker, has_revision)


def _model_state(worker: Any) -> ModelState:
    runner = worker.model_runner
    state: ModelState = runner.tiffin_model.state()
    if runner.tiffin_adapters is not None:
        runner.tiffin_adapters.detect_edits()
    return state


def _adapter_digests(worker: Any) -> dict[int, str | None]:
    monitor: AdapterMonitor | None = worker.model_runner.tiffin_adapters
    return {} if monitor is None else monitor.digests()
