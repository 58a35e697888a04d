"""Keeps the tokens and hashes of blocks in the store, so that any engine can publish the blocks.

A KV event needs a block's tokens and vLLM's hash, and neither follows from the block's key. A
record is a named value with both, for a few blocks, in the namespace of those blocks. The node
evicts it like any other value, so the engines put it again while one of its blocks is stored, and
remove it when none is.
"""

import contextlib
import itertools
import secrets
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import msgspec

import tiffin
from tiffin.vllm._internals.events import EventBlock, KvEventFactory
from tiffin.vllm._log import warn
from tiffin.vllm._node_contents import NodeContents, StoreKey

RECORD_PREFIX = b"tiffin-tokens/"

_MAX_BLOCKS_PER_RECORD = 128
_MAX_RECORDS_PER_CALL = 256
# A full store or an absent peer may cost records, but must not hold up the events for long.
_WRITE_SECONDS = 0.5

# A block's key, KV cache group, index, hash, parent's hash and tokens.
_Row = tuple[bytes, int, int, int | bytes, int | bytes | None, bytes]


@dataclass(slots=True)
class _Record:
    key: StoreKey
    blocks: dict[bytes, EventBlock]  # Those that are still stored.


class BlockRecords:
    """Not thread-safe. Every record that it tracks has a block that the caller tracks.

    With `may_write` false, it never changes the store.
    """

    def __init__(
        self, factory: KvEventFactory, contents: NodeContents, namespace: bytes, may_write: bool
    ) -> None:
        self._factory = factory
        self._contents = contents
        self._namespace = namespace
        self._may_write = may_write
        self._prefix = RECORD_PREFIX + factory.hashing_digest.encode() + b"/"
        self._records: dict[StoreKey, _Record] = {}
        # Engines that save a block at the same time each put it in a record.
        self._records_of: dict[StoreKey, list[_Record]] = {}
        self._to_put: dict[StoreKey, None] = {}
        self._to_remove: list[bytes] = []  # Emptied by each `write`.

    def has(self, block: StoreKey) -> bool:
        return block in self._records_of

    def add(self, blocks: Mapping[StoreKey, EventBlock]) -> None:
        """Make records for those of the blocks that have none."""
        new = [
            (key[1], block)
            for key, block in blocks.items()
            if key[0] == self._namespace and not self.has(key)
        ]
        for start in range(0, len(new), _MAX_BLOCKS_PER_RECORD):
            key = (self._namespace, self._prefix + secrets.token_hex(16).encode())
            self._track(key, dict(new[start : start + _MAX_BLOCKS_PER_RECORD]))
            self._to_put[key] = None

    def read(self, store: tiffin.Store, named: Iterable[StoreKey]) -> dict[StoreKey, EventBlock]:
        """Return the blocks of the records among `named` that this engine can use."""
        keys = [
            key
            for namespace, key in dict.fromkeys(named)
            if namespace == self._namespace and key.startswith(self._prefix)
        ]
        found: dict[StoreKey, EventBlock] = {}
        for start in range(0, len(keys), _MAX_RECORDS_PER_CALL):
            some = keys[start : start + _MAX_RECORDS_PER_CALL]
            for key, value in zip(some, store.get_many(some), strict=True):
                if isinstance(value, bytes) and (blocks := self._decode(value)):
                    self._track((self._namespace, key), blocks)
                    found |= {(self._namespace, name): block for name, block in blocks.items()}
        return found

    def on_changes(self, keys: Iterable[StoreKey]) -> None:
        for key in keys:
            if key in self._records and not self._contents.tiers(key):
                self._to_put[key] = None

    def forget(self, block: StoreKey, is_gone: bool) -> None:
        """Stop tracking a block. Unless it `is_gone` from the store, its records stay there."""
        for record in self._records_of.pop(block, ()):
            del record.blocks[block[1]]
            if not record.blocks:
                del self._records[record.key]
                self._to_put.pop(record.key, None)
                self._contents.unwatch(record.key)
                if is_gone:
                    self._to_remove.append(record.key[1])

    def write(self, store: tiffin.Store) -> None:
        """A put that fails is tried again. After a failed removal, the record awaits eviction."""
        to_remove, self._to_remove = self._to_remove, []
        if not self._may_write:
            self._to_put.clear()
            return
        with contextlib.suppress(tiffin.Error):
            for start in range(0, len(to_remove), _MAX_RECORDS_PER_CALL):
                some = to_remove[start : start + _MAX_RECORDS_PER_CALL]
                store.remove_many(some, timeout=_WRITE_SECONDS)
        if keys := list(itertools.islice(self._to_put, _MAX_RECORDS_PER_CALL)):
            values = [_encode(self._records[key].blocks) for key in keys]
            with contextlib.suppress(tiffin.Error):
                results = store.put_many([key for _, key in keys], values, timeout=_WRITE_SECONDS)
                for key, result in zip(keys, results, strict=True):
                    if not isinstance(result, tiffin.Error):
                        del self._to_put[key]

    def _track(self, key: StoreKey, blocks: dict[bytes, EventBlock]) -> None:
        record = self._records[key] = _Record(key, blocks)
        self._contents.watch(key)
        for name in blocks:
            self._records_of.setdefault((self._namespace, name), []).append(record)

    def _decode(self, value: bytes) -> dict[bytes, EventBlock]:
        try:
            rows = msgspec.msgpack.decode(value, type=list[_Row])
            return {key: self._factory.plain_block(*fields) for key, *fields in rows}
        except (msgspec.DecodeError, ValueError) as error:
            warn("record", "a record of blocks' tokens is ignored: %s", error)
            return {}


def _encode(blocks: Mapping[bytes, EventBlock]) -> bytes:
    rows: list[_Row] = [
        (key, one.context.group_id, one.block_index, one.block_hash, one.parent, one.tokens)
        for key, one in blocks.items()
    ]
    return bytes(msgspec.msgpack.encode(rows))
