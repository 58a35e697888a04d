"""The scheduler's way to the workers' models, through vLLM's executor.

vLLM tells no connector of a change to a model. But whatever its API does to a worker is a call of
the executor, which lives in the scheduler's process. So those calls are watched here.
"""

import enum
from collections.abc import Callable
from typing import Any

from vllm.v1.engine.core import EngineCoreProc

from tiffin.errors import InvalidArgument
from tiffin.vllm._internals.adapters import AdapterWatch
from tiffin.vllm._internals.weights import ModelWatch
from tiffin.vllm._messages import ModelState
from tiffin.vllm._settings import Settings


class Effect(enum.Enum):
    """What a call may do in a worker."""

    CLEARS_ENCODER_CACHE = enum.auto()
    LOADS_ADAPTERS = enum.auto()
    RESTORES_WEIGHTS = enum.auto()
    UPDATES_WEIGHTS = enum.auto()
    ANYTHING = enum.auto()  # It runs code that is not known here.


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
    "reset_encoder_cache": Effect.CLEARS_ENCODER_CACHE,
    **dict.fromkeys(("add_lora", "remove_lora", "pin_lora"), Effect.LOADS_ADAPTERS),
    **dict.fromkeys(("wake_up", "checkpoint_restore"), Effect.RESTORES_WEIGHTS),
    **dict.fromkeys(
        ("sleep", "reload_weights", "reset_weights", "update_weights", "finish_weight_update"),
        Effect.UPDATES_WEIGHTS,
    ),
    **dict.fromkeys(("start_weight_update", "start_draft_weight_update"), Effect.UPDATES_WEIGHTS),
}


class Workers:
    """Its questions wait for the steps that are in flight, and raise `InvalidArgument`."""

    def __init__(self, core: Any, settings: Settings) -> None:
        self._executor = core.model_executor
        self._call = self._executor.collective_rpc
        # Then the caller can write to the model without any call.
        self.are_in_callers_process = hasattr(self._executor, "driver_worker") and not isinstance(
            core, EngineCoreProc
        )
        self._ask(_start_watching, bool(settings.revision), settings.frozen_weights)

    def watch_calls(self, before: Callable[[Effect], None]) -> None:
        def watched(method: Any, *arguments: Any, **options: Any) -> Any:
            name = method if isinstance(method, str) else ""
            is_light_sleep = name == "sleep" and options.get("kwargs") == {"level": 1}
            if name not in _HARMLESS and not is_light_sleep:
                before(_EFFECTS.get(name, Effect.ANYTHING))
            return self._call(method, *arguments, **options)

        self._executor.collective_rpc = watched

    def models(self) -> list[ModelState]:
        """Each rank reads all its weights, so the engine must be awake."""
        return self._ask(_model_state)

    def adapters(self) -> dict[int, str | None]:
        """The digests of the loaded adapters, by id. None for one that cannot be identified."""
        ranks = self._ask(_adapter_digests)
        joined: dict[int, str | None] = {}
        for number in set().union(*ranks):
            digests = [rank.get(number) for rank in ranks]
            if None in digests:
                joined[number] = None
            else:
                joined[number] = digests[0] if len(set(digests)) == 1 else " ".join(digests)
        return joined

    def close(self) -> None:
        self._executor.collective_rpc = self._call

    def _ask(self, question: Callable[..., Any], *arguments: object) -> list[Any]:
        try:
            answers: list[Any] = self._call(_answer, args=(question, *arguments))
        except RuntimeError as error:  # vLLM deals with a failed worker at its own next call.
            raise InvalidArgument(f"a worker did not answer: {error}") from error
        for answer in answers:
            if isinstance(answer, str):
                raise InvalidArgument(answer)
        return answers


# These run in the workers.


def _answer(worker: Any, question: Callable[..., Any], *arguments: object) -> Any:
    """A failure is returned as text, since an exception would stop the engine."""
    try:
        return question(worker, *arguments)
    except InvalidArgument as error:
        return str(error)
    except Exception as error:  # It reads the model's own objects, and needs memory on the device.
        return f"the model could not be read: {error!r:.200}"


def _start_watching(worker: Any, is_named: bool, is_frozen: bool) -> None:
    runner = worker.model_runner
    if not hasattr(runner, "tiffin_model"):  # An engine may have several connectors.
        manager = getattr(runner, "lora_manager", None)
        runner.tiffin_adapters = None if manager is None else AdapterWatch(manager, is_frozen)
        runner.tiffin_model = ModelWatch(worker, is_named)


def _model_state(worker: Any) -> ModelState:
    runner = worker.model_runner
    state: ModelState = runner.tiffin_model.state()
    if runner.tiffin_adapters is not None:
        runner.tiffin_adapters.look_for_edits()
    return state


def _adapter_digests(worker: Any) -> dict[int, str | None]:
    watch: AdapterWatch | None = worker.model_runner.tiffin_adapters
    return {} if watch is None else watch.digests()
