"""Computes documents' KV, and moves it between a store and a canvas."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from tiffin import kv
from tiffin._store import Store
from tiffin.hf._canvas import Canvas
from tiffin.hf._devices import finish_queued_work
from tiffin.hf._probe import CacheShape
from tiffin.hf._rotary import find_rotaries
from tiffin.kv._shelf import Listed

_ONE_PAGE = [[0]]


@dataclass(frozen=True)
class StoredDocument:
    """Where a document's KV is: named keys, in a namespace of the store."""

    keys: list[str]
    preamble_keys: list[str]
    namespace: str


class Documents:
    """For one set of weights. Raises `UnsupportedModel` if their KV cannot be moved."""

    def __init__(
        self, model: Any, store: Store, identity: str, shape: CacheShape, salt: Any
    ) -> None:
        self._model = model
        self._store = store
        self._cache = kv.Cache(store)
        self._identity = identity
        self._shape = shape
        self._salt = salt
        self._rotaries = find_rotaries(model, shape)
        canvas = Canvas.empty(model, shape, torch.zeros(1, device="cpu"))
        self._formats = [pages.format for pages in self._pages_by_device(canvas)]

    def name(self, document: Listed) -> kv.Document:
        return kv.Document(document.tokens, document.preamble, salt=self._salt)

    def keys(self, document: Listed | None) -> list[str]:
        if document is None:
            return []
        name = self.name(document)
        return [key for pages_format in self._formats for key in name.keys(pages_format)]

    def is_stored(self, document: Listed) -> bool:
        return all(there is True for there in self._store.exists_many(self.keys(document)))

    def remove(self, document: Listed) -> bool:
        return True in self._store.remove_many(self.keys(document), force=True)

    def load(self, canvas: Canvas, placements: list[Any], start: int) -> list[bool]:
        loaded = [
            self._cache.load_documents(placements, pages, _ONE_PAGE, start=start)
            for pages in self._pages_by_device(canvas)
        ]
        return [all(on_devices) for on_devices in zip(*loaded, strict=True)]

    def compute_and_save(self, document: Listed) -> bool:
        """Also stores its preamble, as a document with none. False if there was no room."""
        tokens = torch.tensor((document.preamble + document.tokens).tolist(), device="cpu")
        canvas = Canvas.empty(self._model, self._shape, tokens)
        preamble, start = preamble_of(document), 0
        if preamble is not None and self.load(canvas, [(self.name(preamble), 0)], 0)[0]:
            start, preamble = len(document.preamble), None
        canvas.compute(torch.arange(start, len(tokens), device="cpu"))
        for pages in self._pages_by_device(canvas):
            if preamble is not None:
                self._cache.save_document(self.name(preamble), pages, _ONE_PAGE)
            if not self._cache.save_document(self.name(document), pages, _ONE_PAGE):
                return False
        return True

    def rotary_keys(self, canvas: Canvas) -> list[torch.Tensor]:
        turned = (place for place, rotary in self._rotaries.items() if rotary)
        return [canvas.layers[number][part] for number, part in turned]

    def _pages_by_device(self, canvas: Canvas) -> Iterator[kv.DocumentPages]:
        places: dict[torch.device, list[tuple[int, str]]] = {}
        for number, part in self._rotaries:
            places.setdefault(self._shape.devices[number], []).append((number, part))
        for device, held in places.items():
            tensors = [
                kv.TokenTensor(canvas.layers[number][part], self._rotaries[number, part])
                for number, part in held
            ]
            # Two devices may hold tensors of the same shapes, so their keys name their layers.
            layers = f"layers {sorted({number for number, _ in held})}" if len(places) > 1 else ""
            pages = kv.DocumentPages(f"transformers {self._identity}", tensors, layers)
            finish_queued_work(device)
            yield pages


def preamble_of(document: Listed) -> Listed | None:
    return Listed.of(document.preamble, ()) if document.preamble else None
