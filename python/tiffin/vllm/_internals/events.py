"""Makes KV events that name blocks exactly as vLLM's own events do."""

from typing import Any

from vllm.distributed.kv_events import MEDIUM_CPU, BlockRemoved, BlockStored
from vllm.v1.core import kv_cache_utils as hashing


class EventMaker:
    def __init__(self, config: Any, cache_config: Any, manager: Any) -> None:
        self.is_enabled: bool = manager.enable_kv_cache_events
        self._lookahead: int = config.num_hash_lookahead_tokens
        self._hash_tokens: int = cache_config.hash_block_size
        self._manager = manager

    def block_hashes(self, request: Any, block_tokens: int) -> Any:
        return hashing.resolve_block_hashes(request.block_hashes, self._hash_tokens, block_tokens)

    def stored(self, request: Any, source: int, size: int, hashes: Any, numbers: list[int]) -> Any:
        """The event for consecutive blocks of `size` tokens, in vLLM's group `source`."""
        extra_keys, lookahead, media = [], [], 0
        for number in numbers:
            start, end = number * size, (number + 1) * size
            extra, media = hashing.generate_lookahead_block_hash_extra_keys(
                request, start, end, end + self._lookahead, media
            )
            extra_keys.append(extra)
            lookahead.append(request.all_token_ids[end : end + self._lookahead])
        name, lora = hashing.maybe_convert_block_hash, request.lora_request
        kind = self._manager.kv_cache_event_metadata[source]
        return BlockStored(
            block_hashes=[name(hashes[number]) for number in numbers],
            parent_block_hash=name(hashes[numbers[0] - 1]) if numbers[0] > 0 else None,
            token_ids=request.all_token_ids[numbers[0] * size : (numbers[-1] + 1) * size],
            block_size=size,
            lora_id=None if lora is None else lora.adapter_id,
            medium=MEDIUM_CPU,
            lora_name=None if lora is None else lora.name,
            extra_keys=hashing.to_event_extra_keys(extra_keys),
            group_idx=source,
            kv_cache_spec_kind=kind[0],
            kv_cache_spec_sliding_window=kind[1],
            session_id=request.session_id,
            lookahead_token_ids=lookahead if self._lookahead else None,
        )

    def removed(self, source: int, block_hashes: list[Any]) -> Any:
        return BlockRemoved(block_hashes=block_hashes, medium=MEDIUM_CPU, group_idx=source)
