"""Simulates an engine's paged KV cache, for the parts that time saves and loads."""

import itertools

import torch

import tiffin
from gpu_kit.harness import Harness
from tiffin import kv

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
_LAYERS = 32
_BLOCK_TOKENS = 16
_salts = itertools.count()


class PagedCache:
    """Each layer is an allocation of its own, and a prompt's pages lie in random order."""

    def __init__(
        self, harness: Harness, total_bytes: int, page_bytes: int, on_host: bool = False
    ) -> None:
        self.bytes = total_bytes
        self._blocks = total_bytes // _LAYERS // page_bytes
        self._harness = harness
        self.layout = kv.Layout(
            "kit", [kv.Group("kv", range(_LAYERS), "uint8", [page_bytes], _BLOCK_TOKENS)]
        )
        layers = [harness.random_bytes(self._blocks, page_bytes) for _ in range(_LAYERS)]
        self.layers = [layer.cpu() for layer in layers] if on_host else layers
        self.pages = kv.Pages(
            self.layout, [self.layers if on_host else [*map(harness.on_gpu, layers)]]
        )
        self.tables = [torch.randperm(self._blocks)]

    def new_prompt(self) -> kv.Prompt:
        """Return a prompt that has never been stored."""
        tokens = torch.arange(self._blocks * _BLOCK_TOKENS)
        return kv.Prompt(self.layout, tokens, salt=str(next(_salts)))

    def save(self, store: tiffin.Store, prompt: kv.Prompt) -> None:
        self._require_all(kv.Cache(store).save(prompt, self.pages, self.tables))

    def load(self, store: tiffin.Store, prompt: kv.Prompt) -> None:
        self._require_all(kv.Cache(store).load(prompt, self.pages, self.tables))

    def load_by_layer(self, store: tiffin.Store, prompt: kv.Prompt) -> None:
        plan, progress = kv.Plan.for_load(prompt, self.tables), kv.LayerProgress()
        kv.Cache(store).load_plan(plan, self.pages, by_layer=progress)
        if not progress.is_assured:
            raise AssertionError("the blocks were not loaded layer by layer")

    def clear(self) -> None:
        for layer in self.layers:
            layer.zero_()

    def equals(self, other: "PagedCache") -> bool:
        """Whether the prompt's blocks are the same in both, wherever their pages are."""
        device = self._harness.device
        ours, theirs = self.tables[0].to(device), other.tables[0].to(device)
        return all(
            torch.equal(one.to(device)[ours], another.to(device)[theirs])
            for one, another in zip(self.layers, other.layers, strict=True)
        )

    def _require_all(self, tokens: int) -> None:
        if tokens != self._blocks * _BLOCK_TOKENS:
            raise AssertionError(f"only {tokens} of {self._blocks * _BLOCK_TOKENS} tokens moved")


class CanonicalCache(PagedCache):
    """One rank of Llama-3-70B with this many of its 8 KV heads. `order` is HND or NHD."""

    _LAYERS, _MODEL_HEADS, _ROW_BYTES = 80, 8, 512

    def __init__(self, harness: Harness, total_bytes: int, heads: int, order: str) -> None:
        block_bytes = self._LAYERS * heads * _BLOCK_TOKENS * self._ROW_BYTES
        self._blocks = total_bytes // block_bytes
        self.bytes = self._blocks * block_bytes
        self._harness = harness
        shape, held = (_BLOCK_TOKENS, self._ROW_BYTES), kv.Canonical(_BLOCK_TOKENS)
        layers = range(self._LAYERS)
        group = kv.Group("kv", layers, "uint8", shape, shards=self._MODEL_HEADS, canonical=held)
        self.layout = kv.Layout("kit", [group])
        axes = (heads, _BLOCK_TOKENS) if order == "HND" else (_BLOCK_TOKENS, heads)
        tensors = [harness.random_bytes(self._blocks, *axes, self._ROW_BYTES) for _ in layers]
        self.layers = tensors if order == "HND" else [one.transpose(1, 2) for one in tensors]
        self.pages = kv.Pages(self.layout, [[*map(harness.on_gpu, self.layers)]])
        self.tables = [torch.randperm(self._blocks)]


def round_trips(
    harness: Harness, store: tiffin.Store, total_bytes: int, page_bytes: int = 8 * KIB
) -> bool:
    source, target = (PagedCache(harness, total_bytes, page_bytes) for _ in range(2))
    prompt = source.new_prompt()
    source.save(store, prompt)
    target.load(store, prompt)
    return target.equals(source)
