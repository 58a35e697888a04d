"""Tests the object-store tier against a real S3 server that works."""

import threading
import time
from pathlib import Path

import numpy as np
import pytest

import blocks
import tiffin
from bucket_nodes import await_index, await_uploads, stat
from buckets import ISOLATED, KEYS
from clusters import Cluster, free_port
from processes import eventually
from tiffin import kv

MIB = 1 << 20
BLOCKS_PER_MIB = MIB // blocks.PAGE_BYTES
FIXTURE = Path(__file__).with_name("bucket-1")


def match(store, number, count=8, **options):
    return kv.Cache(store).match(blocks.prompt(number, count), **options) // blocks.TOKENS


def test_a_new_node_serves_what_a_killed_one_had(nodes, bucket):
    old = nodes.start()
    blocks.save(old.store, 1, 300)
    blocks.save(old.store.namespace("other"), 2)
    old.store.put("named", b"stays on the node")
    await_uploads(old.store)
    old.kill()
    assert len(bucket.packs()) == 4
    assert not any(b"stays on the node" in bucket.get(key) for key in bucket.sizes())

    new = nodes.start().store
    await_index(new, 308)
    assert blocks.load(new, 1, 400) == 300
    stats = new.stats()
    assert (stats["object_store_hits"], stats["objects"]) == (300, 300)
    assert stats["object_store_loaded_bytes"] == 300 * blocks.PAGE_BYTES
    assert (blocks.load(new, 2), blocks.load(new.namespace("other"), 2)) == (0, 8)
    assert new.get("named") is None
    assert f'tiffin_hit_tokens_total{{tier="object_store"}} {308 * 16}\n' in new.metrics()
    exported = {line.split()[0].removesuffix("_total") for line in new.metrics().splitlines()}
    names = {name for name in stats if name.startswith("object_store")}
    assert {name for name in names if f"tiffin_{name}" not in exported} == {"object_store_hits"}
    # What is in the bucket is not uploaded again.
    assert blocks.load(new, 1, 300) == 300
    await_uploads(new)
    assert stat(new, "written_bytes") == 0


def test_a_stopping_node_uploads_its_queue_and_a_remote_client_loads_it(nodes):
    old = nodes.start()
    blocks.save(old.store, 1)
    old.stop()
    address = f"127.0.0.1:{free_port()}"
    await_index(nodes.start("--listen", address).store, 8)
    with tiffin.connect(f"tcp://{address}") as remote:
        assert blocks.load(remote, 1) == 8


def test_an_embedded_store_uses_a_bucket(bucket, monkeypatch):
    for name, value in (ISOLATED | KEYS | {"AWS_ENDPOINT_URL_S3": bucket.server.url}).items():
        monkeypatch.setenv(name, value)
    with tiffin.open(memory="16MiB", object_store=bucket.url, object_store_size="1GiB") as store:
        blocks.save(store, 1)
    with tiffin.open(memory="16MiB", object_store=bucket.url) as store:
        await_index(store, 8)
        assert blocks.load(store, 1) == 8
        assert stat(store, "capacity_bytes") == 1 << 30


def test_two_clusters_share_a_bucket(nodes, folder, proxy):
    for name in "ab":
        (folder / name).mkdir()
    with Cluster(folder / "a") as first, Cluster(folder / "b") as second:
        (writer,) = nodes.join(first, 1)
        scheduler, rank = nodes.join(second, 2)
        blocks.save(writer, 1, 64)
        # The prompt's start is in the cluster, and only the rest is read from the bucket.
        blocks.save(rank, 1, 16)
        assert eventually(lambda: stat(scheduler, "blocks") >= 64)
        assert kv.Cache(scheduler).lease(blocks.prompt(1, 64)).tokens == 64 * blocks.TOKENS
        assert blocks.load(scheduler, 1, 64) == 64
        assert stat(scheduler, "loaded_bytes") == 48 * blocks.PAGE_BYTES
        # The loaded blocks are the cluster's like any others.
        reads = proxy.count("read")
        assert blocks.load(rank, 1, 64) == 64
        assert proxy.count("read") == reads

        rank.invalidate()
        assert blocks.load(scheduler, 1, 64) == blocks.load(rank, 1, 64) == 0
        without_bucket = second.start(1)[-1]
        with pytest.raises(tiffin.InvalidArgument, match="every member the same --object-store"):
            without_bucket.invalidate()


def test_a_lookup_starts_parallel_reads_and_does_not_wait_for_them(nodes, proxy):
    old = nodes.start(memory="256MiB")
    count = 4 * BLOCKS_PER_MIB
    blocks.save(old.store, 1, count)
    old.stop()
    store = nodes.start().store
    await_index(store, count)
    released = threading.Event()
    proxy.fault = lambda request: request.kind == "read" and not released.wait(30)

    prompt, cache = blocks.prompt(1, count), kv.Cache(store)
    assert cache.lease(prompt, object_store="skip").tokens == 0
    assert proxy.count("read") == 0
    prefetched = cache.lease(prompt, object_store="prefetch")
    assert (prefetched.tokens, prefetched.pending_tokens) == (0, len(prompt))
    assert cache.lease(prompt).tokens == cache.match(prompt) == len(prompt)
    assert eventually(lambda: proxy.count("read") >= 4)
    assert store.stats()["objects"] == 0
    released.set()
    assert eventually(lambda: cache.lease(prompt, object_store="prefetch").tokens == len(prompt))
    assert blocks.load(store, 1, count) == count
    assert stat(store, "loaded_bytes") == 4 * MIB


def test_a_slow_bucket_is_used_only_by_a_slower_engine(nodes, proxy):
    old = nodes.start()
    for number in range(3):
        blocks.save(old.store, number)
    old.stop()
    store = nodes.start().store
    await_index(store, 24)
    proxy.fault = lambda request: time.sleep(0.2) if request.kind == "read" else None
    assert blocks.load(store, 0) == 8

    blocks.save(store, 1, 2)
    assert match(store, 1, prefill_rate=10_000) == 2
    assert stat(store, "declined_loads") > 0
    assert stat(store, "loaded_bytes") == 8 * blocks.PAGE_BYTES
    assert match(store, 1, prefill_rate=10) == 8
    with pytest.raises(tiffin.InvalidArgument, match="prefill rate"):
        match(store, 1, prefill_rate=float("nan"))


def test_a_hit_that_is_too_large_for_the_memory_is_shortened(nodes):
    old = nodes.start()
    count = 12 * BLOCKS_PER_MIB
    blocks.save(old.store, 1, count)
    old.stop()
    store = nodes.start(memory="16MiB").store
    await_index(store, count)
    assert blocks.load(store, 1, count) == count // 2


def test_bfloat16_is_compressed_and_comes_back_whole(nodes, bucket):
    layout = kv.Layout("model", [kv.Group("kv", range(1), "bfloat16", [65536], 16)])
    numbers = np.random.default_rng(1).standard_normal((8, 65536), np.float32)
    saved = (numbers.view(np.uint32) >> 16).astype(np.uint16)
    prompt = kv.Prompt(layout, range(8 * 16))
    old = nodes.start()
    kv.Cache(old.store).save(prompt, kv.Pages(layout, [[saved]]), [range(8)])
    old.stop()
    assert sum(bucket.packs().values()) < saved.nbytes / 1.45

    store, loaded = nodes.start().store, np.zeros_like(saved)
    await_index(store, 8)
    assert kv.Cache(store).load(prompt, kv.Pages(layout, [[loaded]]), [range(8)]) == len(prompt)
    assert np.array_equal(loaded, saved)


def test_the_size_limit_deletes_the_oldest_packs_and_nothing_else(nodes, bucket, proxy):
    foreign = {"notes.txt", "v1/packs/zzz", "v1/metadata/zzz", "v2/packs/0"}
    for key in foreign:
        bucket.put(key, b"not Tiffin's")
    setter = nodes.start("--object-store-size", "16MiB")
    assert "'v1/packs/zzz' is not Tiffin's" in setter.log()
    setter.stop()
    store = nodes.start("--disk-admission", "all", memory="64MiB").store
    for number in range(6):
        blocks.save(store, number, 4 * BLOCKS_PER_MIB)
        await_uploads(store)
    assert eventually(lambda: 14 * MIB < sum(bucket.packs().values()) <= 16 * MIB)
    assert foreign <= set(bucket.sizes())

    proxy.fault = lambda request: proxy.in_small_pages(request, keys=4)
    new = nodes.start().store
    await_index(new, 15 * BLOCKS_PER_MIB)
    hits = [blocks.load(new, number, 4 * BLOCKS_PER_MIB) // BLOCKS_PER_MIB for number in (1, 3, 5)]
    assert hits == [0, 4, 4]


def test_a_block_that_is_read_from_one_of_the_oldest_packs_is_uploaded_again(nodes):
    old = nodes.start("--object-store-size", "16MiB", "--disk-admission", "all")
    for number in range(15):
        blocks.save(old.store, number, BLOCKS_PER_MIB)
        await_uploads(old.store)
    old.stop()
    node = nodes.start()
    await_index(node.store, 15 * BLOCKS_PER_MIB)
    for number in (10, 0):
        assert blocks.load(node.store, number, BLOCKS_PER_MIB) == BLOCKS_PER_MIB
    await_uploads(node.store)
    assert stat(node.store, "uploaded_bytes") == MIB


def test_a_full_bucket_admits_fewer_blocks_and_takes_a_rejected_one_when_it_is_used(nodes):
    store = nodes.start("--object-store-size", "16MiB", memory="128MiB").store
    count = 2 * BLOCKS_PER_MIB
    for number in range(40):
        blocks.save(store, number, count)
        await_uploads(store)
        if stat(store, "rejected_bytes") > 0:
            break
        assert eventually(lambda: stat(store, "used_bytes") <= 16 * MIB)
    assert 7 <= number < 39
    uploaded, rejected = stat(store, "uploaded_bytes"), stat(store, "rejected_bytes")
    assert blocks.load(store, number, count) == count
    assert eventually(lambda: stat(store, "uploaded_bytes") == uploaded + rejected)


def test_a_bucket_of_format_1_is_read(nodes, bucket):
    for file in FIXTURE.rglob("*"):
        if file.is_file():
            bucket.put(str(file.relative_to(FIXTURE)), file.read_bytes())
    store = nodes.start().store
    await_index(store, 4)
    for namespace, expected in fixture_pages().items():
        loaded = np.zeros_like(expected)
        assert kv.Cache(store.namespace(namespace)).load(*fixture_transfer(loaded)) == 32
        assert np.array_equal(loaded, expected)


def fixture_pages():
    """One namespace has been invalidated, and has blocks that compress."""
    noise = np.frombuffer(blocks._bytes_of(1, 1), np.uint16)[:4096].reshape(2, 2048).copy()
    return {"": noise, "invalidated": noise & 0x03FF}


def fixture_transfer(memory):
    layout = kv.Layout("fixture", [kv.Group("kv", range(1), "bfloat16", [2048], 16)])
    return kv.Prompt(layout, range(32)), kv.Pages(layout, [[memory]]), [range(2)]
