"""Tracks changes to a model, and provides the block cache of its current version."""

import threading
from typing import Any

import torch

from tiffin import kv
from tiffin.hf._blocks import BlockCache
from tiffin.hf._causality import check_causality
from tiffin.hf._identity import Description, Identity
from tiffin.hf._probe import check_architecture, probe
from tiffin.hf._reuse import Bypass

# A model that switches between up to this many adapters is probed only once for each.
_MAX_VERSIONS = 16


class Versions:
    """Its methods raise `Bypass` or `UnsupportedModel` while the model cannot be served."""

    def __init__(self, model: Any, store: kv.Cache, identity: Identity) -> None:
        self._model = model
        self._store = store
        self._identity = identity
        self._lock = threading.Lock()
        self._latest: tuple[str, BlockCache] | None = None
        # Maps a digest and the weights' devices to the block cache, or to the reason for a bypass.
        self._cache: dict[tuple[str, tuple[torch.device, ...]], BlockCache | str] = {}

    def describe(self) -> Description:
        with self._lock:
            return self._identity.describe()

    def expected(self, description: Description | None) -> BlockCache | None:
        """Predict the result of `current`, assuming that the weights' values have not changed."""
        latest = self._latest
        if latest is None or (description is not None and description.text != latest[0]):
            return None
        return latest[1]

    def current(self, description: Description | None = None) -> BlockCache:
        with self._lock:
            self._latest = None
            description = description or self._identity.describe()
            cached = self._cache.get((self._identity.digest(description), description.devices))
            if cached is None:
                cached = self._examine(description)
            if isinstance(cached, str):
                raise Bypass(cached)
            self._latest = description.text, cached
            return cached

    def is_current(self, blocks: BlockCache) -> bool:
        with self._lock:
            return self._identity.digest(self._identity.describe()) == blocks.identity

    def _examine(self, description: Description) -> BlockCache | str:
        check_architecture(self._model)
        shape, reason = probe(self._model), None
        try:
            check_causality(self._model, shape, description.has_custom_code)
        except Bypass as bypass:
            reason = str(bypass)
        # Describe the model again, since some layers set attributes when they first run.
        description = self._identity.describe()
        digest = self._identity.digest(description)
        if len(self._cache) >= _MAX_VERSIONS:
            del self._cache[next(iter(self._cache))]
        return self._cache.setdefault(
            (digest, description.devices), reason or BlockCache(self._store, digest, shape)
        )
