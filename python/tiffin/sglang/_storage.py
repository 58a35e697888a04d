"""Implements HiCache's storage interface. Once the pools are registered, no call raises."""

import logging
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from sglang.srt.mem_cache.hicache_storage import (
    HiCacheStorage,
    HiCacheStorageConfig,
    PoolName,
    PoolTransfer,
    PoolTransferResult,
)
from sglang.srt.observability.metrics_collector import StorageMetrics

import tiffin
from tiffin._adapter.plugin import LeaseSeconds, PluginClient, PluginSettings
from tiffin._adapter.settings import Name, Text, parse_settings
from tiffin.sglang import _hits, _updates
from tiffin.sglang._leases import Leases
from tiffin.sglang._model import model_digest, weights_label
from tiffin.sglang._pools import Pool

T = TypeVar("T")

_log = logging.getLogger("tiffin.sglang")

# SGLang's own keys in the extra config, which also holds Tiffin's settings.
_SGLANG_KEYS = {
    "backend_name",
    "class_name",
    "hicache_storage_pass_prefix_keys",
    "interface_v1",
    "module_path",
    "prefetch_threshold",
    "prefetch_timeout_base",
    "prefetch_timeout_per_ki_token",
    "tp_lcm_size",
}
_MAX_SAMPLES = 4096  # The most transfers that are kept for the next `get_stats`.
_LOOKUP_TRIES = 2


@dataclass(frozen=True)
class Settings(PluginSettings):
    namespace: Name = "sglang"
    lease_ttl: LeaseSeconds = 10.0
    revision: Text = ""  # Identifies the weights in place of their files.


class TiffinStorage(HiCacheStorage):
    """SGLang constructs one on each rank, and calls it from its prefetch and backup threads."""

    # With MLA, a draft model's heads are still sharded, so each rank must save its own.
    rank_keyed_mha_drafts = True

    def __init__(self, config: HiCacheStorageConfig, arguments: object = None) -> None:
        _check_servable(config)
        extra = config.extra_config if config.extra_config is not None else {}
        given = {name: value for name, value in extra.items() if name not in _SGLANG_KEYS}
        settings = parse_settings(Settings, given)
        # SGLang reads this after constructing the back end. Without it, pages are copied twice.
        self._is_in_place = bool(extra.setdefault("interface_v1", 1))
        # Keys differ by context-parallel rank, so no rank can save for another.
        self.requires_rank_local_backup = config.attn_cp_size > 1
        self._config = config
        _updates.watch()
        self._weights = weights_label()
        namespace = f"{settings.namespace}/{model_digest(config.model_name, settings.revision)}"
        self._client = PluginClient(settings, namespace, _log)
        self._leases = Leases(self._client)
        self._pools: dict[str, Pool] = {}
        self._flat_pool: Pool | None = None
        self._clear_pending = False
        self._loads: deque[tuple[int, float]] = deque(maxlen=_MAX_SAMPLES)
        self._saves: deque[tuple[int, float]] = deque(maxlen=_MAX_SAMPLES)
        _log.info("Tiffin: pages go to the namespace %s at %s", namespace, settings.address)

    def register_mem_pool_host(self, mem_pool_host: Any) -> None:
        self.register_mem_host_pool_v2(mem_pool_host, PoolName.KV)
        super().register_mem_pool_host(mem_pool_host)

    def register_mem_host_pool_v2(self, host_pool: Any, host_pool_name: str) -> None:
        name = str(host_pool_name)
        if name == PoolName.KV:
            self._flat_pool = None
        in_place = self._is_in_place or name != PoolName.KV
        self._pools[name] = Pool(host_pool, name, self._config, in_place)
        super().register_mem_host_pool_v2(host_pool, name)

    def batch_exists(self, keys: list[str], extra_info: object = None) -> int:
        return int(self.batch_exists_v2(keys).kv_hit_pages)

    def batch_exists_v2(
        self,
        keys: list[str],
        pool_transfers: list[PoolTransfer] | None = None,
        extra_info: object = None,
    ) -> PoolTransferResult:
        def look_up() -> PoolTransferResult | None:
            for _ in range(_LOOKUP_TRIES):
                result, needed = self._match(keys, pool_transfers or [])
                if self._leases.hold(needed):
                    return result
            return None

        return self._try(look_up) or PoolTransferResult(0, {}, [])

    def batch_get_v1(
        self, keys: list[str], host_indices: Any, extra_info: object = None
    ) -> list[bool]:
        return self._try_each(keys, lambda: self._load(PoolName.KV, keys, host_indices))

    def batch_set_v1(
        self, keys: list[str], host_indices: Any, extra_info: object = None
    ) -> list[bool]:
        return self._try_each(keys, lambda: self._save(PoolName.KV, keys, host_indices))

    def batch_get_v2(
        self, transfers: list[PoolTransfer], extra_info: object = None
    ) -> dict[str, list[bool]]:
        return self._by_pool(transfers, self._load)

    def batch_set_v2(
        self, transfers: list[PoolTransfer], extra_info: object = None
    ) -> dict[str, list[bool]]:
        return self._by_pool(transfers, self._save)

    def exists(self, key: str) -> bool:
        """Whether `get` would find the page."""
        return self._try_each([key], lambda: self._present(self._flat(), [key]))[0]

    def get(self, key: str, target_location: Any = None, target_sizes: object = None) -> Any:
        return self.batch_get([key], None if target_location is None else [target_location])[0]

    def set(
        self, key: str, value: Any = None, target_location: Any = None, target_sizes: object = None
    ) -> bool:
        return self.batch_set([key], [target_location if value is None else value])

    def batch_get(
        self, keys: list[str], target_locations: Any = None, target_sizes: object = None
    ) -> list[Any]:
        """Return the flat pages, in the given tensors or in new ones, with None for a miss."""

        def load() -> list[Any]:
            pool, pages, began = self._flat(), target_locations, time.perf_counter()
            if pages is None:
                pages = [self.mem_pool_host.get_dummy_flat_data_page() for _ in keys]
            if not pool.page_bytes:
                return list(pages)
            names = pool.names_of(keys)
            leases = self._leases.take(names)
            loaded = self._client.get(names, pool.buffers_of(pages), next(iter(leases), None))
            _record(self._loads, pool, sum(loaded), began)
            return [page if ok else None for page, ok in zip(pages, loaded, strict=True)]

        return self._try(load) or [None] * len(keys)

    def batch_set(
        self,
        keys: list[str],
        values: Any = None,
        target_locations: Any = None,
        target_sizes: object = None,
    ) -> bool:
        def save() -> bool:
            pool, began = self._flat(), time.perf_counter()
            if not pool.page_bytes:
                return True
            pages = [page.contiguous() for page in (target_locations if values is None else values)]
            outcomes = self._client.put(pool.names_of(keys), pool.buffers_of(pages))
            _record(self._saves, pool, outcomes.count(True), began)
            return None not in outcomes

        return bool(self._try(save))

    def clear(self) -> bool:
        """Drop this model's pages, for all ranks and engines.

        SGLang ignores a failure, so after one every call misses until a retry has succeeded.
        """
        self._clear_pending = self._client.try_call(tiffin.Store.invalidate) is None
        return not self._clear_pending

    def get_stats(self) -> StorageMetrics:
        """The transfers since the last call. Never blocks, as the scheduler calls it every step."""
        loads = [self._loads.popleft() for _ in range(len(self._loads))]
        saves = [self._saves.popleft() for _ in range(len(self._saves))]
        return StorageMetrics(
            prefetch_pgs=[pages for pages, _ in loads],
            backup_pgs=[pages for pages, _ in saves],
            prefetch_bandwidth=[rate for _, rate in loads],
            backup_bandwidth=[rate for _, rate in saves],
        )

    def close(self) -> None:
        self._client.close()

    def _match(
        self, keys: Sequence[str], transfers: Sequence[PoolTransfer]
    ) -> tuple[PoolTransferResult, list[str]]:
        """Return the match, and the keys that restoring its longest prefix will read."""
        anchor = self._pool(PoolName.KV)
        # A logical pool has no pages, so only another pool can show that a prefix was saved.
        can_match = not anchor.is_logical or any(map(_hits.is_required, transfers))
        keys = keys[: _hits.count_leading(self._present(anchor, keys)) if can_match else 0]
        longest = {str(PoolName.KV): len(keys)}
        restorable = list(range(1, len(keys) + 1))
        for transfer in transfers if keys else ():
            ends = _hits.servable_lengths(transfer, self._present(self._pool(transfer.name), keys))
            end = max(ends, default=0)
            longest[transfer.name] = min(end, longest.get(transfer.name, end))
            if _hits.is_required(transfer):
                restorable = sorted({*restorable}.intersection(ends))
        hit = max(restorable, default=0)
        needed = anchor.names_of(keys[:hit]) if anchor.page_bytes else []
        for transfer in transfers if hit else ():
            if (pool := self._pool(transfer.name)).page_bytes:
                pages = _hits.pages_read(transfer, min(hit, longest[transfer.name]))
                needed += pool.names_of([keys[page] for page in pages])
        found = {name: pages for name, pages in longest.items() if pages}
        return PoolTransferResult(hit, found, restorable), needed

    def _present(self, pool: Pool, keys: Sequence[str]) -> list[bool]:
        if not pool.page_bytes:
            return [True] * len(keys)
        return [size == pool.page_bytes for size in self._client.sizes(pool.names_of(keys))]

    def _load(self, name: str, keys: Sequence[str], indices: Any) -> list[bool]:
        pool, began = self._pool(name), time.perf_counter()
        names = pool.names_of(keys)
        leases = self._leases.take(names)
        loaded = pool.load(self._client, names, indices, next(iter(leases), None))
        _record(self._loads, pool, sum(loaded), began)
        return loaded

    def _save(self, name: str, keys: Sequence[str], indices: Any) -> list[bool]:
        pool, began = self._pool(name), time.perf_counter()
        outcomes = pool.save(self._client, pool.names_of(keys), indices)
        _record(self._saves, pool, outcomes.count(True), began)
        return [outcome is not None for outcome in outcomes]

    def _by_pool(
        self,
        transfers: Sequence[PoolTransfer],
        transfer_pages: Callable[[str, Sequence[str], Any], list[bool]],
    ) -> dict[str, list[bool]]:
        results: dict[str, list[bool]] = {}
        for transfer in transfers:
            keys = transfer.keys or []
            moved = self._try_each(
                keys, partial(transfer_pages, transfer.name, keys, transfer.host_indices)
            )
            results.setdefault(transfer.name, []).extend(moved)
        return results

    def _pool(self, name: str) -> Pool:
        if name not in self._pools:
            raise tiffin.InvalidArgument(f"the pool {name} is unknown; register it first")
        return self._pools[name]

    def _flat(self) -> Pool:
        if self._flat_pool is None:
            self._flat_pool = Pool(self.mem_pool_host, str(PoolName.KV), self._config, False)
        return self._flat_pool

    def _try_each(self, keys: Sequence[str], call: Callable[[], list[bool]]) -> list[bool]:
        return self._try(call) or [False] * len(keys)

    def _try(self, call: Callable[[], T]) -> T | None:
        try:
            if weights_label() == self._weights:
                return call() if not self._clear_pending or self.clear() else None
            self._weights = ()  # Stay disabled, since the old label may recur for other weights.
            self._client.warn(
                "weights",
                "the weights have changed, so the store is no longer used; attach the back end "
                "again, with a new `revision`",
            )
        except Exception as error:  # The other ranks are waiting for this rank's result.
            self._client.warn("call", "a call failed, so KV is recomputed: %r", error)
        return None


def _record(samples: deque[tuple[int, float]], pool: Pool, pages: int, began: float) -> None:
    if pages and pool.page_bytes:
        samples.append((pages, pages * pool.page_bytes / 2**30 / (time.perf_counter() - began)))


def _check_servable(config: HiCacheStorageConfig) -> None:
    if config.unified_suffixes is not None or config.unified_pool_plans is not None:
        reason = "the unified key scheme; drop --hicache-storage-key-scheme"
    elif config.kv_sharded_store:
        reason = "pages that are spread over the ranks; drop --enable-kv-cache-sharding"
    elif config.should_split_heads:
        reason = "heads split for other tensor-parallel sizes; drop `tp_lcm_size`"
    else:
        return
    raise tiffin.InvalidArgument(f"Tiffin cannot serve {reason}")
