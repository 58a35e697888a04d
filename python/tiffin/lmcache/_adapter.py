"""Implements LMCache's L2 interface. Its controllers only queue tasks, and never block."""

import itertools
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from lmcache.lmcache_native import Bitmap
from lmcache.logging import init_logger
from lmcache.v1.distributed.api import MemoryResidency, MemorySegment, MemoryTags, ObjectKey
from lmcache.v1.distributed.internal_api import L2StoreResult
from lmcache.v1.distributed.l2_adapters.base import L2AdapterInterface
from lmcache.v1.memory_management import MemoryObj

import tiffin
from tiffin._adapter.plugin import Buffers, PluginClient, PluginSettings
from tiffin._adapter.settings import Text, parse_settings
from tiffin._options import size_in_bytes
from tiffin.lmcache._keys import check_coverage, map_by_salt, names_of
from tiffin.lmcache._locks import Locks
from tiffin.lmcache._task_queue import TaskQueue
from tiffin.lmcache._usage import Entry, UsageTracker

T = TypeVar("T")

_log = init_logger("tiffin.lmcache")

_WATCH_SECONDS = 1.0
_TOUCH_SECONDS = 0.001
# The client's threads parallelise one task's copy. More tasks hide disk and network latency.
_LOAD_THREADS = 4
_STORE_THREADS = 2
_LOOKUP_THREADS = 2


@dataclass(frozen=True)
class Settings(PluginSettings):
    capacity: Text = ""  # Used only by LMCache's own eviction.


class TiffinL2Adapter(L2AdapterInterface):
    """LMCache constructs it from `adapter_params`. Thread-safe."""

    def __init__(self, params: Mapping[str, Any], l1_memory_desc: object = None) -> None:
        check_coverage()
        self._settings = settings = parse_settings(Settings, params)
        if not settings.namespace:
            raise tiffin.InvalidArgument(
                "LMCache's keys do not cover the weights, and the store outlives them; set "
                '`namespace` in adapter_params to a name of these weights, such as "llama-v3-bf16"'
            )
        super().__init__(size_in_bytes(settings.capacity, "capacity") if settings.capacity else 0)
        self._client = client = PluginClient(settings, settings.namespace, _log)
        self._locks = Locks(settings.lease_ttl)
        self._usage = UsageTracker(self._notify_keys_stored, self._notify_keys_deleted)
        self._stores: TaskQueue[L2StoreResult] = TaskQueue(
            "store", _STORE_THREADS, settings.timeout, client
        )
        self._lookups: TaskQueue[Bitmap] = TaskQueue(
            "lookup", _LOOKUP_THREADS, settings.timeout, client
        )
        self._loads: TaskQueue[Bitmap] = TaskQueue("load", _LOAD_THREADS, settings.timeout, client)
        self._touches: TaskQueue[None] = TaskQueue("touch", 1, settings.timeout, client)
        self._node_stats = client.try_call(tiffin.Store.stats)
        self._closing = threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="tiffin-watch", daemon=True)
        self._watcher.start()

    def get_store_event_fd(self) -> int:
        return self._stores.descriptor

    def get_lookup_and_lock_event_fd(self) -> int:
        return self._lookups.descriptor

    def get_load_event_fd(self) -> int:
        return self._loads.descriptor

    def submit_store_task(self, keys: list[ObjectKey], objects: list[MemoryObj]) -> int:
        work = partial(self._store, list(keys), list(objects))
        return self._stores.submit(work, L2StoreResult(False, 0))

    def pop_completed_store_tasks(self) -> dict[int, L2StoreResult]:
        return self._stores.take_all()

    def submit_lookup_and_lock_task(
        self, keys: list[ObjectKey], group_layout_descs: object = None
    ) -> int:
        return self._lookups.submit(partial(self._lookup, list(keys)), Bitmap(len(keys)))

    def query_lookup_and_lock_result(self, task_id: int) -> Bitmap | None:
        return self._lookups.take(task_id)

    def submit_unlock(self, keys: list[ObjectKey]) -> None:
        self._locks.remove(names_of(keys))

    def submit_load_task(self, keys: list[ObjectKey], objects: list[MemoryObj]) -> int:
        work = partial(self._load, list(keys), list(objects))
        return self._loads.submit(work, Bitmap(len(keys)))

    def query_load_result(self, task_id: int) -> Bitmap | None:
        return self._loads.take(task_id)

    def submit_touch(self, keys: list[ObjectKey]) -> None:
        self._notify_keys_accessed(keys)
        self._touches.submit(partial(self._touch, list(keys)), None)

    def delete(self, keys: list[ObjectKey]) -> None:
        """Blocks for up to the timeout. Keys that any server has locked are kept."""
        names = names_of(keys)

        def remove(salt: str, indices: list[int]) -> list[bool]:
            some = _pick(names, indices)
            outcomes = self._client.try_call(lambda store: store.remove_many(some), salt)
            return (
                [isinstance(each, bool) for each in outcomes] if outcomes else [False] * len(some)
            )

        self._usage.remove(itertools.compress(names, map_by_salt(keys, remove)))

    def get_memory_tags(self) -> MemoryTags:
        is_remote = self._shared or self._settings.address.startswith("tcp://")
        residency = MemoryResidency.REMOTE if is_remote else MemoryResidency.LOCAL
        return MemoryTags(MemorySegment.DRAM, residency)

    def report_status(self) -> dict[str, Any]:
        """Never blocks: the node's statistics are those of the last poll."""
        stats = self._node_stats
        return {
            "is_healthy": stats is not None and not self._closing.is_set(),
            "type": type(self).__name__,
            "address": self._settings.address,
            "namespace": self._settings.namespace,
            "stored_objects": len(self._usage),
            "locked_keys": len(self._locks),
            "unfinished_tasks": sum(queue.unfinished for queue in self._queues()),
            "node": stats,
        }

    def close(self) -> None:
        """Fail the unfinished tasks. After this returns, nothing accesses their buffers."""
        self._closing.set()
        self._client.close()
        for queue in self._queues():
            queue.close()
        self._watcher.join()

    def _queues(self) -> tuple[TaskQueue[Any], ...]:
        return self._stores, self._lookups, self._loads, self._touches

    def _store(self, keys: list[ObjectKey], objects: list[MemoryObj]) -> L2StoreResult:
        names, sizes = names_of(keys), [obj.get_size() for obj in objects]

        def put(salt: str, indices: list[int]) -> list[bool | None]:
            return self._client.put(
                _pick(names, indices), _buffers_of(_pick(objects, indices)), salt
            )

        outcomes = map_by_salt(keys, put)
        entries = zip(names, map(Entry, keys, sizes), strict=True)
        self._usage.add(itertools.compress(entries, [new is not None for new in outcomes]))
        return L2StoreResult(None not in outcomes, sum(itertools.compress(sizes, outcomes)))

    def _lookup(self, keys: list[ObjectKey]) -> Bitmap:
        def lock(salt: str, indices: list[int]) -> list[bool]:
            names = names_of(_pick(keys, indices))
            if (lease := self._client.lease(names, salt)) is None:
                return [False] * len(names)
            held = lease.held
            self._locks.add(lease, list(itertools.compress(names, held)))
            return held

        return _bitmap_of(map_by_salt(keys, lock))

    def _load(self, keys: list[ObjectKey], objects: list[MemoryObj]) -> Bitmap:
        def get(salt: str, indices: list[int]) -> list[bool]:
            # No lease is passed, since the read would end it, and keys stay locked until `unlock`.
            buffers = _buffers_of(_pick(objects, indices))
            return self._client.get(names_of(_pick(keys, indices)), buffers, salt=salt)

        loaded = map_by_salt(keys, get)
        if any(loaded):
            self._notify_keys_accessed(list(itertools.compress(keys, loaded)))
        return _bitmap_of(loaded)

    def _touch(self, keys: list[ObjectKey]) -> None:
        def touch(salt: str, indices: list[int]) -> list[int]:
            names = names_of(_pick(keys, indices))
            # A brief lease is the only access that counts as a use without copying the object.
            self._client.try_call(lambda store: store.lease(names, _TOUCH_SECONDS), salt)
            return indices

        map_by_salt(keys, touch)

    def _watch(self) -> None:
        while not self._closing.wait(_WATCH_SECONDS):
            try:
                self._locks.expire()
                self._node_stats = self._client.try_call(tiffin.Store.stats)
                self._usage.poll_batch(self._client)
            except Exception as error:  # Raised by one of LMCache's listeners.
                self._client.warn("watch", "could not report evictions: %r", error)


def _pick(items: Sequence[T], indices: list[int]) -> list[T]:
    return [items[at] for at in indices]


def _buffers_of(objects: Sequence[MemoryObj]) -> Buffers:
    return Buffers([obj.data_ptr for obj in objects], [obj.get_size() for obj in objects])


def _bitmap_of(bits: Sequence[bool]) -> Bitmap:
    bitmap = Bitmap(len(bits))
    for at in itertools.compress(itertools.count(), bits):
        bitmap.set(at)
    return bitmap
