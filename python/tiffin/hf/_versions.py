"""Follows a model through its changes, and gives the stored KV of what it is now."""

import threading
from typing import Any

import torch

from tiffin import kv
from tiffin.hf._blocks import Blocks
from tiffin.hf._causality import check_causality
from tiffin.hf._identity import Description, Identity
from tiffin.hf._probe import check_architecture, probe
from tiffin.hf._reuse import Bypass

# A model that switches between this many adapters is probed only once for each.
_REMEMBERED = 16


class Versions:
    """Its methods raise `Bypass` or `UnsupportedModel` while the model cannot be served."""

    def __init__(self, model: Any, store: kv.Cache, identity: Identity) -> None:
        self._model = model
        self._store = store
        self._identity = identity
        self._lock = threading.Lock()
        self._latest: tuple[str, Blocks] | None = None
        # For each digest and placement of the weights, its blocks or why there are none.
        self._known: dict[tuple[str, tuple[torch.device, ...]], Blocks | str] = {}

    def describe(self) -> Description:
        with self._lock:
            return self._identity.describe()

    def expected(self, description: Description | None) -> Blocks | None:
        """What `current` will return, unless something that is not described here has changed."""
        latest = self._latest
        if latest is None or (description is not None and description.text != latest[0]):
            return None
        return latest[1]

    def current(self, description: Description | None = None) -> Blocks:
        with self._lock:
            self._latest = None
            description = description or self._identity.describe()
            known = self._known.get((self._identity.digest(description), description.devices))
            if known is None:
                known = self._examine(description)
            if isinstance(known, str):
                raise Bypass(known)
            self._latest = description.text, known
            return known

    def is_current(self, blocks: Blocks) -> bool:
        with self._lock:
            return self._identity.digest(self._identity.describe()) == blocks.identity

    def _examine(self, description: Description) -> Blocks | str:
        check_architecture(self._model)
        shape, reason = probe(self._model), None
        try:
            check_causality(self._model, shape, description.has_own_code)
        except Bypass as bypass:
            reason = str(bypass)
        # Some layers fill in attributes when they first run.
        description = self._identity.describe()
        digest = self._identity.digest(description)
        if len(self._known) >= _REMEMBERED:
            del self._known[next(iter(self._known))]
        return self._known.setdefault(
            (digest, description.devices), reason or Blocks(self._store, digest, shape)
        )
