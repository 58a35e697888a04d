"""Follows a node's event stream, to know which of its tiers hold the keys that matter."""

from collections import OrderedDict
from typing import NamedTuple

import tiffin
from tiffin.vllm._log import warn

StoreKey = tuple[bytes, bytes]  # A namespace, and a key in it.

MEMORY, DISK = 1, 2
_TIERS = {"memory": MEMORY, "disk": DISK}

# A block is stored before anyone can ask to watch it, so the latest other keys are kept too.
_MAX_UNWATCHED = 1 << 18
# A batch has about 2,048 events. The limit leaves most of the GIL to the scheduler.
_MAX_BATCHES_PER_POLL = 16


class Changes(NamedTuple):
    watched: set[StoreKey]  # Watched keys whose tiers may have changed.
    named: list[StoreKey]  # Named keys that were stored, and are not watched.


class NodeContents:
    """Not thread-safe. The caller bounds the number of watched keys."""

    def __init__(self) -> None:
        self.is_complete = False  # False while the node is still listing what it holds.
        self._cursor = ""
        self._watched: dict[StoreKey, int] = {}
        self._unwatched: OrderedDict[StoreKey, int] = OrderedDict()

    def watch(self, key: StoreKey) -> None:
        self._watched.setdefault(key, self._unwatched.pop(key, 0))

    def unwatch(self, key: StoreKey) -> None:
        del self._watched[key]

    def tiers(self, key: StoreKey) -> int:
        """A mask of `MEMORY` and `DISK`. It can lack a copy that was stored long before `watch`."""
        return self._watched[key]

    def poll(self, store: tiffin.Store) -> Changes:
        changes = Changes(set(), [])
        for _ in range(_MAX_BATCHES_PER_POLL):
            events, cursor = store.events(self._cursor, resync=True)
            for event in events:
                if event.tier:
                    self._on_copy(event, changes)
                else:
                    self._on_marker(event, changes)
            if cursor == self._cursor:
                break
            self._cursor = cursor
        while len(self._unwatched) > _MAX_UNWATCHED:
            self._unwatched.popitem(last=False)
        return changes

    def _on_copy(self, event: tiffin.Event, changes: Changes) -> None:
        key, tier = (event.namespace, event.key), _TIERS[event.tier]
        is_watched, is_stored = key in self._watched, event.type == "stored"
        table = self._watched if is_watched else self._unwatched
        tiers = table[key] = table.get(key, 0) | tier if is_stored else table.get(key, 0) & ~tier
        if is_watched:
            changes.watched.add(key)
        elif not tiers:
            del table[key]
        elif is_stored and not event.is_block:
            changes.named.append(key)

    def _on_marker(self, event: tiffin.Event, changes: Changes) -> None:
        if event.type == "synced":
            self.is_complete = True
            return
        is_gap = event.type == "gap"
        if is_gap:
            self.is_complete = False
            warn("gap", "KV events wait until the node has listed its blocks (%s)", event.reason)
        for key in [key for key in self._unwatched if is_gap or key[0] == event.namespace]:
            del self._unwatched[key]
        cleared = [key for key in self._watched if is_gap or key[0] == event.namespace]
        self._watched.update(dict.fromkeys(cleared, 0))
        changes.watched.update(cleared)
