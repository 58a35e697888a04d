"""Reads and fills the layers of a Transformers cache."""

from collections.abc import Iterable
from typing import Any

import torch
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

RECURRENT_LAYERS = {"LinearAttentionLayer", "LinearAttentionAndFullAttentionLayer"}
KNOWN_LAYERS = {"DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer", *RECURRENT_LAYERS}
_TOKEN_PARTS = ("keys", "values")


def window_of(layer: Any) -> int:
    """0 for a layer that sees all tokens."""
    return int(layer.sliding_window) if isinstance(layer, DynamicSlidingWindowLayer) else 0


def token_parts(layer: Any) -> dict[str, torch.Tensor]:
    """Each `[batch, heads, tokens, width]`. None if the layer uses another's KV, or has none."""
    if getattr(layer, "keys", None) is None:
        return {}
    return {part: getattr(layer, part) for part in _TOKEN_PARTS}


def state_parts(layer: Any) -> dict[str, torch.Tensor]:
    """Each `[batch, ...]`, under a name such as "conv 0"."""
    return {
        f"{kind} {number}": tensor
        for kind in ("conv", "recurrent")
        for number, tensor in getattr(layer, f"{kind}_states", {}).items()
        if tensor is not None
    }


def rounding_error(dtype: torch.dtype) -> float:
    """The relative error of one operation. A GPU may multiply float32 with the bits of float16."""
    is_reduced = dtype == torch.float32 and matmul_precision() != "highest"
    return torch.finfo(torch.float16 if is_reduced else dtype).eps


def matmul_precision() -> str:
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:
        # PyTorch refuses to answer once the precision has been set for one back end.
        backends: Any = torch.backends
        return f"{backends.cuda.matmul.fp32_precision} {backends.mkldnn.matmul.fp32_precision}"


def differ(first: torch.Tensor, second: torch.Tensor, tolerance: float) -> bool:
    return bool((first.float() - second.float()).norm() > tolerance * first.float().norm())


def keep_all_tokens(cache: Any) -> None:
    """Make an empty cache's windows keep what slides out of them, so that it can be stored."""
    for number, layer in enumerate(cache.layers):
        if window := window_of(layer):
            cache.layers[number] = _RecordingWindow(window)


def shrink_windows(cache: Any) -> None:
    """Undo `keep_all_tokens`."""
    for layer in filter(window_of, cache.layers):
        layer.record_past = False
        for part, tensor in token_parts(layer).items():
            kept = min(tensor.shape[2], window_of(layer) - 1)
            setattr(layer, part, tensor[:, :, tensor.shape[2] - kept :].clone())


def zero_padding(tensors: Iterable[torch.Tensor], padding: list[int]) -> None:
    """Attention masks the first columns of each row, but a NaN in them would still spread."""
    padded = [(row, columns) for row, columns in enumerate(padding) if columns > 0]
    for tensor in tensors:
        for row, columns in padded:
            tensor[row, :, :columns] = 0


def room_of(layer: Any) -> dict[str, torch.Tensor]:
    """The keys and values of a resumed layer, with their room for the rest of the prompt."""
    return layer.room if isinstance(layer, _ResumedLayer) else {}


def resumed(layer: Any, parts: dict[str, torch.Tensor], tokens: int) -> Any:
    """An empty layer, or its replacement, as it would be after `tokens`. It copies no KV.

    A window's keys and values end there. Others start at the first token, and may have room after.
    """
    if type(layer) is DynamicLayer:
        return _ResumedLayer(parts, tokens)
    if "keys" in parts:
        keys, values = parts["keys"], parts["values"]
        layer.lazy_initialization(keys, values)
        kept = slice(tokens)
        if window := window_of(layer):
            kept = slice(max(0, keys.shape[2] - window + 1), None)
            layer.cumulative_length = tokens
        layer.keys, layer.values = keys[:, :, kept], values[:, :, kept]
    for name in parts.keys() - _TOKEN_PARTS:
        kind, number = name.split()
        getattr(layer, f"update_{kind}_state")(parts[name], int(number))
    if hasattr(layer, "cumulative_length_linear"):
        layer.cumulative_length_linear.fill_(tokens)
    return layer


class _ResumedLayer(DynamicLayer):
    """Has room for the whole prompt, so that the prefill need not copy what was loaded."""

    def __init__(self, room: dict[str, torch.Tensor], loaded: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.dtype, self.device, self.is_initialized = room["keys"].dtype, room["keys"].device, True
        self.room = room
        self._shown: torch.Tensor | None = None
        self._show(loaded)

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        # Reordering or cropping the cache replaces its keys, which are then not those in the room.
        if self.room and self._shown is self.keys:
            start = self.get_seq_length()
            stop = start + key_states.shape[2]
            keys, values = (self.room[part][:, :, start:stop] for part in _TOKEN_PARTS)
            if (key_states.shape, key_states.dtype) == (keys.shape, keys.dtype):
                keys.copy_(key_states)
                values.copy_(value_states)
                return self._show(stop)
        self.room, self._shown = {}, None
        return super().update(key_states, value_states, *args, **kwargs)

    def _show(self, tokens: int) -> tuple[torch.Tensor, torch.Tensor]:
        keys, values = (self.room[part][:, :, :tokens] for part in _TOKEN_PARTS)
        self.keys, self.values, self._shown = keys, values, keys
        return keys, values


class _RecordingWindow(DynamicSlidingWindowLayer):
    """Keeps all its tokens, and shows attention only those that the window's mask covers.

    In Transformers 5.17 the base class shows all that it keeps.
    """

    def __init__(self, window: int) -> None:
        super().__init__(sliding_window=window)
        self.record_past = True

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        keys, values = super().update(key_states, value_states, *args, **kwargs)
        visible = self.sliding_window - 1 + key_states.shape[2]
        return keys[:, :, -visible:], values[:, :, -visible:]
