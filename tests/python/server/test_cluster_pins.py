"""Tests that hard pins survive failed starts, offline nodes, moves, stops and data loss in etcd."""

import contextlib
import json
import subprocess
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import blocks
import tiffin
from processes import PROGRAM, Node, eventually
from tiffin import Pin

KEYS = [f"key-{number}" for number in range(100)]
VALUES = [key.encode() * 3 for key in KEYS]
SHORT_LEASE = ("--liveness", 2)


def run(*arguments):
    return subprocess.run(
        [PROGRAM, *map(str, arguments)], capture_output=True, text=True, timeout=60
    )


def run_hidden(node, *arguments):
    return run("hidden", *arguments, "--socket", node.address)


def hidden_keys(node):
    return sorted(line.split()[-1] for line in run_hidden(node, "list").stdout.splitlines())


def start_error(node, *flags):
    done = run("serve", "--socket", node.address, *node.flags, *flags)
    assert done.returncode != 0
    return done.stderr


def start_once_with(node, *flags):
    usual = node.flags
    node.flags += flags
    node.start()
    node.flags = usual


def exit_status(node):
    node.process.terminate()
    return node.process.wait()


def records(cluster, number=0):
    return (cluster.folder / f"disk-{number}" / "tiffin.records").read_bytes()


def wipe_etcd(cluster):
    cluster.etcd.kill()
    cluster.etcd.wipe()
    cluster.etcd.start()


def test_starts_that_fail_change_nothing(cluster):
    store = cluster.add(disk="8MiB")
    (node,) = cluster.nodes
    store.put_many(KEYS, VALUES, Pin.HARD)
    node.stop()
    before = records(cluster)
    assert "None was lost" in start_error(node, "--max-objects", 64)
    assert "belong to the cluster 'default', not 'defualt'" in start_error(
        node, "--cluster", "defualt"
    )
    cluster.etcd.back_up()
    wipe_etcd(cluster)
    assert "has no record of them" in start_error(node)
    cluster.etcd.restore(token="another")
    assert "--force-join keep" in start_error(node)
    assert records(cluster) == before
    cluster.etcd.restore()
    node.start()
    assert store.get_many(KEYS) == VALUES


def test_force_join_keep_serves_all_after_etcd_was_rebuilt(cluster):
    store = cluster.add(disk="8MiB")
    store.put_many(KEYS, VALUES)
    blocks.save(store, 1)
    cluster.nodes[0].stop()
    wipe_etcd(cluster)
    start_once_with(cluster.nodes[0], "--force-join", "keep")
    assert (store.get_many(KEYS), blocks.load(store, 1)) == (VALUES, 8)


def test_hidden_pins_survive_restarts_until_an_operator_resolves_them(cluster):
    store = cluster.add(disk="8MiB")
    (node,) = cluster.nodes
    store.put_many(KEYS[:4], VALUES[:4], Pin.HARD)
    store.namespace("other").put("elsewhere", b"v", Pin.HARD)
    store.put("unpinned", b"v")
    node.stop()
    node.flags += ("--cluster", "second")
    start_once_with(node, "--force-join", "hide")
    assert (store.get_many([*KEYS[:4], "unpinned"]), store.keys()) == ([None] * 5, [])
    store.put(KEYS[0], b"new", Pin.HARD)
    store.flush()
    node.kill()
    node.start()
    assert hidden_keys(node) == ["elsewhere", *KEYS[:4]]
    assert store.stats()["hidden_objects"] == 5

    assert "either keys or --all" in run_hidden(node, "discard").stderr
    assert "'elsewhere' is not hidden" in run_hidden(node, "discard", KEYS[1], "elsewhere").stderr
    assert run_hidden(node, "discard", KEYS[1]).stdout == "discarded 1 objects\n"
    assert run_hidden(node, "restore", KEYS[2]).stdout == "restored 1 objects\n"
    assert store.get_many(KEYS[:4]) == [b"new", None, VALUES[2], None]
    rest = run_hidden(node, "restore", "--all")
    assert (rest.returncode, "1 objects stay hidden" in rest.stderr) == (1, True)
    node.stop()
    node.start()
    assert store.get_many(KEYS[:4]) == [b"new", None, *VALUES[2:4]]
    assert (store.namespace("other").get("elsewhere"), hidden_keys(node)) == (b"v", KEYS[:1])


@pytest.mark.parametrize("writer", ["keeps running", "stops", "flushes and dies", "dies"])
def test_a_staggered_restart_serves_what_nobody_wrote_meanwhile(cluster, writer):
    a, b = cluster.start(2, *SHORT_LEASE, disk="8MiB")
    first, second = cluster.nodes
    b.put_many(KEYS, VALUES, Pin.HARD)
    b.put("unpinned", b"v")
    for step in (second.stop, first.stop, first.start):
        step()
    unrelated = [
        f"unrelated-{number}" for number in range(9000 if writer == "keeps running" else 10)
    ]
    a.put_many(unrelated, [b"x"] * len(unrelated))
    a.remove(KEYS[0])
    a.put(KEYS[1], b"replaced", overwrite=True)
    a.put(KEYS[2], b"put without overwrite")
    a.remove(KEYS[2] + "-absent")
    if writer == "flushes and dies":
        a.flush()
    if writer != "keeps running":
        (first.stop if writer == "stops" else first.kill)()
        first.start()
    second.start()
    cluster.wait_until_healthy()
    assert set(b.get_many(KEYS[:3])).isdisjoint(VALUES)
    if writer == "dies":
        assert (b.get_many(KEYS[3:]), hidden_keys(second)) == ([None] * 97, sorted(KEYS))
        assert run_hidden(second, "restore", *KEYS[3:]).returncode == 0
    else:
        assert (a.get("unpinned"), hidden_keys(second)) == (b"v", KEYS[2:3])
    assert a.get_many(KEYS[3:]) == VALUES[3:]


def test_a_disk_that_joins_hides_the_hard_pins_whose_keys_the_cluster_has(cluster):
    with tiffin.open("8MiB", cluster.folder / "disk-1", "8MiB") as standalone:
        standalone.put_many(["both", "own"], [b"from the disk"] * 2, Pin.HARD)
    a = cluster.add()
    a.put("both", b"from the cluster")
    b = cluster.add(disk="8MiB")
    assert eventually(lambda: b.stats()["hidden_objects"] == 1)
    assert b.get_many(["both", "own"]) == [b"from the cluster", b"from the disk"]


def test_a_new_replica_never_overwrites_a_hard_pin_that_could_not_be_hidden_yet(cluster):
    with tiffin.open("8MiB", cluster.folder / "disk-3", "8MiB") as alone:
        alone.put("both", b"from the disk", Pin.HARD)
    a, _, _ = cluster.start(3, disk="8MiB")
    cluster.nodes[2].stop()
    cluster.wait_until_healthy(0, 1)
    a.put("both", b"from the cluster", replicas=2)
    cluster.nodes[1].stop()
    cluster.nodes[0].stop()
    # For a fifth of this timeout, the node may not record writes that the offline nodes miss.
    flags = list(cluster.nodes[0].flags)
    flags[flags.index("--liveness") + 1] = 30
    cluster.nodes[0].flags = flags
    cluster.nodes[0].start()
    c = cluster.add(disk="8MiB")
    assert eventually(lambda: c.stats()["hidden_objects"] == 1)
    assert c.get("both") == b"from the cluster"


def test_a_node_record_in_the_first_releases_format_is_honoured(cluster):
    a, b = cluster.start(2, disk="8MiB")
    b.put_many(KEYS, VALUES, Pin.HARD)
    cluster.nodes[1].stop()
    cluster.wait_until_healthy(0)
    a.remove(KEYS[0])
    # Rewrite the record as the first release does, without the list of writers.
    lines = cluster.etcd.control("get", "--prefix", "/tiffin/default/notes/").splitlines()
    for key, record in zip(lines[::2], map(json.loads, lines[1::2]), strict=True):
        known = ("run", "incarnation", "stale_names", "void_names", "void_all", "void_spaces")
        if record["writers"]:
            cluster.etcd.control("put", key, json.dumps({name: record[name] for name in known}))
    cluster.nodes[1].start()
    assert (a.get_many(KEYS), hidden_keys(cluster.nodes[1])) == ([None, *VALUES[1:]], KEYS[:1])


def test_running_nodes_keep_all_when_etcd_returns_empty_and_one_was_silent(cluster):
    a, b, c = cluster.start(3, *SHORT_LEASE)
    a.put_many(KEYS, VALUES)
    blocks.save(a, 1)
    c.put_many(["removed", "kept"], [b"v", b"v"], Pin.HARD)
    cluster.nodes[2].pause()
    cluster.etcd.kill()
    assert eventually(lambda: cluster.counts("cluster_health", 0, 1) == ["fenced"] * 2)
    wipe_etcd(cluster)
    cluster.wait_until_healthy(0, 1)
    assert (b.get_many(KEYS), blocks.load(b, 1)) == (VALUES, 8)
    a.remove("removed")
    cluster.nodes[2].resume()
    cluster.wait_until_healthy()
    assert c.get_many(["removed", "kept"]) == [None, b"v"]


def test_a_rollback_of_etcd_brings_no_removed_value_back(cluster):
    a, b = cluster.start(2, *SHORT_LEASE, disk="8MiB")
    a.put("on a", b"v")
    b.put_many(KEYS[:2], VALUES[:2], Pin.HARD)
    cluster.etcd.back_up()
    cluster.nodes[1].stop()
    cluster.wait_until_healthy(0)
    a.remove(KEYS[0])
    cluster.etcd.restore()
    cluster.nodes[1].start()
    assert b.get(KEYS[0]) is None
    cluster.wait_until_healthy()
    assert (b.get("on a"), hidden_keys(cluster.nodes[1])) == (b"v", KEYS[:2])


def test_a_rollback_is_noticed_after_later_writes_have_reused_the_lost_revisions(cluster):
    a, b = cluster.start(2, "--liveness", 30, disk="8MiB")
    b.put_many(KEYS[:2], VALUES[:2], Pin.HARD)
    cluster.nodes[1].stop()
    cluster.wait_until_healthy(0)
    cluster.etcd.back_up()
    a.remove(KEYS[0])
    cluster.nodes[0].pause()
    cluster.etcd.restore()
    for number in range(10):
        cluster.etcd.control("put", "another program's", number)

    def resume_once_both_are_registered():
        members = ("get", "--prefix", "--keys-only", "/tiffin/default/members/")
        eventually(lambda: len(cluster.etcd.control(*members).split()) == 2)
        cluster.nodes[0].resume()

    with ThreadPoolExecutor() as pool:
        pool.submit(resume_once_both_are_registered)
        cluster.nodes[1].start()
    assert b.get(KEYS[0]) is None
    cluster.wait_until_healthy()
    assert hidden_keys(cluster.nodes[1]) == KEYS[:2]


def test_without_etcd_only_a_stop_notice_proves_that_a_member_has_stopped(cluster):
    a, _, _ = cluster.start(3, *SHORT_LEASE)
    a.put("key", b"v")
    cluster.etcd.kill()
    cluster.nodes[2].stop()
    time.sleep(2)
    assert a.put_many(KEYS, VALUES) == [True] * len(KEYS)
    # Its host now refuses connections, as a firewall in front of a running node would.
    cluster.nodes[1].kill()
    assert eventually(lambda: a.stats()["cluster_health"] == "fenced")
    cluster.etcd.start()
    assert a.get("key") == b"v"


@contextlib.contextmanager
def etcd_proxy(etcd, on_full_read):
    """Proxies etcd, and calls `on_full_read` before each read of the whole membership."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            if b"range_end" in body and b"limit" not in body:
                on_full_read()
            with contextlib.suppress(OSError):
                response = urllib.request.urlopen(etcd.url + self.path, body).read()
                self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + response)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def test_the_membership_is_read_only_on_change_and_never_delays_lease_renewal(cluster, folder):
    reads, unblocked = [], threading.Event()
    unblocked.set()
    with (
        etcd_proxy(cluster.etcd, lambda: (reads.append(1), unblocked.wait())) as url,
        Node(folder / "slow", "--memory", "8MiB", "--etcd", url, *SHORT_LEASE) as node,
        tiffin.connect(node.address) as store,
    ):
        store.put("key", b"v")
        reads.clear()
        for number in range(5):
            cluster.etcd.control("put", "another program's", number)
            time.sleep(0.2)
        assert reads == []

        unblocked.clear()
        try:
            cluster.etcd.control("put", "/tiffin/default/changed", "{}")
            assert eventually(lambda: reads)
            for _ in range(25):
                assert store.stats()["cluster_health"] == "ok"
                time.sleep(0.1)
        finally:
            unblocked.set()


def test_a_value_on_disk_moves_only_to_a_disk_that_has_synced_it(cluster):
    a, _ = cluster.add(disk="8MiB"), cluster.add()
    cluster.wait_until_healthy()
    a.put_many(KEYS, VALUES, Pin.HARD, replicas=2)
    stuck = run("drain", "--patience", 0, "--socket", cluster.nodes[0].address)
    assert (stuck.returncode, "no other node with a disk" in stuck.stderr) == (1, True)
    c = cluster.add(disk="8MiB")
    # The node continues to drain by itself. Nothing calls flush.
    assert eventually(lambda: a.stats()["objects"] == 0)
    for node in cluster.nodes:
        node.kill()
    cluster.nodes[2].start()
    assert c.get_many(KEYS) == VALUES


def test_a_stop_hands_hard_pins_over_or_fails(cluster):
    with (cluster.folder / "log").open("w") as log:
        a, b = cluster.start(2, stderr=log)
    a.put_many(KEYS, VALUES, Pin.HARD)
    a.put("unpinned", b"v")
    with b.lease(KEYS[:1]):
        cluster.nodes[0].stop()
    assert (b.get_many(KEYS), b.get("unpinned")) == (VALUES, None)
    assert exit_status(cluster.nodes[1]) == 1
    assert "100 hard-pinned objects are lost" in (cluster.folder / "log").read_text()


def test_a_stop_hands_over_the_hard_pins_that_the_disk_has_no_space_for(cluster):
    a, b = cluster.add(disk="4MiB"), cluster.add()
    cluster.wait_until_healthy()
    values = [bytes([number]) * (1 << 20) for number in range(6)]
    a.put_many(KEYS[:6], values, Pin.HARD)
    cluster.nodes[0].stop()
    cluster.nodes[0].start()
    assert b.get_many(KEYS[:6]) == values


@pytest.mark.parametrize(("pin", "status"), [(Pin.SOFT, 0), (Pin.HARD, 1)])
def test_a_standalone_node_without_a_disk_reports_when_its_stop_loses_hard_pins(
    folder, pin, status
):
    with Node(folder / "socket", "--memory", "8MiB") as node, tiffin.connect(node.address) as store:
        store.put("key", b"v", pin)
        store.namespace("gone").put("key", b"v", Pin.HARD)
        store.namespace("gone").invalidate()
        assert exit_status(node) == status
    # An embedded store without a disk is expected to lose its values, so closing it is no error.
    with tiffin.open("8MiB", socket=folder / "embedded") as store:
        store.put("key", b"v", pin)
