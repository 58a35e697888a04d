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
    input_device,
    text_config,
)

# A pass has a mask of so many rows, over the tokens up to its last.
_TOKENS_IN_A_PASS = 1024
HIDDEN = -1  # In place of a token's position: nothing attends to it.


# For each layer, its keys and values: [rows, heads, tokens, width].
LayerTensors = dict[int, dict[str, torch.Tensor]]


def allocate(shape: CacheShape, rows: int, columns: int) -> LayerTensors:
    return {number: _allocate_layer(shape, number, rows, columns) for number in shape.devices}


def continued(cache: Any, shape: CacheShape, rows: int, columns: int, end: int) -> LayerTensors:
    """Tensors for all columns, which start with the `end` tokens of a cache.

    They are the cache's own where it has room for all. Writing after `end` leaves it valid.
    """
    layers = {}
    for number in shape.devices:
        layer = cache.layers[number]
        layers[number] = _layers.room_of(layer)
        if layers[number]:
            continue
        layers[number] = _allocate_layer(shape, number, rows, columns)
        for part, tensor in _layers.token_parts(layer).items():
            # A window lacks the first tokens, which nothing later sees.
            first = end - tensor.shape[2]
            layers[number][part][:, :, :first] = 0
            layers[number][part][:, :, first:end] = tensor
    return layers


def row_of(layers: LayerTensors, row: int, padding: int) -> LayerTensors:
    """Views of one row without its padding, which is set to zero."""
    for parts in layers.values():
        _layers.zero_padding((tensor[row : row + 1] for tensor in parts.values()), [padding])
    return {
        number: {part: tensor[row : row + 1, :, padding:] for part, tensor in parts.items()}
        for number, parts in layers.items()
    }


def as_cache(model: Any, layers: LayerTensors, end: int) -> Any:
    """A cache over the same memory, as it would be after the column `end`."""
    cache = empty_cache(model)
    for number, parts in layers.items():
        if _layers.window_of(cache.layers[number]):
            parts = {part: tensor[:, :, :end] for part, tensor in parts.items()}
        cache.layers[number] = _layers.resumed(cache.layers[number], parts, end)
    return cache


def _allocate_layer(
    shape: CacheShape, number: int, rows: int, columns: int
) -> dict[str, torch.Tensor]:
    return {
        kind.part: torch.empty(
            (rows, kind.shape[0], columns, kind.shape[1]),
            dtype=kind.dtype,
            device=shape.devices[number],
        )
        for kind, numbers in shape.layers.items()
        if number in numbers
    }


class Canvas:
    """`layers` has one row, with a slot for each of `tokens`. Tokens and slots are on the CPU."""

    def __init__(self, model: Any, layers: LayerTensors, tokens: torch.Tensor) -> None:
        self._model = model
        self.tokens = tokens
        self.layers = layers

    @staticmethod
    def empty(model: Any, shape: CacheShape, tokens: torch.Tensor) -> "Canvas":
        return Canvas(model, allocate(shape, 1, len(tokens)), tokens)

    def on_devices(self, slots: torch.Tensor) -> dict[torch.device, torch.Tensor]:
        """A copy for each device, since every copy to a GPU waits for the work before it."""
        devices = {parts["keys"].device for parts in self.layers.values()}
        return {device: slots.to(device) for device in devices}

    def compute(
        self, slots: torch.Tensor, positions: torch.Tensor | None = None, depth: float = 1
    ) -> None:
        """Run the tokens at these rising slots. All before them must be filled, or be among them.

        `positions` has one for each slot of the canvas, if they are not the slots' numbers.
        `depth` is the share of the layers to fill.
        """
        if positions is None:
            positions = torch.arange(len(self.tokens), device="cpu")
        elif len(hidden := (positions == HIDDEN).nonzero()[:, 0]):
            hidden_on = self.on_devices(hidden)
            for parts in self.layers.values():
                for tensor in parts.values():
                    # They are masked, but a NaN would spread.
                    tensor.index_fill_(2, hidden_on[tensor.device], 0)
        last_layer = sorted(self.layers)[
            min(int(depth * len(self.layers)) + 1, len(self.layers) - 1)
        ]
        for part in slots.split(_TOKENS_IN_A_PASS) if len(slots) else ():
            self._run(part, positions[: int(part[-1]) + 1], last_layer)

    def _run(self, slots: torch.Tensor, positions: torch.Tensor, last_layer: int) -> None:
        base, cache = base_of(self._model), empty_cache(self._model)
        device, windows = input_device(base), list(map(_layers.window_of, cache.layers))
        # A mask has millions of elements, so it is made on the device that uses it.
        places = slots.to(device), positions.to(device)
        masks = {size: _mask(*places, size, base.dtype) for size in set(windows)}
        mask: Any = masks[windows[0]]
        if len(masks) > 1:
            kinds = text_config(base).layer_types
            mask = {kind: masks[size] for kind, size in zip(kinds, windows, strict=False)}
        slots_on = self.on_devices(slots)
        for number, parts in self.layers.items():
            cache.layers[number] = _ScatteringLayer(
                parts, slots_on[parts["keys"].device], len(positions), number == last_layer
            )
        # Outside torch.compile, for which each pass would be a new graph.
        with torch.no_grad(), contextlib.suppress(_Filled):
            getattr(self._model, "_orig_mod", self._model)(
                input_ids=self.tokens[None, slots].to(device),
                position_ids=positions[None, slots].to(device),
                attention_mask=mask,
                use_cache=True,
                **{cache_argument(self._model): cache},
            )


def _mask(
    slots: torch.Tensor, positions: torch.Tensor, window: int, dtype: torch.dtype
) -> torch.Tensor:
    columns = torch.arange(len(positions), device=positions.device)
    unseen = (columns > slots[:, None]) | (positions == HIDDEN)
    if window:
        unseen |= positions[slots, None] - positions >= window
    mask = torch.zeros_like(unseen, dtype=dtype).masked_fill_(unseen, torch.finfo(dtype).min)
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
        self._slots = slots

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        for tensor, states in zip(self._shown, (key_states, value_states), strict=True):
            tensor.index_copy_(2, self._slots, states.to(tensor.dtype))
        if self._is_last:
            raise _Filled
        return self._shown
