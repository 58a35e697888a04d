"""Makes KV events that name blocks exactly as vLLM's own events do."""

from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

from vllm.distributed.kv_events import MEDIUM_CPU, MEDIUM_STORAGE, BlockRemoved, BlockStored
from vllm.v1.core import kv_cache_utils as hashing


class Place(NamedTuple):
    in_memory: bool
    is_local: bool

    def fields(self) -> dict[str, str]:
        return {
            "medium": MEDIUM_CPU if self.in_memory else MEDIUM_STORAGE,
            "locality": "LOCAL" if self.is_local else "REMOTE",
        }


class Run(NamedTuple):
    """What some blocks of one request and one of vLLM's groups have in common."""

    source: int
    size: int
    lora_id: int | None
    lora_name: str | None
    session_id: str | None


class Block(NamedTuple):
    """All that is needed to announce a block, also after its request has gone."""

    run: Run
    number: int
    name: Any
    parent: Any
    tokens: bytes  # Its own, and then those that a draft model looks ahead to.
    extra_keys: Any


class EventMaker:
    def __init__(self, config: Any, cache_config: Any, manager: Any) -> None:
        self.is_enabled: bool = manager.enable_kv_cache_events
        self._lookahead: int = config.num_hash_lookahead_tokens
        self._hash_tokens: int = cache_config.hash_block_size
        self._manager = manager

    def blocks(self, request: Any, source: int, size: int, first: int, end: int) -> list[Block]:
        """Those from `first` to `end` that vLLM has hashed, of `size` tokens in group `source`."""
        hashes = hashing.resolve_block_hashes(request.block_hashes, self._hash_tokens, size)
        name, lora = hashing.maybe_convert_block_hash, request.lora_request
        run = Run(source, size, lora and lora.adapter_id, lora and lora.name, request.session_id)
        blocks, media = [], 0
        for number in range(first, min(end, len(hashes))):
            start, stop = number * size, (number + 1) * size
            extra, media = hashing.generate_lookahead_block_hash_extra_keys(
                request, start, stop, stop + self._lookahead, media
            )
            tokens = array("I", request.all_token_ids[start : stop + self._lookahead]).tobytes()
            parent = name(hashes[number - 1]) if number else None
            blocks.append(Block(run, number, name(hashes[number]), parent, tokens, extra))
        return blocks

    def stored(self, blocks: Sequence[Block], place: Place) -> Any:
        """The event for consecutive blocks of one run."""
        run, tokens = blocks[0].run, [array("I", block.tokens).tolist() for block in blocks]
        kind = self._manager.kv_cache_event_metadata[run.source]
        return BlockStored(
            block_hashes=[block.name for block in blocks],
            parent_block_hash=blocks[0].parent,
            token_ids=[token for own in tokens for token in own[: run.size]],
            block_size=run.size,
            lora_id=run.lora_id,
            lora_name=run.lora_name,
            extra_keys=hashing.to_event_extra_keys([block.extra_keys for block in blocks]),
            group_idx=run.source,
            kv_cache_spec_kind=kind[0],
            kv_cache_spec_sliding_window=kind[1],
            session_id=run.session_id,
            lookahead_token_ids=[own[run.size :] for own in tokens] if self._lookahead else None,
            **place.fields(),
        )

    def removed(self, source: int, block_hashes: list[Any], place: Place) -> Any:
        return BlockRemoved(block_hashes=block_hashes, group_idx=source, **place.fields())
