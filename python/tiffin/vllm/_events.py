"""Tells routers, through vLLM's KV events, which of this engine's blocks the store has."""

import contextlib
import itertools
import time
from collections import OrderedDict, deque
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import tiffin
from tiffin import kv
from tiffin.vllm._internals.events import EventMaker
from tiffin.vllm._link import Link
from tiffin.vllm._messages import Setup

# Beyond this many, the oldest are announced as removed.
_MAX_ANNOUNCED = 1 << 20
_MAX_QUEUED = 4096
# The node tells nobody what it evicts, so the announced blocks are looked up in turns.
_SWEEP_BLOCKS = 8192
_SWEEP_SECONDS = 0.25


class Announcer:
    """Its own thread does the work, and alone touches what has been announced."""

    def __init__(self, maker: EventMaker, setup: Setup, link: Link) -> None:
        self._maker = maker
        self._layout = setup.layout
        self._link = link
        # Of the layout's groups, the first stands for each of vLLM's.
        self._groups = {source: setup.sources.index(source) for source in setup.sources}
        self._thread = ThreadPoolExecutor(1, "tiffin-events")
        self._work: deque[Future[list[Any]]] = deque()
        self._announced: OrderedDict[bytes, tuple[int, Any]] = OrderedDict()
        self._next_sweep = 0.0

    @property
    def is_busy(self) -> bool:
        return bool(self._work)

    def note(self, namespace: str, request: Any, prompt: kv.Prompt, start: int, stop: int) -> None:
        """Those blocks of a range that the store has are to be announced."""
        if len(self._work) < _MAX_QUEUED:
            self._work.append(
                self._thread.submit(self._stored, namespace, request, prompt, start, stop)
            )

    def withdraw_all(self) -> None:
        self._work.append(self._thread.submit(lambda: self._removed(list(self._announced))))

    def take(self, namespace: str) -> list[Any]:
        events = []
        while self._work and self._work[0].done():
            events += self._work.popleft().result()
        if time.monotonic() >= self._next_sweep and len(self._work) < _MAX_QUEUED:
            self._next_sweep = time.monotonic() + _SWEEP_SECONDS
            self._work.append(self._thread.submit(self._sweep, namespace))
        return events

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _exist(self, namespace: str, keys: list[bytes]) -> list[Any]:
        """A node that cannot be reached has none."""
        with contextlib.suppress(tiffin.Error), self._link.store(namespace) as store:
            return store.blocks().exists_many(keys)
        return [False] * len(keys)

    def _stored(
        self, namespace: str, request: Any, prompt: kv.Prompt, start: int, stop: int
    ) -> list[Any]:
        events = []
        for source, group in self._groups.items():
            size = self._layout.groups[group].block_tokens
            hashes = self._maker.block_hashes(request, size)
            first, end = start // size, min(stop // size, len(hashes))
            keys = prompt.keys(group, 0, first)[: max(0, end - first)]
            new = {
                number: key
                for number, (key, exists) in enumerate(
                    zip(keys, self._exist(namespace, keys), strict=True), first
                )
                if exists and key not in self._announced
            }
            for _, run in itertools.groupby(enumerate(new), lambda pair: pair[1] - pair[0]):
                numbers = [number for _, number in run]
                events.append(self._maker.stored(request, source, size, hashes, numbers))
                for number, name in zip(numbers, events[-1].block_hashes, strict=True):
                    self._announced[new[number]] = (source, name)
        surplus = max(0, len(self._announced) - _MAX_ANNOUNCED)
        return events + self._removed(list(itertools.islice(self._announced, surplus)))

    def _sweep(self, namespace: str) -> list[Any]:
        keys = list(itertools.islice(self._announced, _SWEEP_BLOCKS))
        for key in keys:
            self._announced.move_to_end(key)
        found = self._exist(namespace, keys) if keys else []
        return self._removed([key for key, exists in zip(keys, found, strict=True) if not exists])

    def _removed(self, keys: list[bytes]) -> list[Any]:
        names: dict[int, list[Any]] = {}
        for source, name in map(self._announced.pop, keys):
            names.setdefault(source, []).append(name)
        return [self._maker.removed(source, of_group) for source, of_group in names.items()]
