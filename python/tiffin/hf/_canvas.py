"""The KV of one whole prompt, any of whose tokens can be loaded or computed."""

import contextlib
from typing import Any

import torch
from transformers.cache_utils import DynamicLayer

from tiffin.hf import _layers
from tiffin.hf._probe import (
    CacheShape,
    base_of,
    cache_argument,
    empty_cache,
    text_config,
)

# A pass has a mask of so many rows, over the tokens up to its last.
_TOKENS_IN_A_PASS = 1024
HIDDEN = -1  # In place of a token's position: nothing attends to it.


class Canvas:
    def __init__(self, model: Any, shape: CacheShape, tokens: torch.Tensor) -> None:
        self._model = model
        self._tokens = tokens
        # For each layer, its keys and values: [1, heads, tokens, width].
        self.layers: dict[int, dict[str, torch.Tensor]] = {}
        for kind, numbers in shape.layers.items():
            heads, width = kind.shape
            size = (len(numbers), 1, heads, len(tokens), width)
            tensors = torch.empty(size, dtype=kind.dtype, device=shape.devices[numbers[0]])
            for number, tensor in zip(numbers, tensors, strict=True):
                self.layers.setdefault(number, {})[kind.part] = tensor

    def copy_from(self, cache: Any, row: int, end: int) -> None:
        """Take a row's last `end` tokens. A window lacks the first, which nothing later sees."""
        for number, parts in self.layers.items():
            for part, tensor in _layers.token_parts(cache.layers[number]).items():
                kept = min(end, tensor.shape[2])
                parts[part][0, :, : end - kept] = 0
                parts[part][0, :, end - kept : end] = tensor[row, :, tensor.shape[2] - kept :]

    def compute(
        self, slots: torch.Tensor, positions: torch.Tensor | None = None, depth: float = 1
    ) -> None:
        """Run the tokens at these rising slots. All before them must be filled, or be among them.

        `positions` has one for each slot of the canvas, if they are not the slots' numbers.
        `depth` is the share of the layers to fill.
        """
        if positions is None:
            positions = torch.arange(len(self._tokens))
        elif len(hidden := (positions == HIDDEN).nonzero()[:, 0]):
            for parts in self.layers.values():
                for tensor in parts.values():
                    tensor[:, :, hidden] = 0  # Masked, but a NaN would spread.
        last_layer = sorted(self.layers)[
            min(int(depth * len(self.layers)) + 1, len(self.layers) - 1)
        ]
        for part in slots.split(_TOKENS_IN_A_PASS) if len(slots) else ():
            self._run(part, positions[: int(part[-1]) + 1], last_layer)

    def _run(self, slots: torch.Tensor, positions: torch.Tensor, last_layer: int) -> None:
        base, cache = base_of(self._model), empty_cache(self._model)
        windows = list(map(_layers.window_of, cache.layers))
        masks = {size: _mask(slots, positions, size, base.dtype) for size in set(windows)}
        masks = {size: mask.to(base.device) for size, mask in masks.items()}
        mask: Any = masks[windows[0]]
        if len(masks) > 1:
            kinds = text_config(base).layer_types
            mask = {kind: masks[size] for kind, size in zip(kinds, windows, strict=False)}
        for number, parts in self.layers.items():
            cache.layers[number] = _ScatteringLayer(
                parts, slots, len(positions), number == last_layer
            )
        # Outside torch.compile, for which each pass would be a new graph.
        with torch.no_grad(), contextlib.suppress(_Filled):
            getattr(self._model, "_orig_mod", self._model)(
                input_ids=self._tokens[None, slots].to(base.device),
                position_ids=positions[None, slots].to(base.device),
                attention_mask=mask,
                use_cache=True,
                **{cache_argument(self._model): cache},
            )


def as_cache(model: Any, canvases: list[Canvas], padding: list[int], end: int) -> Any:
    """A batch's cache, as it would be after the column `end`."""
    cache = empty_cache(model)
    for number, first in canvases[0].layers.items():
        parts = first
        if len(canvases) > 1 or padding[0]:
            parts = {
                part: torch.cat(
                    [
                        torch.nn.functional.pad(canvas.layers[number][part], (0, 0, masked, 0))
                        for canvas, masked in zip(canvases, padding, strict=True)
                    ]
                )
                for part in first
            }
        if _layers.window_of(cache.layers[number]):
            parts = {part: tensor[:, :, :end] for part, tensor in parts.items()}
        cache.layers[number] = _layers.resumed(cache.layers[number], parts, end)
    return cache


def _mask(
    slots: torch.Tensor, positions: torch.Tensor, window: int, dtype: torch.dtype
) -> torch.Tensor:
    unseen = (torch.arange(len(positions)) > slots[:, None]) | (positions == HIDDEN)
    if window:
        unseen |= positions[slots, None] - positions >= window
    mask = torch.zeros(unseen.shape, dtype=dtype).masked_fill_(unseen, torch.finfo(dtype).min)
    return mask[None, None]


class _Filled(Exception):
    """Ends a pass: what follows the last wanted KV would be computed for nothing."""


class _ScatteringLayer(DynamicLayer):
    """Puts new tokens into their slots, and shows the model all up to the last of them."""

    def __init__(
        self, parts: dict[str, torch.Tensor], slots: torch.Tensor, end: int, is_last: bool
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._shown = parts["keys"][:, :, :end], parts["values"][:, :, :end]
        self._is_last = is_last
        self._slots = slots.to(parts["keys"].device)

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        for tensor, states in zip(self._shown, (key_states, value_states), strict=True):
            tensor.index_copy_(2, self._slots, states.to(tensor.dtype))
        if self._is_last:
            raise _Filled
        return self._shown
