"""Moves KV between a store and a Transformers cache, whose tensors it views as pages."""

from collections.abc import Callable
from typing import Any

import torch
from transformers.cache_utils import DynamicLayer

from tiffin import kv
from tiffin.hf._probe import CacheShape, TensorKind
from tiffin.hf._request import Request

BLOCK_TOKENS = 16


class Blocks:
    """The stored KV of one set of weights."""

    def __init__(self, store: kv.Cache, identity: str, shape: CacheShape) -> None:
        self.identity = identity
        self._store = store
        self._shape = shape
        groups = [
            kv.Group(
                name=kind.part,
                layers=layers,
                dtype=str(kind.dtype).removeprefix("torch."),
                page_shape=(kind.heads, BLOCK_TOKENS, kind.width),
                block_tokens=BLOCK_TOKENS,
                page_format="heads, tokens, width",
            )
            for kind, layers in shape.layers.items()
        ]
        self._layout = kv.Layout("transformers", groups, revision=identity)

    def load(self, cache: Any, request: Request, salt: str | bytes | None) -> int:
        """Fill an empty cache as far as all rows are stored. Returns that column."""
        rows, columns = request.tokens.shape
        tensors = {
            kind: torch.empty(len(layers), rows, kind.heads, columns, kind.width, dtype=kind.dtype)
            for kind, layers in self._shape.layers.items()
        }
        ends = []
        for row, padding in enumerate(request.padding):
            prompt = kv.Prompt(self._layout, request.tokens[row, padding:], salt=salt)
            of_row = [tensor[:, row, :, padding:] for tensor in tensors.values()]
            ends.append(padding + self._move(self._store.load, prompt, of_row))
            for tensor in tensors.values() if padding else ():
                tensor[:, row, :, :padding] = 0  # Masked, but a NaN would still spread.
        # The last token is always computed, for its logits.
        end = min(*ends, columns - 1)
        if end <= min(request.padding):
            return 0
        self._install(cache, tensors, end, request.copies)
        return end

    def save(self, cache: Any, row: int, tokens: torch.Tensor, padding: int, salt: Any) -> int:
        """Store one row of the cache, which holds `tokens`. Returns how many are now stored."""
        prompt = kv.Prompt(self._layout, tokens[padding:], salt=salt)
        start = self._store.match(prompt)
        if len(prompt) - start < BLOCK_TOKENS:
            return start
        tensors = [
            [getattr(cache.layers[layer], kind.part)[row, :, padding:].cpu() for layer in layers]
            for kind, layers in self._shape.layers.items()
        ]
        return self._move(self._store.save, prompt, tensors)

    def _move(self, transfer: Callable[..., int], prompt: kv.Prompt, tensors: list[Any]) -> int:
        """`tensors` has for each group its layers, each `[heads, tokens, width]`."""
        count = len(prompt) // BLOCK_TOKENS
        if count == 0:
            return 0
        pages = [[_as_pages(layer, count) for layer in layers] for layers in tensors]
        return transfer(prompt, kv.Pages(self._layout, pages), [range(count)] * len(pages))

    def _install(
        self, cache: Any, tensors: dict[TensorKind, torch.Tensor], end: int, copies: int
    ) -> None:
        parts: dict[int, dict[str, torch.Tensor]] = {}
        for kind, layers in self._shape.layers.items():
            for layer, tensor in zip(layers, tensors[kind], strict=True):
                placed = tensor.to(self._shape.devices[layer])
                repeated = placed.repeat_interleave(copies, dim=0) if copies > 1 else placed
                parts.setdefault(layer, {})[kind.part] = repeated
        for number, part in parts.items():
            cache.layers[number] = _ResumedLayer(part["keys"], part["values"], end)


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


def _as_pages(tensor: torch.Tensor, count: int) -> torch.Tensor:
    heads, _, width = tensor.shape
    head_step, token_step, step = tensor.stride()
    return tensor.as_strided(
        (count, heads, BLOCK_TOKENS, width),
        (BLOCK_TOKENS * token_step, head_step, token_step, step),
    )
