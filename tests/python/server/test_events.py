"""Tests the event stream through Python, the command line and HTTP."""

import json
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import blocks
import tiffin
from processes import PROGRAM, Node, eventually
from services import Service


def drain(store, cursor, **options):
    events = []
    while (batch := store.events(cursor, **options)).cursor != cursor:
        events += batch.events
        cursor = batch.cursor
    return events, cursor


def test_each_change_of_a_tier_is_one_numbered_event(folder):
    with tiffin.open(memory="8MiB", disk=folder, disk_size="32MiB") as store:
        store.put("before", b"value")
        store.flush()
        cursor = store.events().cursor
        namespace = store.namespace("space")
        namespace.put("key", b"value")
        namespace.demote(["key"])
        namespace.get("key")
        namespace.put("key", b"longer value", overwrite=True)
        store.flush()
        namespace.invalidate()
        store.remove("before")
        events, cursor = drain(store, cursor)
        assert [(event.type, event.tier, event.reason, event.size) for event in events] == [
            ("stored", "memory", "put", 5),
            ("stored", "disk", "written", 5),
            ("removed", "memory", "demoted", 5),
            ("stored", "memory", "loaded", 5),
            ("removed", "memory", "replaced", 5),
            ("removed", "disk", "replaced", 5),
            ("stored", "memory", "put", 12),
            ("stored", "disk", "written", 12),
            ("cleared", "", "invalidated", 0),
            ("removed", "memory", "removed", 5),
            ("removed", "disk", "removed", 5),
        ]
        assert [event.sequence for event in events] == list(range(3, 14))
        assert [event.namespace for event in events] == [b"space"] * 9 + [b""] * 2

        blocks.save(store, 1, 2)
        first, second = blocks.prompt(1, 2).keys()
        stored = [event for event in drain(store, cursor)[0] if event.tier == "memory"]
        assert [(event.is_block, event.key, event.parent) for event in stored] == [
            (True, first, b""),
            (True, second, first),
        ]


def test_a_wait_ends_with_a_change_or_a_timeout(store):
    began = time.monotonic()
    batch = store.events(wait=0.3, timeout=0.2)
    assert (batch.events, time.monotonic() - began >= 0.3) == ([], True)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(store.events, batch.cursor, wait=60)
        assert eventually(lambda: store.stats()["waiting_subscribers"] == 1)
        store.put("key", b"value")
        assert [event.key for event in waiting.result(20).events] == [b"key"]


@pytest.mark.parametrize(
    "arguments", [{"cursor": "12"}, {"cursor": None}, {"wait": 61}, {"wait": -1}], ids=str
)
def test_bad_arguments_are_refused(store, arguments):
    with pytest.raises(tiffin.InvalidArgument, match=next(iter(arguments))):
        store.events(**arguments)


def private_memory(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("RssAnon:")[2].split()[0]) * 1024


def test_a_stalled_subscriber_costs_nothing_and_then_sees_the_gap(node):
    keys = [f"{number:0200}" for number in range(1000)]

    def churn(store, rounds):
        for _ in range(rounds):
            assert store.put_many(keys, [b"value"] * 1000, overwrite=True) == [True] * 1000

    command = [PROGRAM, "events", "--socket", node.address, "--resync"]
    with (
        subprocess.Popen(command, stdout=subprocess.PIPE) as subscriber,
        tiffin.connect(node.address, timeout=30) as store,
    ):
        try:
            lines = map(json.loads, subscriber.stdout)
            assert [next(lines)["type"] for _ in range(2)] == ["synced", "cursor"]
            assert eventually(lambda: store.stats()["waiting_subscribers"] == 1)
            subscriber.send_signal(signal.SIGSTOP)
            churn(store, 50)
            before = private_memory(node.process)
            churn(store, 200)  # These events would take 100 MB.
            assert private_memory(node.process) - before < 4 << 20
            assert 15 << 20 < store.stats()["event_ring_bytes"] <= 16 << 20

            subscriber.send_signal(signal.SIGCONT)
            read = 0
            while (line := next(lines))["type"] != "gap":
                read += "sequence" in line
            assert line["reason"] == "overrun"
            assert read + line["missed"] == line["sequence"] == store.stats()["events"] == 499_000
            listed = []
            while (line := next(lines))["type"] != "synced":
                listed += [line["key"]] if line["type"] == "stored" else []
            assert sorted(listed) == keys
            assert store.stats()["event_gaps"] == 1

            node.kill()
            node.start()
            assert next(line for line in lines if line["type"] == "gap")["reason"] == "restart"
        finally:
            subscriber.kill()


def test_without_resync_the_stream_continues_from_the_oldest_event(store):
    cursor = store.events().cursor
    keys = [f"{number:01000}" for number in range(20_000)]
    store.put_many(keys, [b"value"] * len(keys))
    gap, *rest = drain(store, cursor)[0]
    assert (gap.type, gap.reason) == ("gap", "overrun")
    assert [event.key.decode() for event in rest] == keys[gap.missed :]
    assert [event.sequence for event in rest] == list(range(gap.sequence + 1, 20_001))


def test_a_restart_is_a_gap_and_the_listing_has_what_the_disk_kept(folder):
    with Node(
        folder / "socket", "--disk", folder, "--disk-size", "8MiB", "--memory", "8MiB"
    ) as node:
        with tiffin.connect(node.address) as store:
            store.put("key", b"value")
            cursor = store.events().cursor
        node.stop()
        node.start()
        command = [PROGRAM, "events", "--socket", node.address, "--once", "--resync"]
        printed = subprocess.check_output([*command, "--cursor", cursor]).splitlines()
    gap, stored, synced, position = map(json.loads, printed)
    assert (gap["type"], gap["reason"], synced["type"]) == ("gap", "restart", "synced")
    assert (stored["key"], stored["tier"], stored["reason"]) == ("key", "disk", "listed")
    assert position["cursor"].split("-")[0] != cursor.split("-")[0]


def test_a_change_that_another_node_makes_wakes_the_subscriber(cluster):
    a, b = cluster.start(2)
    a.put("key", b"value")
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(a.events, wait=60)
        assert eventually(lambda: a.stats()["waiting_subscribers"] == 1)
        b.remove("key")
        assert [(event.type, event.key) for event in waiting.result(20).events] == [
            ("removed", b"key")
        ]


def test_events_and_status_over_http(folder):
    with Service(folder) as service, tiffin.connect(service.address) as store:
        store.namespace(b"\xff").put(b"a\nb", b"value")
        batch = service.call("GET", "/events?resync=true").expect(200)
        listed, synced = batch["events"]
        assert (listed["namespace"], listed["key"], synced["type"]) == (
            r"\xff",
            r"a\x0ab",
            "synced",
        )

        path = f"/events?wait=60&cursor={batch['cursor']}"
        with ThreadPoolExecutor() as pool:
            waiting = pool.submit(service.call, "GET", path)
            assert eventually(lambda: store.stats()["waiting_subscribers"] == 1)
            blocks.save(store, 1, 2)
            batch = waiting.result(20).expect(200)
        first, second = map(bytes.hex, blocks.prompt(1, 2).keys())
        assert [(event["key"], event.get("parent")) for event in batch["events"]] == [
            (first, None),
            (second, first),
        ]

        with service.open_request("GET", "/events?wait=60"):
            assert eventually(lambda: store.stats()["waiting_subscribers"] == 1)
        assert eventually(lambda: store.stats()["waiting_subscribers"] == 0)
        for query in "wait=61", "wait=soon", "resync=maybe", "cursor=1", "since=1":
            assert "give" in service.call("GET", f"/events?{query}").error_message(400)

        status = service.call("GET", "/status").expect(200)
        assert [entry["name"] for entry in status["namespaces"]] == ["", r"\xff"]
        assert (status["stats"]["objects"], status["nodes"][0]["health"]) == (3, "alone")
