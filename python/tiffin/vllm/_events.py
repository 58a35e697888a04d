"""Tells routers, through vLLM's KV events, where the store has this engine's blocks."""

import contextlib
import itertools
import time
from collections import OrderedDict, deque
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import tiffin
from tiffin import kv
from tiffin._adapter.client import ReconnectingClient
from tiffin.vllm._internals.events import Block, EventMaker, Place
from tiffin.vllm._messages import Setup

# Beyond this many, the oldest are announced as removed.
_MAX_ANNOUNCED = 1 << 19
_MAX_QUEUED = 4096
# A node's own events say nothing of other nodes, so the announced blocks are looked up in turns.
_SWEEP_BLOCKS = 4096
_SWEEP_SECONDS = 0.25


class Announcer:
    """Its own thread does the work, and alone touches what has been announced."""

    def __init__(self, maker: EventMaker, setup: Setup, client: ReconnectingClient) -> None:
        self._maker = maker
        self._layout = setup.layout
        self._client = client
        # Of the layout's groups, the first stands for each of vLLM's.
        self._groups = {source: setup.sources.index(source) for source in setup.sources}
        self._thread = ThreadPoolExecutor(1, "tiffin-events")
        self._work: deque[Future[list[Any]]] = deque()
        self._announced: OrderedDict[bytes, tuple[Block, Place]] = OrderedDict()
        self._next_sweep = 0.0
        self._sweeping: Future[list[Any]] | None = None

    @property
    def is_busy(self) -> bool:
        return bool(self._work)

    def note(self, namespace: str, request: Any, prompt: kv.Prompt, start: int, stop: int) -> None:
        """Those blocks of a range that the store has are to be announced."""
        if len(self._work) < _MAX_QUEUED:
            self._work.append(
                self._thread.submit(self._add, namespace, request, prompt, start, stop)
            )

    def withdraw_all(self) -> None:
        self._work.append(self._thread.submit(lambda: self._remove(list(self._announced))))

    def repeat_all(self) -> None:
        """When vLLM announces that its cache is cleared, routers forget the store's blocks too."""
        self._work.append(self._thread.submit(lambda: self._stored(self._announced.values())))

    def take(self, namespace: str) -> list[Any]:
        events = []
        while self._work and self._work[0].done():
            events += self._work.popleft().result()
        is_sweeping = self._sweeping is not None and not self._sweeping.done()
        if time.monotonic() >= self._next_sweep and not is_sweeping:
            self._next_sweep = time.monotonic() + _SWEEP_SECONDS
            self._sweeping = self._thread.submit(self._sweep, namespace)
            self._work.append(self._sweeping)
        return events

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _places(self, namespace: str, keys: list[bytes]) -> list[Place | None]:
        """Of each block's best copy. A node that cannot be reached has none."""
        if not keys:
            return []
        with contextlib.suppress(tiffin.Error), self._client.store(namespace) as store:
            # A node that is not on the network gives its copies no address.
            own = ("", store.stats()["network_address"]) if self._client.is_local else ()
            return [
                max((Place(in_memory, node in own) for node, in_memory in copies), default=None)
                if isinstance(copies, list)
                else None
                for copies in store.blocks().locate_many(keys)
            ]
        return [None] * len(keys)

    def _add(
        self, namespace: str, request: Any, prompt: kv.Prompt, start: int, stop: int
    ) -> list[Any]:
        blocks: dict[bytes, Block] = {}
        for source, group in self._groups.items():
            size = self._layout.groups[group].block_tokens
            hashed = self._maker.blocks(request, source, size, start // size, stop // size)
            blocks.update(zip(prompt.keys(group, 0, start // size), hashed, strict=False))
        events = self._update(namespace, blocks)
        surplus = max(0, len(self._announced) - _MAX_ANNOUNCED)
        return events + self._remove(list(itertools.islice(self._announced, surplus)))

    def _sweep(self, namespace: str) -> list[Any]:
        keys = list(itertools.islice(self._announced, _SWEEP_BLOCKS))
        for key in keys:
            self._announced.move_to_end(key)
        return self._update(namespace, {key: self._announced[key][0] for key in keys})

    def _update(self, namespace: str, blocks: dict[bytes, Block]) -> list[Any]:
        """The events for those of the blocks that are not where they were announced."""
        moved = {
            key: place
            for key, place in zip(blocks, self._places(namespace, list(blocks)), strict=True)
            if place != self._announced.get(key, (None, None))[1]
        }
        events = self._remove([key for key in moved if key in self._announced])
        new = {key: (blocks[key], place) for key, place in moved.items() if place is not None}
        self._announced.update(new)
        return events + self._stored(new.values())

    def _stored(self, placed: Iterable[tuple[Block, Place]]) -> list[Any]:
        """Routers drop a block whose parent they do not know, so parents come first."""
        ordered = sorted(placed, key=lambda pair: pair[0].number)
        chains: list[tuple[list[Block], Place]] = []
        ends: dict[tuple[int, Any, Place], list[Block]] = {}
        for block, place in ordered:
            chain = ends.pop((id(block.run), block.parent, place), None)
            if chain is None:
                chain = []
                chains.append((chain, place))
            chain.append(block)
            ends[id(block.run), block.name, place] = chain
        return [self._maker.stored(chain, place) for chain, place in chains]

    def _remove(self, keys: list[bytes]) -> list[Any]:
        names: dict[tuple[int, Place], list[Any]] = {}
        for block, place in map(self._announced.pop, keys):
            names.setdefault((block.run.source, place), []).append(block.name)
        return [self._maker.removed(source, own, place) for (source, place), own in names.items()]
