"""Tests that the log and the metrics port show each event of an incident."""

import subprocess
import urllib.error
import urllib.request

import pytest

import tiffin
from clusters import free_port
from processes import PROGRAM, Node, eventually


def fetch(port, path, method="GET"):
    request = urllib.request.Request(f"http://127.0.0.1:{port}{path}", method=method)
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
            return reply.status, reply.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


def test_the_log_says_how_each_peer_was_lost(folder, cluster):
    with (folder / "log").open("w") as log:
        store = cluster.add(stderr=log)
    _, *peers = cluster.start(3)
    peers[2].put("key", b"value")
    _, stopped, killed, paused = cluster.nodes
    stopped.stop()
    killed.kill()
    paused.pause()
    with pytest.raises(tiffin.Error):
        store.remove("key", timeout=0.3)

    def has_line(node, text):
        lines = (folder / "log").read_text().splitlines()
        return any(node.listen in line and text in line for line in lines)

    assert eventually(lambda: has_line(stopped, "has left: it was stopped"))
    assert eventually(lambda: has_line(killed, "has crashed or was killed"))
    assert eventually(lambda: has_line(paused, "has left: it does not answer"))
    assert "a request to another member has failed" in (folder / "log").read_text()


def test_a_corrupt_value_is_logged_without_its_key(folder):
    flags = ("--memory", "4MiB", "--disk", folder / "disk", "--disk-size", "16MiB")
    with (folder / "log").open("w") as log, Node(folder / "s", *flags, stderr=log) as node:
        store = tiffin.connect(node.address)
        store.put("secret", b"v" * 65536)
        assert store.demote(["secret"]) == [True]
        payloads = folder / "disk" / "tiffin.payloads"
        with payloads.open("r+b") as file:
            file.seek(payloads.read_bytes().index(b"v" * 4096))
            file.write(b"damage")
        assert store.get("secret") is None
    text = (folder / "log").read_text()
    assert f"warning a value of 64 KiB in '{folder}/disk' is corrupt" in text
    assert "secret" not in text


def test_the_metrics_port_only_reads_and_follows_the_nodes_health(cluster):
    port = free_port()
    store = cluster.add("--metrics", f"127.0.0.1:{port}")
    cluster.start(1)
    store.put("key", b"value")
    status, text = fetch(port, "/metrics")
    assert (status, "\ntiffin_objects 1\n" in text) == (200, True)
    assert eventually(lambda: fetch(port, "/ready") == (200, "ok\n"))
    for path in ("/events", "/status", "/documents", "/"):
        assert fetch(port, path)[0] == 404
    assert fetch(port, "/metrics", "DELETE")[0] == 405
    drain = [PROGRAM, "drain", "--socket", store.address]
    subprocess.run(drain, check=True)
    assert fetch(port, "/ready") == (503, "draining\n")
    subprocess.run([*drain, "--cancel"], check=True)
    cluster.etcd.kill()
    assert eventually(lambda: fetch(port, "/ready") == (503, "no-etcd\n"))
    assert fetch(port, "/health") == (200, "ok\n")
