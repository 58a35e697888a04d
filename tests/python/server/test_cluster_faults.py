"""Tests a cluster whose nodes and etcd are killed, paused and restarted."""

import contextlib
import itertools
import subprocess
import time

import pytest

import blocks
import tiffin
from clusters import LIVENESS
from processes import PROGRAM, Node, eventually, running
from stamped import content
from tiffin import Pin

KEYS = [f"key-{number}" for number in range(60)]
VALUES = [content(number) for number in range(60)]


@pytest.mark.parametrize("victim", range(3))
def test_a_kill_under_load_loses_no_replicated_object_and_replicas_are_repaired(cluster, victim):
    stores = cluster.start(3, memory="256MiB")
    survivors = [number for number in range(3) if number != victim]
    stamps, acknowledged = itertools.count(), []

    def write(store):
        stamp = next(stamps)
        with contextlib.suppress(tiffin.Unavailable):
            assert store.put(f"key-{stamp}", content(stamp), pin=Pin.HARD, replicas=2)
            acknowledged.append(stamp)
        time.sleep(0.005)

    def read():
        for stamp in acknowledged[:: max(1, len(acknowledged) // 20)]:
            assert stores[survivors[0]].get(f"key-{stamp}") == content(stamp)

    with running(read, *(lambda store=store: write(store) for store in stores)):
        assert eventually(lambda: len(acknowledged) > 300)
        cluster.nodes[victim].kill()
        killed = time.monotonic()
        cluster.wait_until_healthy(*survivors)
    # A put that the kill interrupted may have stored its value without an acknowledgement.
    stored = len(stores[survivors[0]].keys())
    assert eventually(lambda: cluster.counts("objects", *survivors) == [stored, stored])
    assert time.monotonic() - killed < 30

    # Each survivor now has every value.
    cluster.nodes[survivors[0]].stop()
    assert all(stores[survivors[1]].get(f"key-{n}") == content(n) for n in acknowledged)


def test_a_paused_node_delays_no_call_beyond_its_deadline(cluster):
    a, b, _ = cluster.start(3, "--liveness", 60)
    b.put_many(KEYS, VALUES, replicas=2)
    b.put("only there", b"v")
    blocks.save(b, 1)
    cluster.nodes[1].pause()
    remote = tiffin.connect(f"tcp://{cluster.nodes[0].listen}")
    for call in (
        lambda: a.get("only there", timeout=0.3),
        lambda: remote.get("only there", timeout=0.3),
        lambda: a.put("only there", b"w", overwrite=True, timeout=0.3),
        lambda: a.put("new", b"w", replicas=3, timeout=0.3),
        lambda: a.remove("only there", timeout=0.3),
        lambda: a.pin_many(["only there"], Pin.HARD, timeout=0.3),
        lambda: a.lease(["only there"], timeout=0.3),
        lambda: a.wait(["only there"], timeout=0.3),
        lambda: a.namespace("other").invalidate(timeout=0.3),
        lambda: a.keys(timeout=0.3),
        lambda: a.flush(timeout=0.3),
        lambda: tiffin.connect(f"tcp://{cluster.nodes[1].listen}", timeout=0.3),
    ):
        started = time.monotonic()
        with pytest.raises((tiffin.Unavailable, tiffin.Timeout)):
            call()
        assert time.monotonic() - started < 1.3
    assert a.get_many(KEYS) == VALUES
    assert blocks.load(a, 1) == 0
    assert sorted(node.health for node in a.nodes()) == ["ok", "ok", "unreachable"]
    cluster.nodes[1].resume()
    assert a.get("only there") == b"v"


def test_a_node_paused_past_its_lease_never_serves_what_was_replaced(cluster):
    a, b, _ = cluster.start(3)
    b.put_many(["replaced", "removed", "untouched"], [b"old"] * 3)
    cluster.nodes[1].pause()
    assert a.put("replaced", b"new", overwrite=True)
    a.remove("removed")
    # A local client reads shared memory without asking the node, so it checks the lease itself.
    with pytest.raises(tiffin.Timeout):
        b.get("replaced", timeout=0.2)
    cluster.nodes[1].resume()
    assert b.get_many(["replaced", "removed", "untouched"]) == [b"new", None, b"old"]


@pytest.mark.parametrize("was_removed", [False, True])
def test_a_restarted_node_serves_its_disk_again(cluster, was_removed):
    a, b, _ = cluster.start(3, "--liveness", LIVENESS if was_removed else 60, disk="64MiB")
    b.put_many(KEYS, VALUES)
    blocks.save(b, 1)
    blocks.save(b.namespace("retired"), 2)
    b.flush()
    cluster.nodes[1].kill()
    assert blocks.load(a, 1) == 0
    expected = list(VALUES)
    if was_removed:
        cluster.wait_until_healthy(0, 2)
        a.remove_many(KEYS[:20])
        a.put_many(KEYS[20:40], [b"new"] * 20)
        a.remove_many(KEYS[30:40])
        a.namespace("retired").invalidate()
        expected[:40] = [None] * 20 + [b"new"] * 10 + [None] * 10
    else:
        with pytest.raises(tiffin.Unavailable):
            a.remove(KEYS[0], timeout=0.3)
    for _ in range(2):
        cluster.nodes[1].start()
        assert b.get_many(KEYS) == a.get_many(KEYS) == expected
        assert eventually(lambda: blocks.load(a, 1) == 8)
        assert blocks.load(b.namespace("retired"), 2) == (0 if was_removed else 8)
        cluster.nodes[1].kill()


def test_a_node_that_rejoins_with_its_replicas_leaves_no_surplus(cluster):
    a, _, _ = cluster.start(3, disk="64MiB")
    a.put_many(KEYS, VALUES, pin=Pin.HARD, replicas=2)
    cluster.nodes[0].stop()
    assert eventually(lambda: cluster.counts("objects", 1, 2) == [60, 60])
    cluster.nodes[0].start()
    assert eventually(lambda: sum(cluster.counts()) == 120)
    assert a.get_many(KEYS) == VALUES


def test_a_whole_cluster_restarts_with_its_cache(cluster):
    a, b, _ = cluster.start(3, disk="64MiB")
    a.put_many(KEYS, VALUES)
    blocks.save(a, 1)
    for step in (Node.stop, Node.start):
        for node in cluster.nodes:
            step(node)
    assert (b.get_many(KEYS), blocks.load(b, 1)) == (VALUES, 8)


def test_a_disk_that_lost_its_headers_does_not_join_as_new(cluster):
    a, b = cluster.start(2, disk="64MiB")
    b.put("removed", b"v")
    blocks.save(b.namespace("invalidated"), 1)
    node = cluster.nodes[1]
    node.stop()
    assert eventually(lambda: len(a.nodes()) == 1)
    a.remove("removed")
    a.namespace("invalidated").invalidate()
    for name in ("tiffin.records", "tiffin.payloads"):
        with (cluster.folder / "disk-1" / name).open("r+b") as file:
            file.seek(16)
            file.write(b"damage" * 680)
    command = [PROGRAM, "serve", "--socket", node.address, *map(str, node.flags)]
    refused = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert "has lost its header" in refused.stderr
    subprocess.run([PROGRAM, "disk", "accept", cluster.folder / "disk-1"], check=True)
    node.start()
    assert (a.get("removed"), blocks.load(a.namespace("invalidated"), 1)) == (None, 0)


def test_a_disk_that_ran_outside_the_cluster_brings_back_blocks_only(cluster):
    a, b = cluster.start(2, disk="64MiB")
    b.put("key", b"v")
    blocks.save(b, 1)
    cluster.nodes[1].stop()
    subprocess.run([PROGRAM, "disk", "detach", cluster.folder / "disk-1"], check=True)
    standalone = Node(
        cluster.folder / "standalone", "--disk", cluster.folder / "disk-1", "--disk-size", "64MiB"
    )
    with standalone, tiffin.connect(standalone.address) as store:
        assert store.put("key", b"unseen", overwrite=True)
        standalone.stop()
    cluster.nodes[1].start()
    assert (a.get("key"), blocks.load(a, 1)) == (None, 8)


@pytest.mark.parametrize("wiped", [False, True])
def test_the_data_path_works_through_an_etcd_outage(cluster, wiped):
    a, b, c = cluster.start(3)
    a.put_many(KEYS, VALUES)
    blocks.save(a, 1)
    cluster.etcd.kill()
    counter = itertools.count()

    def work():
        value = str(next(counter)).encode()
        assert b.put("counter", value, overwrite=True, replicas=2)
        assert (c.get("counter"), c.get_many(KEYS)) == (value, VALUES)
        time.sleep(0.05)

    with running(work):
        time.sleep(1.5 * LIVENESS)
        assert {node.health for node in a.nodes()} == {"no-etcd"}
        if wiped:
            cluster.etcd.wipe()
        cluster.etcd.start()
        cluster.wait_until_healthy()
        d = cluster.add()
        cluster.wait_until_healthy()
    assert (d.get_many(KEYS), blocks.load(d, 1)) == (VALUES, 8)


def test_the_loss_of_a_million_keys_removes_no_healthy_node(cluster):
    log = cluster.folder / "log"
    with log.open("w") as stderr:
        a, b, c = cluster.start(3, "--liveness", 5, memory="128MiB", stderr=stderr)
    for start in range(0, 1 << 20, 1 << 16):
        keys = [b"lost-%d" % number for number in range(start, start + (1 << 16))]
        assert all(c.put_many(keys, [b"v"] * len(keys)))
    a.put_many(KEYS, VALUES)

    def read():
        assert b.get_many(KEYS[:10], timeout=5) == VALUES[:10]

    with running(read):
        cluster.nodes[2].kill()
        cluster.wait_until_healthy(0, 1)
    assert b.get(b"lost-5") is None
    departures = [
        line for line in log.read_text().splitlines() if "left" in line or "rejoined" in line
    ]
    assert [line.split()[2] for line in departures] == [cluster.nodes[2].listen] * 2
    assert all("has left" in line for line in departures)
