"""Tests that a healthy cluster behaves as one store."""

import json
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import blocks
import tiffin
from processes import PROGRAM, ROOT, eventually, python_process
from stamped import content
from tiffin import Pin, kv

MIB = 1 << 20


def megabyte(number):
    return number.to_bytes(4, "little") * (MIB // 4)


def run(*arguments):
    return subprocess.run([PROGRAM, *map(str, arguments)], capture_output=True, text=True)


def test_any_node_can_read_replace_and_remove_the_keys_of_another(cluster):
    a, b, c = cluster.start(3)
    keys = [f"key-{number}" for number in range(200)]
    values = [content(number) for number in range(200)]
    assert (
        a.put_many(keys[:100], values[:100]) + b.put_many(keys[100:], values[100:]) == [True] * 200
    )
    assert cluster.counts() == [100, 100, 0]
    assert c.get_many([*keys, "absent"]) == [*values, None]
    assert c.size_many(keys) == [len(value) for value in values]
    assert c.get(keys[0], offset=2, length=5) == values[0][2:7]
    assert sorted(c.keys("key-")) == sorted(key.encode() for key in keys)
    with c.view(keys[1]) as data:
        assert data == values[1]
    with pytest.raises(tiffin.InvalidArgument, match="larger buffer"):
        c.get_into(keys[0], bytearray(1))

    assert c.put(keys[0], b"second") is False
    assert c.put(keys[0], b"second", overwrite=True) is True
    assert [store.get(keys[0]) for store in (a, b, c)] == [b"second"] * 3
    assert b.remove_many([*keys, keys[0]]) == [True] * 200 + [False]
    assert a.exists_many(keys) == [False] * 200
    assert eventually(lambda: cluster.counts() + cluster.counts("cluster_records") == [0] * 6)


def test_of_racing_writers_exactly_one_wins(cluster):
    stores = cluster.start(3)
    with ThreadPoolExecutor(3) as pool:
        for number in range(100):
            key = f"key-{number}"
            won = list(
                pool.map(lambda index, key=key: stores[index].put(key, bytes([index])), range(3))
            )
            assert sorted(won) == [False, False, True]
            assert [store.get(key) for store in stores] == [bytes([won.index(True)])] * 3


def test_an_atomic_put_is_all_or_nothing_on_other_nodes(cluster):
    a, b, _ = cluster.start(3)
    groups = [[f"{group}-{part}" for part in range(8)] for group in range(100)]
    writer = threading.Thread(
        target=lambda: [a.put_many(keys, [b"v"] * 8, atomic=True) for keys in groups]
    )
    writer.start()
    for keys in groups:
        while (seen := b.get_many(keys)) != [b"v"] * 8:
            assert seen == [None] * 8
    writer.join()


def test_a_wait_ends_when_another_node_stores_the_key(cluster):
    a, b, _ = cluster.start(3)
    started = time.monotonic()
    for number in range(20):
        job = b.submit_wait([f"late-{number}"])
        assert eventually(lambda: b.stats()["waiting_calls"] == 1)
        time.sleep(0.01)
        a.put(f"late-{number}", b"v")
        job.result()
    assert time.monotonic() - started < 10  # Polling alone would take a second for each.
    with pytest.raises(tiffin.Timeout):
        b.wait(["never"], timeout=0.1)
    assert eventually(lambda: b.stats()["waiting_calls"] == 0)


def test_leases_pins_and_forced_removal_reach_the_replica_node(cluster):
    a, b, c = cluster.start(3)
    a.put_many(["read", "forced", "released"], [b"v"] * 3)
    lease = b.lease(["read", "forced", "released", "absent"])
    assert a.stats()["leased_keys"] == 3
    with pytest.raises(tiffin.Leased):
        c.remove("read")
    assert b.get_into("read", bytearray(1), lease=lease) == 1
    assert b.remove("read")
    assert c.remove("forced", force=True)
    assert c.pin_many(["released", "absent"], Pin.HARD) == [True, False]
    assert a.stats()["hard_pinned_objects"] == 1
    lease.release()
    assert c.remove("released")


def test_a_lease_on_another_node_ends_with_its_client_and_with_its_node(cluster):
    a, b, _ = cluster.start(3)
    a.put("key", b"v")
    script = """
        store = tiffin.connect(sys.argv[1])
        with store.lease(["key"], 3000):
            print("held", flush=True)
            input()
    """
    with python_process(script, cluster.nodes[1].address):
        assert a.stats()["leases"] == 1
    assert eventually(lambda: a.stats()["leases"] == 0)
    with b.lease(["key"], 3000):
        assert a.stats()["leases"] == 1
        cluster.nodes[1].kill()
        assert eventually(lambda: a.stats()["leases"] == 0)


def test_invalidation_empties_a_namespace_on_every_node(cluster):
    stores = cluster.start(3)
    for number, store in enumerate(stores):
        store.put(f"kept-{number}", b"v")
        store.namespace("model").put(f"key-{number}", b"v", pin=Pin.HARD)
        blocks.save(store.namespace("model"), number)
    assert stores[0].namespace("model").invalidate() == 3 * 9
    assert cluster.counts() == [1, 1, 1]
    assert blocks.load(stores[1].namespace("model"), 2) == 0


def test_a_prefix_is_matched_over_nodes_and_a_hot_one_is_copied(cluster):
    a, b, c = cluster.start(3)
    blocks.save(a, 1, count=5)
    blocks.save(b, 1, count=8)
    assert kv.Cache(c).match(blocks.prompt(1, count=12)) == 8 * blocks.TOKENS
    assert blocks.load(c, 1) == 8
    assert c.stats()["objects"] == 0
    assert blocks.load(c, 1) == 8
    assert eventually(lambda: c.stats()["borrowed_blocks"] == 8)
    sent = cluster.counts("sent_bytes")
    assert blocks.load(c, 1) == 8
    assert cluster.counts("sent_bytes") == sent


def test_one_writer_fills_the_others_before_anything_is_evicted(cluster):
    a, _, c = cluster.start(3, memory="16MiB")
    for number in range(20):
        a.put(f"key-{number}", megabyte(number))
    for number in range(16):
        blocks.save(a, number, count=64)
    assert cluster.counts("evictions") == [0, 0, 0]
    assert all(c.get(f"key-{number}") == megabyte(number) for number in range(20))
    assert [blocks.load(c, number, count=64) for number in range(16)] == [64] * 16
    for number in range(20, 100):
        assert a.put(f"key-{number}", megabyte(number))
    assert a.stats()["evictions"] > 0


def test_a_disk_that_fills_up_spills_to_the_others(cluster):
    a, b = cluster.start(2, memory="8MiB", disk="32MiB")
    for number in range(42):
        a.put(f"key-{number}", megabyte(number))
        a.flush()
        assert eventually(lambda: a.stats()["disk_used_bytes"] < 28 * MIB)
    assert all(b.get(f"key-{number}") == megabyte(number) for number in range(42))


def test_hard_pinned_puts_fail_only_when_the_whole_cluster_is_full(cluster):
    a, b, c = cluster.start(3, memory="8MiB")
    b.put_many([f"spare-{number}" for number in range(7)], [megabyte(0)] * 7)
    for number in range(24):
        assert a.put(f"key-{number}", megabyte(number), pin=Pin.HARD)
    with pytest.raises(tiffin.StoreFull):
        a.put("one more", megabyte(0), pin=Pin.HARD, timeout=0.5)
    assert all(c.get(f"key-{number}") == megabyte(number) for number in range(24))
    assert c.remove("key-0")
    assert a.put("one more", megabyte(0), pin=Pin.HARD)


def test_replicas_go_to_distinct_hosts(cluster):
    for host in ("one", "one", "two"):
        cluster.add("--host-name", host)
    a, _, c = cluster.stores
    for number in range(30):
        a.put(f"key-{number}", b"v", replicas=2)
    assert cluster.counts() == [30, 0, 30]
    a.put("everywhere", b"v", replicas=3)
    assert cluster.counts() == [31, 1, 31]
    c.put("everywhere", b"w", overwrite=True)
    assert cluster.counts() == [30, 0, 31]
    with pytest.raises(tiffin.Unavailable, match="the cluster has 3 node"):
        a.put("key", b"v", replicas=4)


def test_a_put_whose_replica_has_no_space_stores_nothing(cluster):
    a, b = cluster.add(memory="8MiB"), cluster.add(memory="1MiB")
    with pytest.raises(tiffin.StoreFull, match="has room for a copy"):
        a.put("key", bytes(2 * MIB), replicas=2, timeout=0.5)
    assert not b.exists("key")


def test_a_joining_node_makes_nothing_unreachable(cluster):
    a, b = cluster.start(2)
    keys = [f"key-{number}" for number in range(20_000)]
    a.put_many(keys, keys_as_values := [key.encode() for key in keys])
    blocks.save(a, 1, count=64)
    with ThreadPoolExecutor(1) as pool:
        joined = pool.submit(cluster.start, 3)
        while not joined.done():
            assert b.get_many(keys[::7]) == keys_as_values[::7]
            assert kv.Cache(b).match(blocks.prompt(1, count=64)) == 64 * blocks.TOKENS
    assert joined.result()[-1].get_many(keys) == keys_as_values
    assert eventually(lambda: sum(cluster.counts("cluster_records")) == 2 * (20_000 + 64))


def test_drain_moves_everything_with_its_pins_and_replicas(cluster):
    a, b, _ = cluster.start(3, disk="64MiB")
    keys = [f"key-{number}" for number in range(300)]
    values = [content(number) for number in range(300)]
    a.put_many(keys, values, pin=Pin.HARD, replicas=2)
    a.demote(keys[:100])
    blocks.save(a.namespace("model"), 1)
    drained = run("drain", "--socket", cluster.nodes[0].address)
    assert "drained: 308 objects" in drained.stdout
    assert "100% of 308 objects" in drained.stderr
    assert cluster.counts("hard_pinned_objects") == [0, 300, 300]

    b.put("later", b"v", replicas=2)
    listed = json.loads(run("cluster", "--json", "--socket", cluster.nodes[1].address).stdout)
    assert [(row["objects"], row["address"]) for row in listed if row["health"] == "draining"] == [
        (0, cluster.nodes[0].listen)
    ]
    cluster.nodes[0].stop()
    assert b.get_many(keys) == values
    assert blocks.load(b.namespace("model"), 1) == 8


def test_a_drain_that_cannot_finish_reports_why_and_loses_nothing(cluster):
    a, _ = cluster.add(memory="8MiB"), cluster.add(memory="1MiB")
    a.put("large", bytes(2 * MIB), pin=Pin.HARD)
    stuck = run("drain", "--patience", 0, "--socket", cluster.nodes[0].address)
    assert stuck.returncode == 1
    assert "no other node has room for a copy of 'large'" in stuck.stderr
    assert run("drain", "--cancel", "--socket", cluster.nodes[0].address).returncode == 0
    cluster.wait_until_healthy()
    assert a.get("large") == bytes(2 * MIB)


def test_clusters_with_different_names_are_isolated_in_one_etcd(cluster):
    a, b = cluster.add(), cluster.add("--cluster", "default-2")
    a.put("key", b"v")
    assert (b.get("key"), len(a.nodes()), len(b.nodes())) == (None, 1, 1)


def test_every_cluster_counter_is_documented(cluster):
    manual = (ROOT / "docs/reference/metrics.md").read_text()
    assert [name for name in cluster.add().stats() if f"`{name}`" not in manual] == []
