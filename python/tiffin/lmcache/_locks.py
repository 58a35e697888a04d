"""LMCache's counted locks on keys, kept as the node's leases.

Each lookup has a lease of its own. An unlock names only keys, so it takes each from the oldest
lease that has it, and those that remain last longest. A lease ends when it has no key left.
"""

import threading
import time
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import tiffin


@dataclass(eq=False)
class _Hold:
    lease: tiffin.Lease
    names: Sequence[str]
    left: int


class Locks:
    """Never waits for the node: a lease ends by being dropped. The node bounds their number."""

    def __init__(self, ttl: float) -> None:
        self._ttl = ttl
        self._lock = threading.Lock()
        self._ends: OrderedDict[_Hold, float] = OrderedDict()  # The soonest first.
        self._holds: dict[str, list[_Hold]] = {}  # The oldest first.

    def __len__(self) -> int:
        return len(self._holds)

    def add(self, lease: tiffin.Lease, names: Sequence[str]) -> None:
        """Locks each of the names once more."""
        if not names:
            return
        hold = _Hold(lease, names, len(names))
        with self._lock:
            self._ends[hold] = time.monotonic() + self._ttl
            for name in names:
                self._holds.setdefault(name, []).append(hold)

    def remove(self, names: Iterable[str]) -> None:
        with self._lock:
            for name in names:
                if name in self._holds:
                    self._unlock(name)

    def expire(self) -> None:
        """Forgets the locks that nobody ended, and whose leases have run out."""
        now = time.monotonic()
        with self._lock:
            while self._ends and next(iter(self._ends.values())) <= now:
                oldest = next(iter(self._ends))
                for name in oldest.names:
                    if name in self._holds and self._holds[name][0] is oldest:
                        self._unlock(name)

    def _unlock(self, name: str) -> None:
        holds = self._holds[name]
        hold = holds.pop(0)
        if not holds:
            del self._holds[name]
        hold.left -= 1
        if hold.left == 0:
            del self._ends[hold]
