"""Finds the blocks that an engine should publish, and follows them until they leave the store."""

import itertools
import time
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import tiffin
from tiffin import kv
from tiffin.vllm._block_records import BlockRecords
from tiffin.vllm._internals.events import EventBlock, KvEventFactory, Location
from tiffin.vllm._messages import TransferSetup
from tiffin.vllm._node_contents import DISK, MEMORY, NodeContents, StoreKey
from tiffin.vllm._published import Locations, PublishedBlocks

# Beyond this many blocks, a sixteenth are dropped. Those are the deepest, so prefixes stay whole.
_MAX_BLOCKS = 1 << 19
# A node's event stream does not cover other nodes, so their blocks are polled round-robin.
_SWEEP_BLOCKS = 4096
_SWEEP_SECONDS = 0.25

# vllm-router credits a prefix in one medium only. So a block in memory is published with its
# copy on disk too, or a prefix would end where memory has evicted it.
_IN_MEMORY, _ON_DISK = Location(True, True), Location(False, True)
_LOCAL = {MEMORY: (_IN_MEMORY,), DISK: (_ON_DISK,), MEMORY | DISK: (_IN_MEMORY, _ON_DISK)}


class EndedTransfer(NamedTuple):
    """The tokens from `start` to `stop` of a request, which a load or save has covered."""

    namespace: str
    request: Any
    prompt: kv.Prompt
    start: int
    stop: int
    locations: Any
    may_record: bool


class BlockTracker:
    """Not thread-safe. After any exception, discard it and empty `published`.

    It tracks the blocks that the engine has transferred, in any namespace, and those of the
    records that the node holds in `namespace`.
    """

    def __init__(
        self,
        factory: KvEventFactory,
        setup: TransferSetup,
        published: PublishedBlocks,
        namespace: str,
        is_local: bool,
        may_write: bool,
    ) -> None:
        self._factory = factory
        self._layout = setup.layout
        # Each KV cache group is represented by the first layout group that belongs to it.
        self._groups = {group_id: setup.group_ids.index(group_id) for group_id in setup.group_ids}
        self._published = published
        self._is_local = is_local
        self._contents = NodeContents()
        self._records = BlockRecords(factory, self._contents, namespace.encode(), may_write)
        # Both of these are subsets of `published`.
        self._changed: set[StoreKey] = set()
        self._polled: OrderedDict[StoreKey, None] = OrderedDict()
        self._next_sweep = 0.0

    def update(self, store: tiffin.Store, transfers: Iterable[EndedTransfer]) -> None:
        """`store` must be in the tracker's namespace."""
        changes = self._contents.poll(store)
        self._changed.update(key for key in changes.watched if key in self._published)
        self._records.on_changes(changes.watched)
        self._track(self._records.read(store, changes.named))
        reattached = [key for transfer in transfers for key in self._add(transfer)]
        if len(self._published) > _MAX_BLOCKS:
            surplus = len(self._published) - _MAX_BLOCKS + _MAX_BLOCKS // 16
            self._move(dict.fromkeys(self._published.deepest(surplus), ()), gone=set())
        # A listing has no order, and a block must not be published before its parent.
        if not self._contents.is_complete:
            return
        self._sweep()
        self._move(*self._locate(store, self._changed))
        self._changed.clear()
        self._published.republish(reattached)
        self._records.write(store)

    def _add(self, transfer: EndedTransfer) -> list[StoreKey]:
        """Track the blocks. Returns those that routers may have dropped for lack of a parent."""
        namespace, reattached = transfer.namespace.encode(), []
        is_recorded = transfer.may_record and self._factory.is_plain(transfer.request)
        is_known = self._records.has if is_recorded else self._published.__contains__
        for group_id, number in self._groups.items():
            group, size = self._layout.groups[number], self._factory.block_sizes[group_id]
            first, end = transfer.start // size, transfer.stop // size
            keys = self._keys(transfer, number, size, max(0, first - 1))
            # A transfer starts after vLLM's own hit, whose blocks may be unknown here.
            if first and keys and group.attention is kv.Attention.FULL:
                first = first if is_known((namespace, keys[0])) else 0
            keys = keys[1:] if first else self._keys(transfer, number, size, 0)
            hashed = self._factory.blocks(transfer.request, group_id, first, end)
            blocks = {(namespace, key): block for key, block in zip(keys, hashed, strict=False)}
            from_first_new = itertools.dropwhile(self._published.__contains__, blocks)
            reattached += [key for key in from_first_new if key in self._published]
            self._track(blocks)
            if is_recorded:
                self._records.add(blocks)
        return reattached

    def _keys(self, transfer: EndedTransfer, number: int, size: int, first: int) -> list[bytes]:
        # One of vLLM's blocks may be several stored ones. The last of those is evicted first.
        step = size // self._layout.groups[number].block_tokens
        keys = transfer.prompt.keys(number, 0, first * step, locations=transfer.locations)
        return keys[step - 1 :: step]

    def _track(self, blocks: Mapping[StoreKey, EventBlock]) -> None:
        for key, block in blocks.items():
            self._published.add(key, block)
            self._contents.watch(key)
        self._changed.update(blocks)

    def _sweep(self) -> None:
        if time.monotonic() >= self._next_sweep:
            self._next_sweep = time.monotonic() + _SWEEP_SECONDS
            self._changed.update(itertools.islice(self._polled, _SWEEP_BLOCKS))

    def _locate(
        self, store: tiffin.Store, keys: Iterable[StoreKey]
    ) -> tuple[dict[StoreKey, Locations], set[StoreKey]]:
        """Also returns the blocks that are gone, as opposed to being on an unreachable node."""
        located: dict[StoreKey, Locations] = {}
        gone = set()
        elsewhere: dict[bytes, list[bytes]] = {}
        for key in keys:
            if not (tiers := self._contents.tiers(key)):
                elsewhere.setdefault(key[0], []).append(key[1])
            elif self._is_local:
                located[key] = _LOCAL[tiers]
            else:
                located[key] = (Location(bool(tiers & MEMORY), False),)
        # A node without a network address reports its replicas with an empty address.
        own = ("", store.stats()["network_address"]) if elsewhere and self._is_local else ()
        for namespace, names in elsewhere.items():
            for start in range(0, len(names), _SWEEP_BLOCKS):
                some = names[start : start + _SWEEP_BLOCKS]
                answers = store.namespace(namespace).blocks().locate_many(some)
                for name, replicas in zip(some, answers, strict=True):
                    found = replicas if isinstance(replicas, list) else []
                    copies = [Location(in_memory, node in own) for node, in_memory in found]
                    best = sorted(copies, key=lambda copy: (copy.is_local, copy.in_memory))[-1:]
                    located[namespace, name] = tuple(best)
                    if replicas == []:
                        gone.add((namespace, name))
        return located, gone

    def _move(self, locations: Mapping[StoreKey, Locations], gone: set[StoreKey]) -> None:
        self._published.move(locations)
        for key, places in locations.items():
            self._polled.pop(key, None)
            if not places:
                self._changed.discard(key)
                self._contents.unwatch(key)
                self._records.forget(key, is_gone=key in gone)
            elif not self._contents.tiers(key):
                self._polled[key] = None
