"""Computes documents' KV, and moves it between a store and a canvas."""

from dataclasses import dataclass
from typing import Any

import torch

from tiffin import kv
from tiffin._store import Store
from tiffin.hf._canvas import Canvas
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
        self._format = self._pages(self.canvas(torch.zeros(1))).format

    def canvas(self, tokens: torch.Tensor) -> Canvas:
        return Canvas(self._model, self._shape, tokens)

    def name(self, document: Listed) -> kv.Document:
        return kv.Document(document.tokens, document.preamble, salt=self._salt)

    def keys(self, document: Listed | None) -> list[str]:
        return [] if document is None else self.name(document).keys(self._format)

    def is_stored(self, document: Listed) -> bool:
        return all(there is True for there in self._store.exists_many(self.keys(document)))

    def remove(self, document: Listed) -> bool:
        return True in self._store.remove_many(self.keys(document), force=True)

    def load(self, canvas: Canvas, placements: list[Any], start: int) -> list[bool]:
        return self._cache.load_documents(placements, self._pages(canvas), _ONE_PAGE, start=start)

    def compute_and_save(self, document: Listed) -> bool:
        """Also stores its preamble, as a document with none. False if there was no room."""
        tokens = torch.tensor((document.preamble + document.tokens).tolist())
        canvas, preamble, start = self.canvas(tokens), preamble_of(document), 0
        if preamble is not None and self.load(canvas, [(self.name(preamble), 0)], 0)[0]:
            start, preamble = len(document.preamble), None
        canvas.compute(torch.arange(start, len(tokens)))
        pages = self._pages(canvas)
        if preamble is not None:
            self._cache.save_document(self.name(preamble), pages, _ONE_PAGE)
        return self._cache.save_document(self.name(document), pages, _ONE_PAGE)

    def rotary_keys(self, canvas: Canvas) -> list[torch.Tensor]:
        turned = (place for place, rotary in self._rotaries.items() if rotary)
        return [canvas.layers[number][part] for number, part in turned]

    def _pages(self, canvas: Canvas) -> kv.DocumentPages:
        tensors = [
            kv.TokenTensor(canvas.layers[number][part], rotary)
            for (number, part), rotary in self._rotaries.items()
        ]
        return kv.DocumentPages(f"transformers {self._identity}", tensors)


def preamble_of(document: Listed) -> Listed | None:
    return Listed.of(document.preamble, ()) if document.preamble else None
