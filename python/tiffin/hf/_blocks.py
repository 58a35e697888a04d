"""Transfers KV blocks between a store and a Transformers cache, viewing its tensors as pages."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from tiffin import kv
from tiffin.hf import _layers
from tiffin.hf._devices import finish_queued_work, transfer_device
from tiffin.hf._probe import CacheShape, TensorKind
from tiffin.hf._request import GenerateRequest

BLOCK_TOKENS = 16
_FEW_TOKENS = 64


@dataclass(frozen=True)
class Snapshot:
    """A copy of a cache's recurrent state, after a whole number of blocks."""

    tokens: int
    states: list[dict[str, torch.Tensor]]  # One dictionary for each layer.

    @staticmethod
    def of(cache: Any, tokens: int) -> "Snapshot":
        parts = map(_layers.state_parts, cache.layers)
        return Snapshot(
            tokens, [{name: state.clone() for name, state in states.items()} for states in parts]
        )


@dataclass(frozen=True)
class _Group:
    """The layers with one kind of tensor on one device. A stored block has one page of each."""

    kind: TensorKind
    layers: list[int]
    device: torch.device  # The device on which the store reads and writes their KV.


@dataclass(frozen=True)
class _RowSlice:
    """One batch row of a group's layers. Each tensor is a state or `[heads, tokens, width]`."""

    layers: list[torch.Tensor]
    first_block: int
    blocks: int


class BlockCache:
    """Loads and saves the KV blocks of one version of a model."""

    def __init__(self, store: kv.Cache, identity: str, shape: CacheShape) -> None:
        self.identity = identity
        self.has_state = any(kind.is_state for kind in shape.layers)
        self.resumes_by_token = shape.resumes_by_token
        self._store = store
        self.shape = shape
        self._groups = _groups_of(shape)
        # A transfer covers one device, so each device is laid out as a pipeline stage.
        self._devices = list(dict.fromkeys(group.device for group in self._groups))
        groups = [_stored_as(group, self._devices.index(group.device)) for group in self._groups]
        self._layout = kv.Layout("transformers", groups, revision=identity)

    def in_store(self, store: kv.Cache) -> "BlockCache":
        """Return a copy that uses the same keys in another namespace."""
        other = copy.copy(self)
        other._store = store
        return other

    def load(
        self,
        cache: Any,
        request: GenerateRequest,
        salt: str | bytes | None,
        while_loading: Callable[[], object],
    ) -> int:
        """Fill an empty cache up to the last column that is stored for all rows, and return it.

        `while_loading` is called during each row's copy.
        """
        rows = [
            (self._prompt(request, row, tokens, salt), request.padding[row])
            for row, tokens in enumerate(request.tokens)
        ]
        # The last token is always computed, because its logits are needed.
        end = self._common_end(rows, min(request.tokens.shape[1] - 1, request.limit))
        if self.resumes_by_token and request.tokens.shape[1] - end > max(_FEW_TOKENS, end // 16):
            return 0  # Running the rest token by token would be slower than a full prefill.
        allocated = [_allocate(group, request, end) for group in self._groups]
        for row, (prompt, padding) in enumerate(rows):
            wanted = _round_up(max(0, end - padding))
            slices = [
                self._load_target(group_index, tensors, row, offset - padding, wanted, len(prompt))
                for group_index, (tensors, offset) in enumerate(allocated)
            ]
            if self._load_row(prompt, slices, while_loading) < wanted:
                return 0
        if end <= min(request.padding):
            return 0
        self._install(cache, allocated, end)
        return end

    def save(
        self,
        cache: Any,
        request: GenerateRequest,
        rows: dict[int, torch.Tensor],
        snapshot: Snapshot | None,
        salt: str | bytes | None,
        may_store: Callable[[], bool],
    ) -> int:
        """Store the prefixes of some cache rows, and return how many tokens can be reused.

        `rows` maps a cache row to its tokens. `may_store` is called only if blocks are missing.
        """
        stop = min(request.limit, snapshot.tokens if snapshot else int(cache.get_seq_length()))
        reusable = 0
        for row, tokens in rows.items():
            prompt = self._prompt(request, row // request.copies, tokens[:stop], salt)
            stored = self._store.match(prompt)
            is_new = len(prompt) - stored >= BLOCK_TOKENS
            if is_new and (snapshot or not self.has_state) and may_store():
                self._save_row(cache, row, prompt, request.padding[row // request.copies], snapshot)
                stored = self._store.match(prompt)
            reusable += stored
        return reusable

    def _prompt(
        self, request: GenerateRequest, row: int, tokens: torch.Tensor, salt: str | bytes | None
    ) -> kv.Prompt:
        unpadded, variant = tokens[request.padding[row] :], request.variants[row] or None
        return kv.Prompt(self._layout, unpadded, adapter=variant, salt=salt)

    def _save_row(
        self, cache: Any, row: int, prompt: kv.Prompt, padding: int, snapshot: Snapshot | None
    ) -> None:
        end = len(prompt) // BLOCK_TOKENS
        slices = []
        for group in self._groups:
            part, indices = group.kind.part, group.layers
            if snapshot is not None and group.kind.is_state:
                first, layers = (end - 1, [snapshot.states[index][part][row] for index in indices])
            else:
                layers = [getattr(cache.layers[index], part)[row] for index in indices]
                # A resumed sliding window lacks the tokens before it.
                offset = cache.layers[indices[0]].get_seq_length() - layers[0].shape[1] - padding
                first = min(end, _round_up(max(0, offset)) // BLOCK_TOKENS)
                layers = [layer[:, first * BLOCK_TOKENS - offset :] for layer in layers]
            slices.append(
                _RowSlice([tensor.to(group.device) for tensor in layers], first, end - first)
            )
        tables = _page_tables(slices, len(prompt))
        for pages in self._pages_by_device(slices):
            self._store.save(prompt, pages, tables)

    def _load_row(
        self, prompt: kv.Prompt, slices: list[_RowSlice], while_loading: Callable[[], object]
    ) -> int:
        tables, jobs = _page_tables(slices, len(prompt)), []
        try:
            for pages in self._pages_by_device(slices):
                jobs.append(self._store.submit_load(prompt, pages, tables))
            while_loading()
            return min(job.result() for job in jobs)
        finally:
            # A running job keeps the tensors alive and may write to them.
            for job in jobs:
                job.cancel()

    def _common_end(self, rows: list[tuple[kv.Prompt, int]], end: int) -> int:
        """The last column, up to `end`, from which every row can resume."""
        while True:
            ends = [end]
            for prompt, padding in rows:
                # Attention can discard the last tokens of a block; recurrent state cannot.
                stop = max(0, end - padding)
                stop = min(len(prompt), stop if self.has_state else _round_up(stop))
                ends.append(padding + self._store.match(prompt, stop=stop))
            if min(ends) == end or len(rows) == 1:
                return min(ends)
            end = min(ends)

    def _load_target(
        self,
        group: int,
        tensors: list[torch.Tensor],
        row: int,
        offset: int,
        wanted: int,
        length: int,
    ) -> _RowSlice:
        """Where to load a row's first `wanted` tokens. `tensors` start at token `offset`."""
        kind, first = self._groups[group].kind, self._layout.first_needed_block(group, wanted)
        if kind.is_state:
            return _RowSlice([tensor[row] for tensor in tensors], first, min(1, wanted))
        blocks = (wanted if kind.window else length) // BLOCK_TOKENS - first
        column = max(0, first * BLOCK_TOKENS - offset)
        return _RowSlice([tensor[row, :, column:] for tensor in tensors], first, blocks)

    def _pages_by_device(self, slices: list[_RowSlice]) -> Iterator[kv.Pages]:
        for device in self._devices:
            tensors = [
                _as_pages(group.kind, row_slice) if group.device == device else None
                for group, row_slice in zip(self._groups, slices, strict=True)
            ]
            pages = kv.Pages(self._layout, tensors)
            finish_queued_work(device)
            yield pages

    def _install(
        self, cache: Any, allocated: list[tuple[list[torch.Tensor], int]], end: int
    ) -> None:
        parts: dict[int, dict[str, torch.Tensor]] = {}
        for group, (tensors, offset) in zip(self._groups, allocated, strict=True):
            for index, tensor in zip(group.layers, tensors, strict=True):
                kept = tensor[:, :, : end - offset] if group.kind.window else tensor
                parts.setdefault(index, {})[group.kind.part] = kept.to(self.shape.devices[index])
        for index, layer_parts in parts.items():
            cache.layers[index] = _layers.resumed(cache.layers[index], layer_parts, end)


def _round_up(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS) * BLOCK_TOKENS


def _groups_of(shape: CacheShape) -> list[_Group]:
    targets = {device: transfer_device(device) for device in set(shape.devices.values())}
    layers: dict[tuple[TensorKind, torch.device], list[int]] = {}
    for kind, indices in shape.layers.items():
        for index in indices:
            layers.setdefault((kind, targets[shape.devices[index]]), []).append(index)
    return [_Group(kind, indices, device) for (kind, device), indices in layers.items()]


def _allocate(group: _Group, request: GenerateRequest, end: int) -> tuple[list[torch.Tensor], int]:
    """Return one tensor for each layer of a group, and the column at which they start.

    Decoding replaces the layers' tensors one by one. A shared allocation would be freed only after
    the last replacement, so the KV would take twice its memory.
    """
    kind, (rows, columns) = group.kind, request.tokens.shape
    offset, size = 0, (rows, *kind.shape)
    if not kind.is_state:
        if kind.window:
            # Whole blocks extend past a row's window on both sides.
            offset = max(0, end - kind.window - 2 * BLOCK_TOKENS)
            columns = end + BLOCK_TOKENS - offset
        size = (rows, kind.shape[0], columns, kind.shape[1])
    tensors = [torch.empty(size, dtype=kind.dtype, device=group.device) for _ in group.layers]
    if not kind.is_state:
        _layers.zero_padding(tensors, [padding - offset for padding in request.padding])
    return tensors, offset


def _page_tables(slices: list[_RowSlice], tokens: int) -> list[torch.Tensor]:
    tables = []
    for row_slice in slices:
        table = torch.arange(tokens // BLOCK_TOKENS, device="cpu") - row_slice.first_block
        tables.append(table.where((table >= 0) & (table < row_slice.blocks), -1))
    return tables


def _stored_as(group: _Group, stage: int) -> kv.Group:
    kind, layers = group.kind, group.layers
    dtype = str(kind.dtype).removeprefix("torch.")
    if kind.is_state:
        attention = kv.Attention.RECURRENT
        return kv.Group(
            kind.part, layers, dtype, kind.shape, BLOCK_TOKENS, attention=attention, stage=stage
        )
    heads, width = kind.shape
    return kv.Group(
        name=kind.part,
        layers=layers,
        dtype=dtype,
        page_shape=(heads, BLOCK_TOKENS, width),
        block_tokens=BLOCK_TOKENS,
        page_format="heads, tokens, width",
        attention=kv.Attention.SLIDING if kind.window else kv.Attention.FULL,
        # Widened, so that generation can resume from any token of the last block.
        window=kind.window and kind.window + BLOCK_TOKENS - 1,
        stage=stage,
    )


def _as_pages(kind: TensorKind, row_slice: _RowSlice) -> list[torch.Tensor]:
    if kind.is_state:
        return [state[None] for state in row_slice.layers]
    return [_in_blocks(layer, row_slice.blocks) for layer in row_slice.layers]


def _in_blocks(tensor: torch.Tensor, count: int) -> torch.Tensor:
    heads, _, width = tensor.shape
    head_step, token_step, step = tensor.stride()
    return tensor.as_strided(
        (count, heads, BLOCK_TOKENS, width),
        (BLOCK_TOKENS * token_step, head_step, token_step, step),
    )
