"""Builds KV events that identify blocks exactly as vLLM's own events do."""

from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

from vllm.distributed.kv_events import MEDIUM_CPU, MEDIUM_STORAGE, BlockRemoved, BlockStored
from vllm.v1.core import kv_cache_utils as hashing


class Location(NamedTuple):
    in_memory: bool
    is_local: bool

    def fields(self) -> dict[str, str]:
        return {
            "medium": MEDIUM_CPU if self.in_memory else MEDIUM_STORAGE,
            "locality": "LOCAL" if self.is_local else "REMOTE",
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


class KvEventFactory:
    def __init__(self, config: Any, cache_config: Any, manager: Any) -> None:
        self.is_enabled: bool = manager.enable_kv_cache_events
        self._lookahead: int = config.num_hash_lookahead_tokens
        self._hash_tokens: int = cache_config.hash_block_size
        self._manager = manager

    def blocks(
        self, request: Any, group_id: int, size: int, first: int, end: int
    ) -> list[EventBlock]:
        """The blocks in [first, end) that vLLM has hashed. Each has `size` tokens."""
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
