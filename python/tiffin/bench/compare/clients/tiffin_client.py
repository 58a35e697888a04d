"""Defines the benchmark client for Tiffin."""

import importlib
import random
import time
from typing import Any

from .work import BLOCK_TOKENS, LAYERS, PAGE_BYTES, Batch, Client, check

_TIMEOUT = 120.0
_SMALLEST = 64


class Tiffin(Client):
    """Writes to the node at `address`, and reads from that node or from the one at `reader`.

    With `on_disk`, values are demoted before they are read, so that every get reads the disk.
    """

    def __init__(
        self,
        address: str,
        reader: str = "",
        on_disk: bool = False,
        namespace: str = "",
        **options: Any,
    ) -> None:
        tiffin = importlib.import_module("tiffin")
        self._kv, self._on_disk = tiffin.kv, on_disk
        self._writer = tiffin.connect(address, _TIMEOUT, **options).namespace(namespace)
        self._reader = (
            tiffin.connect(reader, _TIMEOUT, **options).namespace(namespace)
            if reader
            else self._writer
        )
        self._sizes = random.Random(0)
        self.exists = self._reader.exists
        group = self._kv.Group("kv", range(LAYERS), "uint8", [PAGE_BYTES], BLOCK_TOKENS)
        self._layout = self._kv.Layout("bench", [group])

    def begin(self, round_number: int) -> None:
        super().begin(round_number)
        if self.paged:
            shape = [len(self.regions[0]) // PAGE_BYTES, PAGE_BYTES]
            layers = [layer.cast("B", shape) for layer in self.regions]
            self._pages = self._kv.Pages(self._layout, [layers])

    def release(self) -> None:
        super().release()
        self._pages = None

    def put(self) -> None:
        self._move_pages(self._kv.Cache(self._writer).save)
        for batch in self.batches:
            self._writer.put_many(batch.keys, batch.views)
        if self._on_disk:
            self._writer.flush()

    def wipe(self) -> None:
        super().wipe()
        for batch in self.batches if self._on_disk else ():
            demoted = self._writer.demote(batch.keys)
            check(demoted == [True] * len(demoted), "a value did not leave memory")

    def get(self) -> None:
        self._move_pages(self._kv.Cache(self._reader).load)
        for at, batch in enumerate(self.batches):
            if self._on_disk:
                self._reader.prefetch(
                    [key for one in self.batches[at : at + 3] for key in one.keys]
                )
            self._reader.get_many_into(batch.keys, batch.views)

    def get_each(self, keys: list[str], slots: Batch) -> list[memoryview]:
        check(all(map(self._reader.get_into, keys, slots.views)), "a get missed")
        return slots.views

    def clear(self) -> None:
        self._writer.invalidate()

    def churn(self, seconds: float) -> None:
        """Put new values continuously for `seconds`."""
        until = time.monotonic() + seconds
        while time.monotonic() < until:
            self.begin(self.round_number + 1)
            for batch in self.batches:
                stored = self._writer.put_many(batch.keys, batch.views)
                check(stored == [True] * len(stored), "a put stored nothing")

    def churn_mixed_sizes(self, seconds: float) -> None:
        """Put new values continuously, with log-uniform sizes from 64 bytes to the whole buffer."""
        until = time.monotonic() + seconds
        while time.monotonic() < until:
            self.round_number += 1
            size = int(_SMALLEST * (self.size / _SMALLEST) ** self._sizes.random())
            check(self._writer.put(self.key(0), self.regions[0][:size]), "a put stored nothing")

    def _move_pages(self, call: Any) -> None:
        for tokens, blocks in self.requests:
            call(self._kv.Prompt(self._layout, tokens), self._pages, [blocks])
