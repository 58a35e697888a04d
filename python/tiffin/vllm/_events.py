"""Tells routers, through vLLM's KV events, which of this engine's blocks the store has."""

import contextlib
import itertools
import time
from collections import OrderedDict, deque
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from vllm.distributed.kv_events import MEDIUM_CPU, BlockRemoved, BlockStored
from vllm.v1.core import kv_cache_utils as hashing

import tiffin
from tiffin import kv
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

    def __init__(
        self, config: Any, manager: Any, cache_config: Any, setup: Setup, link: Link
    ) -> None:
        self._lookahead: int = config.num_hash_lookahead_tokens
        self._hash_tokens: int = cache_config.hash_block_size
        self._kinds = manager.kv_cache_event_metadata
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
            hashes = hashing.resolve_block_hashes(request.block_hashes, self._hash_tokens, size)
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
                events.append(self._event(request, source, size, hashes, numbers))
                for number, name in zip(numbers, events[-1].block_hashes, strict=True):
                    self._announced[new[number]] = (source, name)
        surplus = max(0, len(self._announced) - _MAX_ANNOUNCED)
        return events + self._removed(list(itertools.islice(self._announced, surplus)))

    def _event(self, request: Any, source: int, size: int, hashes: Any, numbers: list[int]) -> Any:
        """The same as vLLM's own event for these blocks, but for the medium."""
        extra_keys, lookahead, media = [], [], 0
        for number in numbers:
            start, end = number * size, (number + 1) * size
            extra, media = hashing.generate_lookahead_block_hash_extra_keys(
                request, start, end, end + self._lookahead, media
            )
            extra_keys.append(extra)
            lookahead.append(request.all_token_ids[end : end + self._lookahead])
        name, lora = hashing.maybe_convert_block_hash, request.lora_request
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
            kv_cache_spec_kind=self._kinds[source][0],
            kv_cache_spec_sliding_window=self._kinds[source][1],
            session_id=request.session_id,
            lookahead_token_ids=lookahead if self._lookahead else None,
        )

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
        return [
            BlockRemoved(block_hashes=of_group, medium=MEDIUM_CPU, group_idx=source)
            for source, of_group in names.items()
        ]
