"""Runs LMCache's and SGLang's own Mooncake clients, unchanged, on the drop-in."""

import asyncio
import contextlib

import pytest
import torch
from lmcache.inprocess.v1.config import LMCacheEngineConfig
from lmcache.inprocess.v1.metadata import LMCacheMetadata
from lmcache.inprocess.v1.storage_backend.connector.mooncakestore_connector import (
    MooncakestoreConnector,
)
from lmcache.inprocess.v1.storage_backend.local_cpu_backend import LocalCPUBackend
from lmcache.lmcache_native import EngineKVFormat
from lmcache.utils import CacheEngineKey
from lmcache.v1.kv_layer_groups import KVLayerGroupsManager
from sglang.srt.mem_cache.hicache_storage import PoolHitPolicy, PoolName, PoolTransfer
from sglang.srt.mem_cache.storage import StorageBackendFactory

from host_pools import (
    PAGES,
    config_with,
    contents,
    indexer,
    mamba,
    mha,
    mla,
    page_keys,
    scrambled,
    slots,
)
from masters import Master

TOKENS = 16
SEGMENT_BYTES = 32 << 20


@pytest.fixture
def master():
    with Master() as running:
        yield running


def one_group():
    return LMCacheMetadata(
        "tiny", 1, 1, 0, 0, torch.bfloat16, (3, 2, TOKENS, 2, 64), chunk_size=TOKENS
    )


def two_groups():
    """DeepSeek's sparse attention: a latent cache, and an indexer's bytes."""
    caches = [torch.zeros(2, TOKENS, 576, dtype=torch.bfloat16) for _ in range(3)]
    caches += [torch.zeros(2, TOKENS, 132, dtype=torch.uint8) for _ in range(2)]
    metadata = LMCacheMetadata(
        "tiny", 1, 1, 0, 0, torch.bfloat16, (3, 1, TOKENS, 1, 576), use_mla=True, chunk_size=TOKENS
    )
    formats = [EngineKVFormat.NL_X_NB_BS_HS] * len(caches)
    metadata.kv_layer_groups_manager = KVLayerGroupsManager(caches, formats, (), TOKENS)
    assert metadata.get_shapes() == [(1, 3, TOKENS, 576), (1, 2, TOKENS, 132)]
    return metadata


@contextlib.asynccontextmanager
async def lmcache_client(master, metadata, save_chunk_meta):
    extra = {
        "save_chunk_meta": save_chunk_meta,
        "transfer_timeout": 30,
        "local_hostname": "127.0.0.1",
        "metadata_server": master.metadata_url,
        "mooncake_master_server_addr": master.address,
        "global_segment_size": SEGMENT_BYTES,
        "local_buffer_size": 4 << 20,
    }
    config = LMCacheEngineConfig.from_defaults(
        chunk_size=TOKENS, max_local_cpu_size=0.01, extra_config=extra
    )
    with contextlib.closing(LocalCPUBackend(config, metadata)) as memory:
        connector = MooncakestoreConnector(asyncio.get_running_loop(), memory, config)
        try:
            yield connector
        finally:
            await connector.close()


def new_chunk(connector, metadata, tokens):
    chunk = connector.local_cpu_backend.allocate(
        metadata.get_shapes(tokens), metadata.get_dtypes(), connector.meta_fmt
    )
    chunk.raw_tensor.view(torch.uint8).random_(0, 256)
    return chunk


@pytest.mark.parametrize("save_chunk_meta", [True, False], ids=["with meta", "without meta"])
@pytest.mark.parametrize("make_metadata", [one_group, two_groups])
def test_lmcache_reads_back_its_chunks(master, make_metadata, save_chunk_meta):
    metadata = make_metadata()
    *keys, absent = (CacheEngineKey("tiny", 1, 0, number, torch.bfloat16) for number in range(5))

    async def run():
        async with (
            lmcache_client(master, metadata, save_chunk_meta) as writer,
            lmcache_client(master, metadata, save_chunk_meta) as reader,
        ):
            stored = [new_chunk(writer, metadata, tokens) for tokens in (TOKENS,) * 3 + (5,)]
            await writer.put(keys[0], stored[0])
            await writer.batched_put(keys[1:], stored[1:])

            assert (await reader.exists(keys[0]), reader.exists_sync(absent)) == (1, 0)
            assert await reader.batched_async_contains("", [*keys[:2], absent, keys[2]]) == 2
            miss, *loaded = await reader.batched_get([absent, *keys])
            assert miss is None
            for before, after in zip(stored, loaded, strict=True):
                assert bytes(after.byte_array) == bytes(before.byte_array)
                if save_chunk_meta:  # Without it, a short chunk keeps a full one's shapes.
                    assert after.get_shapes() == before.get_shapes()
                assert after.get_dtypes() == before.get_dtypes()
                before.ref_count_down()
                after.ref_count_down()

    asyncio.run(run())


@pytest.fixture
def attach(master):
    def attach(pool, sides=None):
        extra = {
            "local_hostname": "127.0.0.1",
            "metadata_server": master.metadata_url,
            "master_server_address": master.address,
            "master_metrics_port": master.metrics_port,
            "global_segment_size": SEGMENT_BYTES,
            "protocol": "tcp",
            # This check waits until the master lists a segment, so the first client must skip it.
            "check_server": bool(backends),
        }
        config = config_with(extra, is_mla_model=hasattr(pool, "kv_lora_rank"))
        backend = StorageBackendFactory.create_backend("mooncake", config, pool)
        backends.append(backend)
        backend.register_mem_pool_host(pool)
        for name, host in (sides or {}).items():
            backend.register_mem_host_pool_v2(host, name)
        return backend

    backends = []
    yield attach
    for backend in reversed(backends):
        backend.close()
        backend.store.close()  # SGLang leaves this to the end of the process.


# In the "layer_first" layout, one page spans several buffers.
@pytest.mark.parametrize(
    ("make_pool", "layout"), [(mha, "page_first"), (mla, "page_first"), (mla, "layer_first")]
)
def test_sglang_reads_back_its_pages(attach, make_pool, layout):
    source, target = scrambled(make_pool(layout)), scrambled(make_pool(layout))
    writer, reader, keys = attach(source), attach(target), page_keys(4)
    assert writer.batch_set_v1(keys[:3], slots(source, [5, 0, 9])) == [True] * 3

    expected = contents(target, range(PAGES))
    expected[1:4] = contents(source, [5, 0, 9])
    assert reader.batch_exists(keys) == 3
    assert reader.batch_get_v1(keys, slots(target, range(1, 5))) == [True] * 3 + [False]
    assert contents(target, range(PAGES)) == expected


@pytest.mark.parametrize(
    ("name", "make_pool", "policy"),
    [
        (PoolName.INDEXER, indexer, PoolHitPolicy.ALL_PAGES),
        (PoolName.MAMBA, mamba, PoolHitPolicy.TRAILING_PAGES),
    ],
    ids=["indexer", "mamba"],
)
def test_sglang_reads_back_a_hybrid_models_pages(attach, name, make_pool, policy):
    source, target = scrambled(make_pool()), scrambled(make_pool())
    writer, reader, keys = (
        attach(mla(), {name: source}),
        attach(mla(), {name: target}),
        page_keys(3),
    )
    assert writer.batch_set_v1(keys, slots(writer.mem_pool_host, range(3))) == [True] * 3
    saved = writer.batch_set_v2([PoolTransfer(name, slots(source, [4, 1]), keys=keys[:2])])
    assert saved == {name: [True, True]}

    assert reader.batch_exists_v2(keys, [PoolTransfer(name, hit_policy=policy)]).kv_hit_pages == 2
    loaded = reader.batch_get_v2([PoolTransfer(name, slots(target, range(3)), keys=keys)])
    assert loaded == {name: [True, True, False]}
    assert contents(target, range(2)) == contents(source, [4, 1])
