"""The list of documents that prompts are searched for. Processes share it as a log in the store."""

import hashlib
import struct
import threading
from array import array
from collections.abc import Sequence
from dataclasses import dataclass

from tiffin import _native
from tiffin._options import Pin
from tiffin._store import Store
from tiffin.errors import Error, StoreFull

MAX_ENTRIES = 1 << 20
_WINDOW = 64  # The log ends where so many entries in a row are absent.
_YEAR_SECONDS = 365 * 24 * 3600
_ADDED, _REMOVED, _BLANK = b"+", b"-", b"."
_ORIGIN = struct.Struct("<I")


@dataclass(frozen=True)
class Listed:
    tokens: "array[int]"
    preamble: "array[int]"

    @staticmethod
    def of(tokens: Sequence[int], preamble: Sequence[int]) -> "Listed":
        return Listed(array("I", tokens), array("I", preamble))

    def entry(self) -> bytes:
        return _ADDED + _ORIGIN.pack(len(self.preamble)) + bytes(self.preamble + self.tokens)


class Shelf:
    """Knows tokens only, so it outlives the KV. For any number of threads."""

    def __init__(self, store: Store, name: str) -> None:
        self._store = store
        self._prefix = f"document-list/{name}/"
        self._lock = threading.Lock()
        self._finder = _native.DocumentFinder()
        # By the finder's id, and then by the digest of the entry: one for each preamble.
        self._listed: dict[int, dict[bytes, Listed]] = {}
        self._ids: dict[bytes, int] = {}
        self._slots: dict[bytes, int] = {}
        self._next_slot = 0

    def add(self, document: Listed) -> None:
        entry = document.entry()
        with self._lock:
            self._catch_up()
            if _digest(entry) not in self._slots:
                self._append(entry)

    def remove(self, document: Listed) -> bool:
        digest = _digest(document.entry())
        with self._lock:
            self._catch_up()
            if digest not in self._ids:
                return False
            slot = self._slots.get(digest)
            self._append(_REMOVED + digest)
            if slot is not None:
                self._put(slot, _BLANK, overwrite=True)
            return True

    def refresh(self) -> None:
        """Learn what other processes have added and removed."""
        with self._lock:
            self._catch_up()

    def find(self, prompt: Sequence[int]) -> list[tuple[int, Listed]]:
        """Each with its position. Of several preambles, the longest that the prompt starts with."""
        tokens = array("I", prompt)

        def fit(document: Listed) -> int:
            length = len(document.preamble)
            return length if tokens[:length] == document.preamble else -1

        with self._lock:
            return [
                (position, max(self._listed[number].values(), key=fit))
                for number, position in self._finder.find(tokens)
            ]

    def _catch_up(self) -> None:
        if self._next_slot and not self._store.exists(self._key(self._next_slot - 1)):
            # The store was emptied. This process still finds what it knew.
            self._next_slot = 0
            self._slots.clear()
        while True:
            slots = range(self._next_slot, self._next_slot + _WINDOW)
            present = self._store.exists_many([self._key(slot) for slot in slots])
            found = [slot for slot, there in zip(slots, present, strict=True) if there]
            if not found:
                return
            entries = self._store.get_many([self._key(slot) for slot in found])
            for slot, entry in zip(found, entries, strict=True):
                if isinstance(entry, Error):
                    raise entry
                self._apply(slot, entry or _BLANK)

    def _append(self, entry: bytes) -> None:
        while self._next_slot < MAX_ENTRIES:
            if self._put(self._next_slot, entry):
                self._apply(self._next_slot, entry)
                return
            self._catch_up()
        raise StoreFull(
            f"documents were added and removed {MAX_ENTRIES} times; use another namespace"
        )

    def _apply(self, slot: int, entry: bytes) -> None:
        self._next_slot = slot + 1
        kind, body = entry[:1], entry[1:]
        if kind == _REMOVED and (number := self._ids.pop(body, None)) is not None:
            self._slots.pop(body, None)
            del self._listed[number][body]
            if not self._listed[number]:
                del self._listed[number]
                self._finder.remove(number)
        elif kind == _ADDED and len(body) % 4 == 0:
            numbers = array("I", body)
            if numbers and (tokens := numbers[1 + numbers[0] :]):
                digest, number = _digest(entry), self._finder.add(tokens)
                self._ids[digest], self._slots[digest] = number, slot
                listed = Listed(tokens, numbers[1 : 1 + numbers[0]])
                self._listed.setdefault(number, {})[digest] = listed

    def _put(self, slot: int, entry: bytes, overwrite: bool = False) -> bool:
        return self._store.put(
            self._key(slot), entry, Pin.SOFT, overwrite=overwrite, pin_ttl=_YEAR_SECONDS
        )

    def _key(self, slot: int) -> str:
        return f"{self._prefix}{slot}"


def _digest(entry: bytes) -> bytes:
    return hashlib.sha256(entry).digest()
