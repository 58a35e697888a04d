"""Publishes vLLM KV events, so that routers can see where the store holds this engine's blocks."""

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
from tiffin.vllm._internals.events import EventBlock, KvEventFactory, Location
from tiffin.vllm._messages import TransferSetup
from tiffin.vllm._transfers import Transfer

# Beyond this many blocks, the oldest are published as removed.
_MAX_PUBLISHED = 1 << 19
_MAX_QUEUED = 4096
# A node's event stream does not cover other nodes, so published blocks are polled round-robin.
_SWEEP_BLOCKS = 4096
_SWEEP_SECONDS = 0.25


class KvEventPublisher:
    """All work runs on one background thread, which alone accesses `_published`."""

    def __init__(
        self, factory: KvEventFactory, setup: TransferSetup, client: ReconnectingClient
    ) -> None:
        self._factory = factory
        self._layout = setup.layout
        self._client = client
        # Each KV cache group is represented by the first layout group that belongs to it.
        self._groups = {group_id: setup.group_ids.index(group_id) for group_id in setup.group_ids}
        self._thread = ThreadPoolExecutor(1, "tiffin-events")
        self._work: deque[Future[list[Any]]] = deque()
        self._published: OrderedDict[bytes, tuple[EventBlock, Location]] = OrderedDict()
        self._next_sweep = 0.0
        self._sweeping: Future[list[Any]] | None = None

    @property
    def is_busy(self) -> bool:
        return bool(self._work)

    def publish_blocks(self, namespace: str, prompt: kv.Prompt, transfer: Transfer) -> None:
        """Queue events for the blocks of an ended transfer that the store holds."""
        if len(self._work) < _MAX_QUEUED:
            self._work.append(self._thread.submit(self._add, namespace, prompt, transfer))

    def remove_all(self) -> None:
        self._work.append(self._thread.submit(lambda: self._remove(list(self._published))))

    def republish_all(self) -> None:
        """Needed after vLLM's `AllBlocksCleared`, on which routers drop the store's blocks too."""
        self._work.append(self._thread.submit(lambda: self._stored(self._published.values())))

    def take_events(self, namespace: str) -> list[Any]:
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

    def _locate(self, namespace: str, keys: list[bytes]) -> list[Location | None]:
        """The location of each block's best replica. An unreachable node counts as having none."""
        if not keys:
            return []
        with contextlib.suppress(tiffin.Error), self._client.store(namespace) as store:
            # A node without a network address reports its replicas with an empty address.
            local = ("", store.stats()["network_address"]) if self._client.is_local else ()
            return [
                max(
                    (Location(in_memory, node in local) for node, in_memory in replicas),
                    default=None,
                )
                if isinstance(replicas, list)
                else None
                for replicas in store.blocks().locate_many(keys)
            ]
        return [None] * len(keys)

    def _add(self, namespace: str, prompt: kv.Prompt, transfer: Transfer) -> list[Any]:
        blocks: dict[bytes, EventBlock] = {}
        for group_id, number in self._groups.items():
            group = self._layout.groups[number]
            size = group.block_tokens if group.canonical is None else group.canonical.page_tokens
            first, end = transfer.start // size, transfer.stop // size
            hashed = self._factory.blocks(transfer.state.request, group_id, size, first, end)
            # One of vLLM's blocks may be several stored ones. The last of those is evicted first.
            step = size // group.block_tokens
            keys = prompt.keys(number, 0, first * step, locations=transfer.locations)
            blocks.update(zip(keys[step - 1 :: step], hashed, strict=False))
        events = self._update(namespace, blocks)
        surplus = max(0, len(self._published) - _MAX_PUBLISHED)
        return events + self._remove(list(itertools.islice(self._published, surplus)))

    def _sweep(self, namespace: str) -> list[Any]:
        keys = list(itertools.islice(self._published, _SWEEP_BLOCKS))
        for key in keys:
            self._published.move_to_end(key)
        return self._update(namespace, {key: self._published[key][0] for key in keys})

    def _update(self, namespace: str, blocks: dict[bytes, EventBlock]) -> list[Any]:
        """Return events for the blocks whose location differs from the one last published."""
        moved = {
            key: location
            for key, location in zip(blocks, self._locate(namespace, list(blocks)), strict=True)
            if location != self._published.get(key, (None, None))[1]
        }
        events = self._remove([key for key in moved if key in self._published])
        new = {key: (blocks[key], where) for key, where in moved.items() if where is not None}
        self._published.update(new)
        return events + self._stored(new.values())

    def _stored(self, located: Iterable[tuple[EventBlock, Location]]) -> list[Any]:
        """Routers drop a block whose parent they have not seen, so parents come first."""
        ordered = sorted(located, key=lambda pair: pair[0].block_index)
        chains: list[tuple[list[EventBlock], Location]] = []
        ends: dict[tuple[int, Any, Location], list[EventBlock]] = {}
        for block, location in ordered:
            chain = ends.pop((id(block.context), block.parent, location), None)
            if chain is None:
                chain = []
                chains.append((chain, location))
            chain.append(block)
            ends[id(block.context), block.block_hash, location] = chain
        return [self._factory.stored(chain, location) for chain, location in chains]

    def _remove(self, keys: list[bytes]) -> list[Any]:
        hashes: dict[tuple[int, Location], list[Any]] = {}
        for block, location in map(self._published.pop, keys):
            hashes.setdefault((block.context.group_id, location), []).append(block.block_hash)
        return [
            self._factory.removed(group_id, block_hashes, location)
            for (group_id, location), block_hashes in hashes.items()
        ]
