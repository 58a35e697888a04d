"""Tracks what this server has stored, for LMCache's usage figures, quotas and events.

The node evicts without notifying its clients, so the entries are polled round-robin.
"""

import itertools
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import NamedTuple

from lmcache.v1.distributed.api import ObjectKey

from tiffin._adapter.plugin import PluginClient
from tiffin.lmcache._keys import map_by_salt

# Beyond this, the entries that are next to be polled count as deleted.
_MAX_ENTRIES = 1 << 20
_CHECKED_AT_ONCE = 4096

Notify = Callable[[list[ObjectKey], list[int]], None]


class Entry(NamedTuple):
    key: ObjectKey
    size: int


class UsageTracker:
    """Notifies under its lock, so that listeners see each key's changes in order."""

    def __init__(self, stored: Notify, deleted: Notify) -> None:
        self._stored = stored
        self._deleted = deleted
        self._lock = threading.RLock()
        self._entries: OrderedDict[str, Entry] = OrderedDict()

    def __len__(self) -> int:
        return len(self._entries)

    def add(self, entries: Iterable[tuple[str, Entry]]) -> None:
        keys, added = [], []
        with self._lock:
            for name, entry in entries:
                known = self._entries.pop(name, None)
                self._entries[name] = Entry(entry.key, known.size) if known else entry
                keys.append(entry.key)
                added.append(0 if known else entry.size)
            if keys:
                self._stored(keys, added)
            self.remove(self._first(max(0, len(self._entries) - _MAX_ENTRIES)))

    def remove(self, names: Iterable[str]) -> None:
        with self._lock:
            gone = [entry for name in names if (entry := self._entries.pop(name, None))]
            if gone:
                self._deleted([entry.key for entry in gone], [entry.size for entry in gone])

    def poll_batch(self, client: PluginClient) -> None:
        with self._lock:
            names = self._first(_CHECKED_AT_ONCE)
            entries = [self._entries[name] for name in names]
            for name in names:
                self._entries.move_to_end(name)

        def look_up(salt: str, indices: list[int]) -> list[bool | None]:
            some = [names[at] for at in indices]
            return client.try_batch(some, lambda store: store.exists_many(some), salt)

        found = map_by_salt([entry.key for entry in entries], look_up)
        with self._lock:
            # An entry that was replaced during the lookup has been stored again.
            self.remove(
                name
                for name, entry, exists in zip(names, entries, found, strict=True)
                if exists is False and self._entries.get(name) is entry
            )

    def _first(self, count: int) -> list[str]:
        return list(itertools.islice(self._entries, count))
