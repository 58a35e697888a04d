"""Counts updates of the engine's weights, which SGLang does not report to a back end."""

import functools
import traceback
from collections.abc import Callable
from typing import Any

from sglang.srt.model_executor.model_runner_components.weight_updater import WeightUpdater

# Every other public method counts as an update, including any that a later SGLang adds.
_READ_ONLY_METHODS = {"init_weights_update_group", "destroy_weights_update_group", "load_rejection"}
_RUN_TIME_ATTACH = "attach_hicache_storage_wrapped"

_count = 0
_is_watching = False


def watch() -> None:
    """Start counting. Call this while a back end is being attached."""
    global _count, _is_watching
    if _is_watching:
        return
    _is_watching = True
    # An engine that was already serving may have been updated before counting began.
    _count += any(
        frame.f_code.co_name == _RUN_TIME_ATTACH for frame, _ in traceback.walk_stack(None)
    )
    for name, method in list(vars(WeightUpdater).items()):
        if callable(method) and not name.startswith("_") and name not in _READ_ONLY_METHODS:
            setattr(WeightUpdater, name, _counted(method))


def count() -> int:
    """Zero only while the weights are certainly those that the engine loaded at start-up."""
    return _count


def _counted(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def counted(*arguments: Any, **options: Any) -> Any:
        global _count
        _count += 1  # Count first, because a failed update may have changed some weights.
        return method(*arguments, **options)

    return counted
