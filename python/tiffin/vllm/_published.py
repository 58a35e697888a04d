"""Tracks where routers believe each block to be, and publishes the events that correct them."""

import heapq
from collections.abc import Iterable, Mapping
from typing import Any

from tiffin.vllm._internals.events import EventBlock, EventSink, KvEventFactory, Location
from tiffin.vllm._node_contents import StoreKey

Locations = tuple[Location, ...]
_Copy = tuple[EventBlock, Location]

# vLLM holds the GIL while it encodes a batch.
_MAX_BLOCKS_PER_BATCH = 4096


class PublishedBlocks:
    """Not thread-safe. The caller bounds the number of blocks."""

    def __init__(self, factory: KvEventFactory, sink: EventSink) -> None:
        self._factory = factory
        self._sink = sink
        self._blocks: dict[StoreKey, tuple[EventBlock, Locations]] = {}

    def __len__(self) -> int:
        return len(self._blocks)

    def __contains__(self, key: StoreKey) -> bool:
        return key in self._blocks

    def add(self, key: StoreKey, block: EventBlock) -> None:
        """Track a block. It is published once `move` gives it a location."""
        self._blocks.setdefault(key, (block, ()))

    def deepest(self, count: int) -> list[StoreKey]:
        return heapq.nlargest(count, self._blocks, lambda key: self._blocks[key][0].block_index)

    def move(self, locations: Mapping[StoreKey, Locations]) -> None:
        """Publish the differences, and stop tracking the blocks that have no location."""
        removed: list[_Copy] = []
        stored: list[_Copy] = []
        for key, now in locations.items():
            block, before = self._blocks.pop(key)
            removed += [(block, location) for location in before if location not in now]
            stored += [(block, location) for location in now if location not in before]
            if now:
                self._blocks[key] = block, now
        # vllm-router does not tell remote media apart, so a later removal would undo the store.
        self._publish_removed(removed)
        self._publish_stored(stored)

    def remove_all(self) -> None:
        self.move(dict.fromkeys(self._blocks, ()))

    def republish(self, keys: Iterable[StoreKey] | None = None) -> None:
        """Publish the blocks of `keys` again, or all blocks."""
        blocks = self._blocks
        chosen = blocks.values() if keys is None else (blocks[key] for key in keys if key in blocks)
        self._publish_stored([(block, where) for block, places in chosen for where in places])

    def _publish_removed(self, copies: list[_Copy]) -> None:
        for start in range(0, len(copies), _MAX_BLOCKS_PER_BATCH):
            hashes: dict[tuple[int, Location], list[Any]] = {}
            for block, location in copies[start : start + _MAX_BLOCKS_PER_BATCH]:
                hashes.setdefault((block.context.group_id, location), []).append(block.block_hash)
            self._sink.publish(
                [
                    self._factory.removed(group_id, block_hashes, location)
                    for (group_id, location), block_hashes in hashes.items()
                ]
            )

    def _publish_stored(self, copies: list[_Copy]) -> None:
        events: list[Any] = []
        blocks = 0
        for chain, location in _chains(copies):
            if blocks + len(chain) > _MAX_BLOCKS_PER_BATCH:
                self._sink.publish(events)
                events, blocks = [], 0
            events.append(self._factory.stored(chain, location))
            blocks += len(chain)
        if events:
            self._sink.publish(events)


def _chains(copies: list[_Copy]) -> list[tuple[list[EventBlock], Location]]:
    """Runs of consecutive blocks. Routers drop a block with an unknown parent, so parents lead."""
    chains: list[tuple[list[EventBlock], Location]] = []
    ends: dict[tuple[Any, Any, Location], list[EventBlock]] = {}
    for block, location in sorted(copies, key=lambda copy: copy[0].block_index):
        chain = ends.pop((block.context, block.parent, location), None)
        if chain is None or len(chain) == _MAX_BLOCKS_PER_BATCH:
            chain = []
            chains.append((chain, location))
        chain.append(block)
        ends[block.context, block.block_hash, location] = chain
    return chains
