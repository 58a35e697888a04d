"""The registry of documents that prompts are searched for, shared between processes.

It is an append-only log of numbered keys in the store, which each process replays.
"""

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
_WINDOW = 64  # The log ends after this many consecutive absent entries.
_YEAR_SECONDS = 365 * 24 * 3600
_ADDED, _REMOVED, _BLANK = b"+", b"-", b"."
_ORIGIN = struct.Struct("<I")


@dataclass(frozen=True)
class DocumentIds:
    tokens: "array[int]"
    preamble: "array[int]"

    @staticmethod
    def of(tokens: Sequence[int], preamble: Sequence[int]) -> "DocumentIds":
        return DocumentIds(array("I", tokens), array("I", preamble))

    def entry(self) -> bytes:
        return _ADDED + _ORIGIN.pack(len(self.preamble)) + bytes(self.preamble + self.tokens)


class DocumentRegistry:
    """Holds only tokens, so an entry outlives the document's KV. Thread-safe."""

    def __init__(self, store: Store, name: str) -> None:
        self._store = store
        self._prefix = f"document-list/{name}/"
        self._lock = threading.Lock()
        self._finder = _native.DocumentFinder()
        # Keyed by the finder's id, then by the entry's digest. Each preamble has its own entry.
        self._documents: dict[int, dict[bytes, DocumentIds]] = {}
        self._ids: dict[bytes, int] = {}
        self._slots: dict[bytes, int] = {}
        self._next_slot = 0

    def add(self, document: DocumentIds) -> None:
        entry = document.entry()
        with self._lock:
            self._replay_log()
            if _digest(entry) not in self._slots:
                self._append(entry)

    def remove(self, document: DocumentIds) -> bool:
        digest = _digest(document.entry())
        with self._lock:
            self._replay_log()
            if digest not in self._ids:
                return False
            slot = self._slots.get(digest)
            self._append(_REMOVED + digest)
            if slot is not None:
                self._put(slot, _BLANK, overwrite=True)
            return True

    def refresh(self) -> None:
        """Apply the additions and removals that other processes have logged."""
        with self._lock:
            self._replay_log()

    def find(self, prompt: Sequence[int]) -> list[tuple[int, DocumentIds]]:
        """Return the prompt's documents, each with its position.

        Of a document's several preambles, the longest that starts the prompt is chosen.
        """
        tokens = array("I", prompt)

        def preamble_match(document: DocumentIds) -> int:
            length = len(document.preamble)
            return length if tokens[:length] == document.preamble else -1

        with self._lock:
            return [
                (position, max(self._documents[finder_id].values(), key=preamble_match))
                for finder_id, position in self._finder.find(tokens)
            ]

    def _replay_log(self) -> None:
        if self._next_slot and not self._store.exists(self._key(self._next_slot - 1)):
            # The store was emptied. This process keeps the documents that it has already read.
            self._next_slot = 0
            self._slots.clear()
        while True:
            slots = range(self._next_slot, self._next_slot + _WINDOW)
            present = self._store.exists_many([self._key(slot) for slot in slots])
            found = [slot for slot, exists in zip(slots, present, strict=True) if exists]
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
            self._replay_log()
        raise StoreFull(
            f"documents were added and removed {MAX_ENTRIES} times; use another namespace"
        )

    def _apply(self, slot: int, entry: bytes) -> None:
        self._next_slot = slot + 1
        kind, body = entry[:1], entry[1:]
        if kind == _REMOVED and (finder_id := self._ids.pop(body, None)) is not None:
            self._slots.pop(body, None)
            del self._documents[finder_id][body]
            if not self._documents[finder_id]:
                del self._documents[finder_id]
                self._finder.remove(finder_id)
        elif kind == _ADDED and len(body) % 4 == 0:
            words = array("I", body)
            if words and (tokens := words[1 + words[0] :]):
                digest, finder_id = _digest(entry), self._finder.add(tokens)
                self._ids[digest], self._slots[digest] = finder_id, slot
                document = DocumentIds(tokens, words[1 : 1 + words[0]])
                self._documents.setdefault(finder_id, {})[digest] = document

    def _put(self, slot: int, entry: bytes, overwrite: bool = False) -> bool:
        return self._store.put(
            self._key(slot), entry, Pin.SOFT, overwrite=overwrite, pin_ttl=_YEAR_SECONDS
        )

    def _key(self, slot: int) -> str:
        return f"{self._prefix}{slot}"


def _digest(entry: bytes) -> bytes:
    return hashlib.sha256(entry).digest()
