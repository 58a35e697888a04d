"""Reads and fills the layers of a Transformers cache."""

from collections.abc import Iterable
from typing import Any

import torch
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

RECURRENT_LAYERS = {"LinearAttentionLayer", "LinearAttentionAndFullAttentionLayer"}
KNOWN_LAYERS = {"DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer", *RECURRENT_LAYERS}
_TOKEN_PARTS = ("keys", "values")


def window_of(layer: Any) -> int:
    """The layer's sliding window, or 0 for full attention."""
    return int(layer.sliding_window) if isinstance(layer, DynamicSlidingWindowLayer) else 0


def token_parts(layer: Any) -> dict[str, torch.Tensor]:
    """Keys and values as `[batch, heads, tokens, width]`. Empty if the layer has no own KV."""
    if getattr(layer, "keys", None) is None:
        return {}
    return {part: getattr(layer, part) for part in _TOKEN_PARTS}


def state_parts(layer: Any) -> dict[str, torch.Tensor]:
    """The recurrent states as `[batch, ...]`, under names such as "conv 0"."""
    return {
        f"{kind} {index}": tensor
        for kind in ("conv", "recurrent")
        for index, tensor in getattr(layer, f"{kind}_states", {}).items()
        if tensor is not None
    }


def rounding_error(dtype: torch.dtype) -> float:
    """The relative error of one operation. With TF32, float32 has the precision of float16."""
    is_reduced = dtype == torch.float32 and matmul_precision() != "highest"
    return torch.finfo(torch.float16 if is_reduced else dtype).eps


def matmul_precision() -> str:
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:
        # PyTorch raises once the precision has been set for a single back end.
        backends: Any = torch.backends
        return f"{backends.cuda.matmul.fp32_precision} {backends.mkldnn.matmul.fp32_precision}"


def differ(first: torch.Tensor, second: torch.Tensor, tolerance: float) -> bool:
    return bool((first.float() - second.float()).norm() > tolerance * first.float().norm())


def keep_all_tokens(cache: Any) -> None:
    """Make an empty cache's sliding windows keep all tokens, so that they can be stored."""
    for index, layer in enumerate(cache.layers):
        if window := window_of(layer):
            cache.layers[index] = _RecordingWindow(window)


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


def buffers_of(layer: Any) -> dict[str, torch.Tensor]:
    """A resumed layer's key and value buffers, which have space for the whole prompt."""
    return layer.buffers if isinstance(layer, _ResumedLayer) else {}


def resumed(layer: Any, parts: dict[str, torch.Tensor], tokens: int) -> Any:
    """Return the empty `layer`, or a replacement, holding `tokens` of `parts` without a copy.

    A sliding window's tensors end at `tokens`. Other tensors start at the first token, and may have
    spare capacity.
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
        kind, index = name.split()
        getattr(layer, f"update_{kind}_state")(parts[name], int(index))
    if hasattr(layer, "cumulative_length_linear"):
        layer.cumulative_length_linear.fill_(tokens)
    return layer


class _ResumedLayer(DynamicLayer):
    """Has buffers for the whole prompt, so that the prefill need not copy the loaded KV."""

    def __init__(self, buffers: dict[str, torch.Tensor], loaded: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.dtype, self.device = buffers["keys"].dtype, buffers["keys"].device
        self.is_initialized = True
        self.buffers = buffers
        self._visible: torch.Tensor | None = None
        self._expose(loaded)

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        # Reordering or cropping the cache replaces its keys, which detaches them from the buffers.
        if self.buffers and self._visible is self.keys:
            start = self.get_seq_length()
            stop = start + key_states.shape[2]
            keys, values = (self.buffers[part][:, :, start:stop] for part in _TOKEN_PARTS)
            if (key_states.shape, key_states.dtype) == (keys.shape, keys.dtype):
                keys.copy_(key_states)
                values.copy_(value_states)
                return self._expose(stop)
        self.buffers, self._visible = {}, None
        return super().update(key_states, value_states, *args, **kwargs)

    def _expose(self, tokens: int) -> tuple[torch.Tensor, torch.Tensor]:
        keys, values = (self.buffers[part][:, :, :tokens] for part in _TOKEN_PARTS)
        self.keys, self.values, self._visible = keys, values, keys
        return keys, values


class _RecordingWindow(DynamicSlidingWindowLayer):
    """Keeps all tokens, but returns to attention only those that the window's mask covers.

    In Transformers 5.17 the base class returns every token that it keeps.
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
