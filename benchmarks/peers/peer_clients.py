"""Drives each peer through its fastest calls.

This module runs in the peers' virtual environments, where `clients` is a top-level package.
"""

import importlib
import os
import select
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tiffin.bench.compare.clients import work
else:
    from clients import work

_TIMEOUT = 120


class Mooncake(work.Client):
    """A client of `mooncake.store` (Mooncake's or Tiffin's drop-in) with one registered buffer.

    With `service` it is what Mooncake calls a dummy client: it shares the buffer with the process
    that owns the store's memory, which then copies without TCP. Otherwise the client itself
    contributes `segment` bytes to the store.
    """

    def __init__(self, size: int, master: str = "", segment: int = 0, service: str = "") -> None:
        package = importlib.import_module("mooncake.store")
        self._store = package.MooncakeDistributedStore()
        if service:
            self._allocator = package.MooncakeHostMemAllocator()
            self._memory = work.adopt(self._allocator.alloc(size), size)
            status = self._store.setup_dummy(size, 16 * work.MIB, service)
        else:
            self._memory = work.allocate(size)
            arguments = ("127.0.0.1", "P2PHANDSHAKE", segment, 16 * work.MIB, "tcp", "", master)
            status = self._store.setup(*arguments)
        work.check(status == 0, f"setup gave {status}")
        status = self._store.register_buffer(work.address_of(self._memory), size)
        work.check(status == 0, f"register_buffer gave {status}")
        self.exists = self._store.is_exist

    def allocate_regions(self) -> list[memoryview]:
        return self.as_regions(self._memory[: self.size])

    def begin(self, round_number: int) -> None:
        super().begin(round_number)
        # A block is one value with a piece for each layer. Building these lists is not timed.
        self._blocks = [
            (
                list(map(self.key, blocks)),
                list(map(self.pages_of, blocks)),
                [[work.PAGE_BYTES] * work.LAYERS] * len(blocks),
            )
            for _, blocks in self.requests
        ]

    def put(self) -> None:
        self._move(self._store.batch_put_from, self._store.batch_put_from_multi_buffers)

    def get(self) -> None:
        self._move(self._store.batch_get_into, self._store.batch_get_into_multi_buffers)

    def _move(self, whole: Any, in_pieces: Any) -> None:
        results = [whole(batch.keys, batch.addresses, batch.sizes) for batch in self.batches]
        results += [in_pieces(*request) for request in self._blocks]
        worst = min(map(min, results))
        work.check(worst >= 0, f"a batch gave {worst}")

    def get_each(self, keys: list[str], slots: work.Batch) -> list[memoryview]:
        sizes = list(map(self._store.get_into, keys, slots.addresses, slots.sizes))
        work.check(sizes == slots.sizes, "a get missed")
        return slots.views

    def clear(self) -> None:
        self._store.remove_all(True)


class Redis(work.Client):
    """redis-py with the hiredis parser, on one connection to a Unix socket."""

    heavy_imports = ("hiredis", "redis")

    def __init__(self, path: str) -> None:
        self._redis = importlib.import_module("redis").Redis(
            unix_socket_path=path, single_connection_client=True, socket_timeout=None
        )
        self.exists = self._redis.exists

    def put(self) -> None:
        for batch in self.batches:
            self._redis.mset(dict(zip(batch.keys, batch.views, strict=True)))

    def get(self) -> None:
        # The server and the parser buffer a whole reply, so short ones stay in the CPU's cache.
        count = max(1, work.MIB // self.value_bytes)
        for batch in self.batches:
            for keys, views in zip(
                work.split(batch.keys, count), work.split(batch.views, count), strict=True
            ):
                for view, value in zip(views, self._redis.mget(keys), strict=True):
                    view[:] = value

    def get_each(self, keys: list[str], slots: work.Batch) -> list[bytes]:
        return list(map(self._redis.get, keys))

    def clear(self) -> None:
        for batch in self.batches:
            self._redis.delete(*batch.keys)


class LmcacheConnector(work.Client):
    """One of LMCache's C++ connectors, which fill the caller's memory from their own threads.

    With `folder` it is `fs_native`, and otherwise the Redis connector. All batches are submitted at
    once.
    """

    heavy_imports = ("torch", "lmcache.lmcache_fs", "lmcache.lmcache_redis")

    def __init__(self, workers: int, folder: str = "", port: int = 0) -> None:
        self._folder = folder
        if folder:
            files = importlib.import_module("lmcache.lmcache_fs").LMCacheFSClient
            # O_DIRECT, and then the adapter's defaults for reading.
            self._connector = files(folder, workers, "", True, 0, 256, 0)
        else:
            resp = importlib.import_module("lmcache.lmcache_redis").LMCacheRedisClient
            self._connector = resp("127.0.0.1", port, workers, "", "")

    def put(self) -> None:
        self._await([self._connector.submit_batch_set(b.keys, b.views) for b in self.batches])

    def wipe(self) -> None:
        super().wipe()
        self._sync()

    def get(self) -> None:
        self._await([self._connector.submit_batch_get(b.keys, b.views) for b in self.batches])

    def clear(self) -> None:
        self._await([self._connector.submit_batch_delete(batch.keys) for batch in self.batches])
        self._sync()

    def _sync(self) -> None:
        """Sync the folder for LMCache, so that its writeback cannot slow another system."""
        if self._folder:
            descriptor = os.open(self._folder, os.O_RDONLY)
            os.fsync(descriptor)
            os.close(descriptor)

    def _await(self, tasks: list[int]) -> None:
        pending = set(tasks)
        while pending:
            work.check(
                select.select([self._connector.event_fd()], [], [], _TIMEOUT)[0],
                "the connector timed out",
            )
            for task, succeeded, error, _ in self._connector.drain_completions():
                work.check(succeeded, error)
                pending.remove(task)


class LmcacheServer(work.Client):
    """An engine worker that uses LMCache's server, set up as in LMCache's own benchmark.

    The server stores only KV, in chunks of 256 tokens, so a plain value is modelled as a chunk of
    one page.
    """

    _BENCH = "lmcache.cli.commands.bench.server_bench"
    _CHUNK_TOKENS = 256
    heavy_imports = (f"{_BENCH}.client",)

    def __init__(self, url: str, mode: str) -> None:
        self._url, self._mode = url, mode
        self._client: Any = None

    def allocate_regions(self) -> list[memoryview]:
        layers, tokens = (work.LAYERS, work.BLOCK_TOKENS) if self.paged else (1, self._CHUNK_TOKENS)
        pages = self.size // layers // self.value_bytes
        config = importlib.import_module(f"{self._BENCH}.config").BenchConfig(
            rpc_url=self._url,
            http_url="",
            mode="cpu",
            transfer_mode=self._mode,
            tp_size=1,
            use_mla=True,
            num_tokens=0,
            kvcache_shape_spec=(
                f"(1,{pages},{tokens},1,{self.value_bytes // tokens // 4}):float32:{layers}"
            ),
            num_blocks=pages,
            block_size=tokens,
            block_allocation="random" if self.paged else "sequential",
            transfer_timeout_s=_TIMEOUT,
        )
        kind = importlib.import_module(f"{self._BENCH}.client").ServerBenchClient
        self._client = kind(config, lambda _: None, self.number)
        self._client.start()
        tensors = self._client._workers[0].buffers.kv_caches.values()
        return [work.adopt(tensor.data_ptr(), tensor.nbytes) for tensor in tensors]

    def release(self) -> None:
        super().release()
        if self._client is not None:
            self._client.close()

    def begin(self, round_number: int) -> None:
        super().begin(round_number)
        requests = self.requests or [
            work.Request(
                [self.number, round_number, at] + [0] * (len(views) * self._CHUNK_TOKENS - 3), []
            )
            for at, views in enumerate(
                work.split(self._views, work.BATCH_BYTES // self.value_bytes)
            )
        ]
        self._open = [
            self._client.create_request(at, self.key(at), "", token_ids=request.tokens)
            for at, request in enumerate(requests)
        ]

    def put(self) -> None:
        for request in self._open:
            work.check(
                self._client.store(request, 0, request.num_full_tokens).succeeded, "a store failed"
            )

    def wipe(self) -> None:
        super().wipe()
        # LMCache's client sleeps between polls for a lookup's result, so lookups are not timed.
        for request in self._open:
            work.check(self._client.lookup(request).is_full_hit, "a lookup missed")

    def get(self) -> None:
        for request in self._open:
            work.check(
                self._client.retrieve(request, 0, request.num_full_tokens).succeeded,
                "a load failed",
            )

    def clear(self) -> None:
        for request in self._open:
            self._client.release_request(request)
        self._client._req_client.clear(True).result(timeout=_TIMEOUT)
