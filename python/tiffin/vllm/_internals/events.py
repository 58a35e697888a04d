"""Builds KV events that identify blocks exactly as vLLM's own do, and hands them to vLLM."""

import hashlib
import threading
import time
from array import array
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from vllm.distributed.kv_events import (
    MEDIUM_CPU,
    MEDIUM_STORAGE,
    AllBlocksCleared,
    BlockRemoved,
    BlockStored,
    KVEventBatch,
)
from vllm.utils.hashing import get_hash_fn_by_name
from vllm.v1.core import kv_cache_utils as hashing

from tiffin.vllm._messages import TransferSetup


class Location(NamedTuple):
    in_memory: bool
    is_local: bool

    def fields(self) -> dict[str, str | None]:
        return {
            "medium": MEDIUM_CPU if self.in_memory else MEDIUM_STORAGE,
            "locality": "LOCAL" if self.is_local else "REMOTE",
            # vllm-router ignores `locality`, and takes a block without an owner to be local.
            "ownership": None if self.is_local else "tiffin",
        }


class BlockContext(NamedTuple):
    """The event fields shared by one request's blocks in one KV cache group."""

    group_id: int
    size: int
    lora_id: int | None
    lora_name: str | None
    session_id: str | None


class EventBlock(NamedTuple):
    """Everything needed to publish a block, even after its request has finished."""

    context: BlockContext
    block_index: int
    block_hash: Any
    parent: Any
    tokens: bytes  # The block's tokens, followed by a draft model's lookahead tokens.
    extra_keys: Any


class EventSink:
    """Shares the scheduler's publisher with another thread.

    vLLM collects a connector's events only after a step, so an idle engine would publish none.
    `on_cleared` is called once the scheduler has published an `AllBlocksCleared`.
    """

    def __init__(self, publisher: Any, on_cleared: Callable[[], None]) -> None:
        self.published_at = 0.0
        self._publish = publisher.publish
        self._on_cleared = on_cleared
        # A plug-in's publisher need not be thread-safe. vLLM's own only queues the batch.
        self._lock = threading.Lock()
        publisher.publish = self._publish_batch

    def publish(self, events: list[Any]) -> None:
        self._publish_batch(KVEventBatch(ts=time.time(), events=events))

    def _publish_batch(self, batch: Any) -> None:
        with self._lock:
            self._publish(batch)
        self.published_at = time.monotonic()
        if any(isinstance(event, AllBlocksCleared) for event in batch.events):
            self._on_cleared()


class KvEventFactory:
    def __init__(
        self, config: Any, cache_config: Any, manager: Any, core: Any, setup: TransferSetup
    ) -> None:
        self.is_enabled: bool = manager.enable_kv_cache_events
        self._lookahead: int = config.num_hash_lookahead_tokens
        self._hash_tokens: int = cache_config.hash_block_size
        self._manager = manager
        self._core = core
        self._algorithm: str = config.cache_config.prefix_caching_hash_algo
        self.block_sizes = {
            group_id: group.block_tokens if group.canonical is None else group.canonical.page_tokens
            for group_id, group in zip(setup.group_ids, setup.layout.groups, strict=True)
        }
        self._plain_contexts = {
            group_id: BlockContext(group_id, size, None, None, None)
            for group_id, size in self.block_sizes.items()
        }

    @cached_property
    def hashing_digest(self) -> str:
        """Equal for engines that divide a prompt into the same blocks, with the same hashes."""
        function = get_hash_fn_by_name(self._algorithm)
        root = function(hashing.resolve_none_hash_seed(function))
        sample = hashing.maybe_convert_block_hash(hashing.hash_block_tokens(function, root, [0]))
        sizes = sorted(self.block_sizes.items())
        described = repr((sample, sizes, self._hash_tokens, self._lookahead))
        return hashlib.sha256(described.encode()).hexdigest()[:16]

    def open_sink(self, on_cleared: Callable[[], None]) -> EventSink:
        return EventSink(self._core.scheduler.kv_event_publisher, on_cleared)

    @staticmethod
    def is_plain(request: Any) -> bool:
        """Whether the request's hashes depend on nothing but its tokens."""
        has_more = request.cache_salt or request.lora_request or request.mm_features
        return not has_more and request.prompt_embeds is None

    def plain_block(
        self, group_id: int, index: int, block_hash: Any, parent: Any, tokens: bytes
    ) -> EventBlock:
        """A block of a plain request. Raises `ValueError` if this engine has no such blocks."""
        context = self._plain_contexts.get(group_id)
        if context is None or len(array("I", tokens)) != context.size + self._lookahead:
            raise ValueError("its blocks do not fit this engine's KV cache groups")
        return EventBlock(context, index, block_hash, parent, tokens, None)

    def blocks(self, request: Any, group_id: int, first: int, end: int) -> list[EventBlock]:
        """The blocks in [first, end) that vLLM has hashed."""
        size = self.block_sizes[group_id]
        hashes = hashing.resolve_block_hashes(request.block_hashes, self._hash_tokens, size)
        convert, lora = hashing.maybe_convert_block_hash, request.lora_request
        context = BlockContext(
            group_id, size, lora and lora.adapter_id, lora and lora.name, request.session_id
        )
        blocks, media = [], 0
        for index in range(first, min(end, len(hashes))):
            start, stop = index * size, (index + 1) * size
            extra, media = hashing.generate_lookahead_block_hash_extra_keys(
                request, start, stop, stop + self._lookahead, media
            )
            tokens = array("I", request.all_token_ids[start : stop + self._lookahead]).tobytes()
            parent = convert(hashes[index - 1]) if index else None
            blocks.append(EventBlock(context, index, convert(hashes[index]), parent, tokens, extra))
        return blocks

    def stored(self, blocks: Sequence[EventBlock], location: Location) -> Any:
        """The event for consecutive blocks that share a `BlockContext`."""
        context, tokens = blocks[0].context, [array("I", block.tokens).tolist() for block in blocks]
        size, kind = context.size, self._manager.kv_cache_event_metadata[context.group_id]
        return BlockStored(
            block_hashes=[block.block_hash for block in blocks],
            parent_block_hash=blocks[0].parent,
            token_ids=[token for ids in tokens for token in ids[:size]],
            block_size=size,
            lora_id=context.lora_id,
            lora_name=context.lora_name,
            extra_keys=hashing.to_event_extra_keys([block.extra_keys for block in blocks]),
            group_idx=context.group_id,
            kv_cache_spec_kind=kind[0],
            kv_cache_spec_sliding_window=kind[1],
            session_id=context.session_id,
            lookahead_token_ids=[ids[size:] for ids in tokens] if self._lookahead else None,
            **location.fields(),
        )

    def removed(self, group_id: int, block_hashes: list[Any], location: Location) -> Any:
        return BlockRemoved(block_hashes=block_hashes, group_idx=group_id, **location.fields())
