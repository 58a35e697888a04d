"""Moves KV between a store and a Transformers cache, whose tensors it views as pages."""

from dataclasses import dataclass
from typing import Any

import torch

from tiffin import kv
from tiffin.hf import _layers
from tiffin.hf._probe import CacheShape, TensorKind
from tiffin.hf._request import Request

BLOCK_TOKENS = 16
_FEW_TOKENS = 64


@dataclass(frozen=True)
class Snapshot:
    """A copy of a cache's recurrent state, after a whole number of blocks."""

    tokens: int
    states: list[dict[str, torch.Tensor]]  # For each layer.

    @staticmethod
    def of(cache: Any, tokens: int) -> "Snapshot":
        parts = map(_layers.state_parts, cache.layers)
        return Snapshot(
            tokens, [{name: state.clone() for name, state in of.items()} for of in parts]
        )


@dataclass(frozen=True)
class _Stretch:
    """The tensors of a group's layers for one row: a state, or `[heads, tokens, width]`."""

    layers: list[torch.Tensor]
    first_block: int
    blocks: int


class Blocks:
    """The stored KV of one set of weights."""

    def __init__(self, store: kv.Cache, identity: str, shape: CacheShape) -> None:
        self.identity = identity
        self.has_state = any(kind.is_state for kind in shape.layers)
        self.resumes_by_token = shape.resumes_by_token
        self._store = store
        self.shape = shape
        groups = [_group(kind, layers) for kind, layers in shape.layers.items()]
        self._layout = kv.Layout("transformers", groups, revision=identity)

    def load(self, cache: Any, request: Request, salt: str | bytes | None) -> int:
        """Fill an empty cache as far as all rows are stored. Returns that column."""
        rows = [
            (kv.Prompt(self._layout, tokens[padding:], salt=salt), padding)
            for tokens, padding in zip(request.tokens, request.padding, strict=True)
        ]
        # The last token is always computed, for its logits.
        end = self._common_end(rows, request.tokens.shape[1] - 1)
        if self.resumes_by_token and request.tokens.shape[1] - end > max(_FEW_TOKENS, end // 16):
            return 0  # One token at a time, the rest would take longer than all of it at once.
        tensors = {kind: self._allocate(kind, request, end) for kind in self.shape.layers}
        for row, (prompt, padding) in enumerate(rows):
            wanted = _round_up(max(0, end - padding))
            stretches = [
                self._room(group, kind, tensor[:, row], offset - padding, wanted, len(prompt))
                for group, (kind, (tensor, offset)) in enumerate(tensors.items())
            ]
            if self._store.load(prompt, *self._as_pages(stretches, len(prompt))) < wanted:
                return 0
        if end <= min(request.padding):
            return 0
        self._install(cache, tensors, end)
        return end

    def save(
        self,
        cache: Any,
        row: int,
        tokens: torch.Tensor,
        padding: int,
        snapshot: Snapshot | None,
        salt: Any,
    ) -> int:
        """Store the start of one row of the cache. Returns how many of its tokens can be reused."""
        stop = None if snapshot is None else snapshot.tokens
        prompt = kv.Prompt(self._layout, tokens[padding:stop], salt=salt)
        stored = self._store.match(prompt)
        if len(prompt) - stored < BLOCK_TOKENS or (self.has_state and snapshot is None):
            return stored
        end = len(prompt) // BLOCK_TOKENS
        stretches = []
        for kind, numbers in self.shape.layers.items():
            if snapshot is not None and kind.is_state:
                states = [snapshot.states[number][kind.part][row].cpu() for number in numbers]
                stretches.append(_Stretch(states, end - 1, 1))
                continue
            layers = [getattr(cache.layers[number], kind.part)[row] for number in numbers]
            # A window that was resumed lacks the tokens before it.
            offset = cache.layers[numbers[0]].get_seq_length() - layers[0].shape[1] - padding
            first = min(end, _round_up(max(0, offset)) // BLOCK_TOKENS)
            layers = [layer[:, first * BLOCK_TOKENS - offset :].cpu() for layer in layers]
            stretches.append(_Stretch(layers, first, end - first))
        self._store.save(prompt, *self._as_pages(stretches, len(prompt)))
        return self._store.match(prompt)

    def _common_end(self, rows: list[tuple[kv.Prompt, int]], end: int) -> int:
        """The last column up to `end` at which every row can go on."""
        while True:
            ends = [end]
            for prompt, padding in rows:
                # Attention can drop the last tokens of a block again; recurrent state cannot.
                stop = max(0, end - padding)
                stop = min(len(prompt), stop if self.has_state else _round_up(stop))
                ends.append(padding + self._store.match(prompt, stop=stop))
            if min(ends) == end or len(rows) == 1:
                return min(ends)
            end = min(ends)

    def _allocate(self, kind: TensorKind, request: Request, end: int) -> tuple[torch.Tensor, int]:
        """A tensor for all layers and rows of a kind, and the column at which it starts."""
        rows, columns = request.tokens.shape
        leading = (len(self.shape.layers[kind]), rows)
        if kind.is_state:
            return torch.empty(*leading, *kind.shape, dtype=kind.dtype), 0
        # A row's whole blocks reach past its window on both sides.
        offset = max(0, end - kind.window - 2 * BLOCK_TOKENS) if kind.window else 0
        columns = end + BLOCK_TOKENS - offset if kind.window else columns
        heads, width = kind.shape
        tensor = torch.empty(*leading, heads, columns, width, dtype=kind.dtype)
        for row, padding in enumerate(request.padding):
            tensor[:, row, :, : max(0, padding - offset)] = 0  # Masked, but a NaN would spread.
        return tensor, offset

    def _room(
        self,
        group: int,
        kind: TensorKind,
        tensor: torch.Tensor,
        offset: int,
        wanted: int,
        length: int,
    ) -> _Stretch:
        """Where to load the first `wanted` tokens of a row. `tensor` starts at token `offset`."""
        first = self._layout.first_needed_block(group, wanted)
        if kind.is_state:
            return _Stretch(list(tensor), first, min(1, wanted))
        blocks = (wanted if kind.window else length) // BLOCK_TOKENS - first
        return _Stretch(list(tensor[:, :, max(0, first * BLOCK_TOKENS - offset) :]), first, blocks)

    def _as_pages(self, stretches: list[_Stretch], tokens: int) -> tuple[kv.Pages, list[Any]]:
        pages, tables = [], []
        for kind, stretch in zip(self.shape.layers, stretches, strict=True):
            if kind.is_state:
                pages.append([state[None] for state in stretch.layers])
            else:
                pages.append([_in_blocks(layer, stretch.blocks) for layer in stretch.layers])
            table = torch.arange(tokens // BLOCK_TOKENS) - stretch.first_block
            tables.append(table.where((table >= 0) & (table < stretch.blocks), -1))
        return kv.Pages(self._layout, pages), tables

    def _install(
        self, cache: Any, tensors: dict[TensorKind, tuple[torch.Tensor, int]], end: int
    ) -> None:
        parts: dict[int, dict[str, torch.Tensor]] = {}
        for kind, (tensor, offset) in tensors.items():
            if kind.window:
                tensor = tensor[..., max(0, end - kind.window + 1) - offset : end - offset, :]
            for number, of_layer in zip(self.shape.layers[kind], tensor, strict=True):
                parts.setdefault(number, {})[kind.part] = of_layer.to(self.shape.devices[number])
        for number, of_layer_parts in parts.items():
            cache.layers[number] = _layers.resumed(cache.layers[number], of_layer_parts, end)


def _round_up(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS) * BLOCK_TOKENS


def _group(kind: TensorKind, layers: list[int]) -> kv.Group:
    dtype = str(kind.dtype).removeprefix("torch.")
    if kind.is_state:
        attention = kv.Attention.RECURRENT
        return kv.Group(kind.part, layers, dtype, kind.shape, BLOCK_TOKENS, attention=attention)
    heads, width = kind.shape
    return kv.Group(
        name=kind.part,
        layers=layers,
        dtype=dtype,
        page_shape=(heads, BLOCK_TOKENS, width),
        block_tokens=BLOCK_TOKENS,
        page_format="heads, tokens, width",
        attention=kv.Attention.SLIDING if kind.window else kv.Attention.FULL,
        # Wide enough to go on from any token of the last block.
        window=kind.window and kind.window + BLOCK_TOKENS - 1,
    )


def _in_blocks(tensor: torch.Tensor, count: int) -> torch.Tensor:
    heads, _, width = tensor.shape
    head_step, token_step, step = tensor.stride()
    return tensor.as_strided(
        (count, heads, BLOCK_TOKENS, width),
        (BLOCK_TOKENS * token_step, head_step, token_step, step),
    )
