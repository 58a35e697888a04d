"""Implements LMCache's counted key locks with the node's leases.

Each lookup takes its own lease. An unlock names only keys, so each key is removed from the oldest
lease that covers it, which keeps the leases that expire last. A lease ends with its last key.
"""

import threading
import time
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import tiffin


@dataclass(eq=False)
class _LeaseRef:
    lease: tiffin.Lease
    names: Sequence[str]
    locked_keys: int


class Locks:
    """Never blocks: dropping a lease releases it. The node bounds the number of leases."""

    def __init__(self, ttl: float) -> None:
        self._ttl = ttl
        self._lock = threading.Lock()
        self._expiries: OrderedDict[_LeaseRef, float] = OrderedDict()  # Earliest first.
        self._refs: dict[str, list[_LeaseRef]] = {}  # Oldest first.

    def __len__(self) -> int:
        return len(self._refs)

    def add(self, lease: tiffin.Lease, names: Sequence[str]) -> None:
        """Locks each of the names once more."""
        if not names:
            return
        ref = _LeaseRef(lease, names, len(names))
        with self._lock:
            self._expiries[ref] = time.monotonic() + self._ttl
            for name in names:
                self._refs.setdefault(name, []).append(ref)

    def remove(self, names: Iterable[str]) -> None:
        with self._lock:
            for name in names:
                if name in self._refs:
                    self._unlock(name)

    def expire(self) -> None:
        """Drop the locks that were never unlocked, and whose leases have expired."""
        now = time.monotonic()
        with self._lock:
            while self._expiries and next(iter(self._expiries.values())) <= now:
                oldest = next(iter(self._expiries))
                for name in oldest.names:
                    if name in self._refs and self._refs[name][0] is oldest:
                        self._unlock(name)

    def _unlock(self, name: str) -> None:
        refs = self._refs[name]
        ref = refs.pop(0)
        if not refs:
            del self._refs[name]
        ref.locked_keys -= 1
        if ref.locked_keys == 0:
            del self._expiries[ref]
