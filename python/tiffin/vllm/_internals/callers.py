"""Finds objects that vLLM does not hand to a connector, among the connector's callers."""

import inspect
from collections.abc import Iterator
from types import FrameType
from typing import Any

from torch import nn
from vllm.distributed.kv_transfer.kv_connector.v1.multi_connector import MultiConnector

from tiffin.errors import InvalidArgument


def calling_model() -> nn.Module:
    """Call this while the model runner registers its KV cache."""
    for caller in _callers():
        if hasattr(type(caller), "get_model"):
            model: nn.Module = caller.get_model()
            return model
    raise InvalidArgument("vLLM's model runner was not found")


def calling_core() -> Any:
    """Call this while the engine hands the workers' descriptions to the scheduler's connector."""
    for caller in _callers():
        if hasattr(caller, "model_executor"):
            return caller
    raise InvalidArgument("vLLM's executor was not found")


def is_called_by_a_pause() -> bool:
    """A pause or a sleep resets the connector by default, through this method of the engine."""
    return any(frame.f_code.co_name == "_reset_caches" for frame in _frames())


def enclosing_transfer_config() -> Any | None:
    """The configuration of the `MultiConnector` that is making this connector, if one is."""
    enclosing = [caller for caller in _callers() if isinstance(caller, MultiConnector)]
    return enclosing[-1]._kv_transfer_config if enclosing else None


def _callers() -> Iterator[Any]:
    for frame in _frames():
        # The extensible KV cache is registered by a plain function that is given the runner.
        yield from (frame.f_locals[name] for name in ("self", "runner") if name in frame.f_locals)


def _frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back
