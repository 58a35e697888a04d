"""Reads and fills the layers of a Transformers cache."""

from typing import Any

import torch
from transformers.cache_utils import DynamicLayer

PLAIN, WINDOW = "DynamicLayer", "DynamicSlidingWindowLayer"
KNOWN_LAYERS = (
    PLAIN,
    WINDOW,
    "LinearAttentionLayer",
    "LinearAttentionAndFullAttentionLayer",
    "DummyLayer",
)
_TOKEN_PARTS = ("keys", "values")


def window_of(layer: Any) -> int:
    """0 for a layer that sees all tokens."""
    return int(layer.sliding_window) if type(layer).__name__ == WINDOW else 0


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


def differ(first: torch.Tensor, second: torch.Tensor, tolerance: float) -> bool:
    return bool((first.float() - second.float()).norm() > tolerance * first.float().norm())


def keep_all_tokens(cache: Any) -> None:
    """Make windows keep what slides out of them, so that it can be stored."""
    for layer in filter(window_of, cache.layers):
        layer.record_past = True


def shrink_windows(cache: Any) -> None:
    """Undo `keep_all_tokens`."""
    for layer in filter(window_of, cache.layers):
        layer.record_past = False
        for part, tensor in token_parts(layer).items():
            kept = min(tensor.shape[2], window_of(layer) - 1)
            setattr(layer, part, tensor[:, :, tensor.shape[2] - kept :].clone())


def resumed(layer: Any, parts: dict[str, torch.Tensor], tokens: int) -> Any:
    """An empty layer, or its replacement, as it would be after `tokens`.

    A window's keys and values end there. Others start at the first token, and may have room after.
    """
    if type(layer).__name__ == PLAIN:
        return _ResumedLayer(parts["keys"], parts["values"], tokens)
    if window_of(layer):
        layer.update(parts["keys"], parts["values"])
        layer.cumulative_length = tokens
        return layer
    if "keys" in parts:
        layer.update(parts["keys"][:, :, :tokens], parts["values"][:, :, :tokens])
    for name in parts.keys() - _TOKEN_PARTS:
        kind, number = name.split()
        getattr(layer, f"update_{kind}_state")(parts[name], int(number))
    if hasattr(layer, "cumulative_length_linear"):
        layer.cumulative_length_linear.fill_(tokens)
    return layer


class _ResumedLayer(DynamicLayer):
    """Has room for the whole prompt, so that the prefill need not copy what was loaded."""

    def __init__(self, keys: torch.Tensor, values: torch.Tensor, loaded: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.lazy_initialization(keys, values)
        self.keys, self.values = keys[:, :, :loaded], values[:, :, :loaded]
        self._room: tuple[torch.Tensor, ...] | None = (self.keys, keys, values)

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        room, self._room = self._room, None
        if room is not None and room[0] is self.keys:
            loaded, keys, values = room
            start = loaded.shape[2]
            if key_states.shape == keys[:, :, start:].shape and key_states.dtype == keys.dtype:
                keys[:, :, start:], values[:, :, start:] = key_states, value_states
                self.keys, self.values = keys, values
                return keys, values
        return super().update(key_states, value_states, *args, **kwargs)
