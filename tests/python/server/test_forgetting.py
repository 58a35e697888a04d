"""Tests removal by salt, by enclosing namespace and by age."""

import random
import subprocess
import time

import pytest

import blocks
import tiffin
from processes import PROGRAM, Node, eventually


def command(node, *arguments):
    done = subprocess.run(
        [PROGRAM, *arguments, "--socket", node.address], capture_output=True, text=True, check=True
    )
    return done.stdout + done.stderr


def is_on_disk(folder, number):
    """Whether the files have a part of any block of the prompt, or of a small value."""
    data = random.Random(number).randbytes(8 * blocks.PAGE_BYTES)
    samples = [data[at : at + 32] for at in range(0, len(data), blocks.PAGE_BYTES // 2)]
    contents = b"".join(path.read_bytes() for path in folder.glob("disk*/*") if path.is_file())
    return any(sample in contents for sample in samples)


def save(store, number):
    blocks.save(store, number)
    store.put(f"small-{number}", random.Random(number).randbytes(100), pin=tiffin.Pin.HARD)


def test_a_salt_is_removed_from_every_namespace_and_its_bytes_from_the_disk(folder):
    flags = ("--memory", "8MiB", "--disk", folder / "disk", "--disk-size", "16MiB")
    with Node(folder / "s", *flags) as node:
        store = tiffin.connect(node.address, timeout=30)
        one, two = store.namespace("one/model"), store.namespace("two")
        gone = [one.salted("customer"), two.salted("customer"), store.salted("customer")]
        kept = [one.salted("other"), one]
        for number, scoped in enumerate(gone + kept):
            save(scoped, number)
        store.flush()
        # What was removed earlier must not stay readable either.
        assert all(gone[1].blocks().remove_many(gone[1].blocks().keys()))
        assert is_on_disk(folder, 0)
        assert command(node, "forget", "--salt", "customer") == "removed 19 objects\n"
        node.kill()
        assert [is_on_disk(folder, number) for number in range(5)] == [False] * 3 + [True] * 2
        node.start()
        store.keys()
        assert [blocks.load(scoped, at) for at, scoped in enumerate(gone + kept)] == [0, 0, 0, 8, 8]
        save(gone[0], 7)
        assert blocks.load(gone[0], 7) == 8
        with pytest.raises(tiffin.InvalidArgument, match="salt"):
            store.forget("")


@pytest.mark.parametrize("how", ["stop", "kill"])
def test_a_node_that_was_away_forgets_too(folder, cluster, how):
    here, away = (store.namespace("team/model") for store in cluster.start(2, disk="16MiB"))
    for number, scoped in enumerate((here.salted("customer"), away.salted("customer"), away)):
        save(scoped, number)
    away.flush()
    getattr(cluster.nodes[1], how)()
    cluster.wait_until_healthy(0)
    assert f"{cluster.nodes[1].listen} is offline" in command(
        cluster.nodes[0], "forget", "--salt", "customer"
    )
    assert is_on_disk(folder, 1)
    cluster.nodes[1].start()
    assert blocks.load(away.salted("customer"), 1) == 0
    cluster.wait_until_healthy()
    assert eventually(lambda: not is_on_disk(folder, 0) and not is_on_disk(folder, 1))
    assert (here.salted("customer").keys(), blocks.load(here.salted("customer"), 1)) == ([], 0)
    assert (blocks.load(here, 2), cluster.counts("hidden_objects")) == (8, [0, 0])


def test_the_commands_cover_the_namespaces_within_one_on_all_nodes(cluster):
    first, second = cluster.start(2)
    node = cluster.nodes[0]
    for store, name in ((first, "team"), (second, "team/a/b"), (second, "teams"), (first, "")):
        blocks.save(store.namespace(name), 1)
    blocks.save(second.namespace("team/a").salted("customer"), 1)
    assert "--namespace" in command(node, "ls")
    lines = command(node, "ls", "--blocks", "--namespace", "team").splitlines()
    assert (len(lines), sum(line.endswith(" in team/a/b") for line in lines)) == (24, 8)
    assert {"team/a", "teams"} <= set(command(node, "namespaces").split())
    command(node, "rm", "--blocks", "--namespace", "team", lines[0].split()[2])
    assert command(node, "rm", "--all", "--namespace", "team") == "removed 23 objects\n"
    assert command(node, "rm", "--all") == "removed 8 objects\n"
    assert cluster.counts() == [0, 8]


def test_values_expire_by_the_time_of_their_put_on_any_node_and_across_a_restart(cluster):
    stores = cluster.start(2, "--max-age", "team=4s", disk="16MiB")
    first, second = (store.namespace("team/model") for store in stores)
    started = time.monotonic()
    blocks.save(first, 1, pin=tiffin.Pin.SOFT, replicas=2)
    first.put("pinned", b"value", pin=tiffin.Pin.HARD)
    stores[0].namespace("teams").put("other", b"value")
    stored = time.monotonic()
    cluster.nodes[1].stop()
    assert eventually(lambda: blocks.load(first, 1) == 0)
    assert time.monotonic() > started + 2
    time.sleep(max(0, stored + 5 - time.monotonic()))
    cluster.nodes[1].start()
    second.keys()
    assert blocks.load(second, 1) == 0
    assert first.get("pinned") == stores[0].namespace("teams").get("other") == b"value"
    assert cluster.counts("expired_objects", 0) == [8]


def test_an_embedded_store_has_maximum_ages():
    with tiffin.open(memory="4MiB", max_ages={"team": 1}) as store:
        store.namespace("team").put("key", b"value")
        assert eventually(lambda: not store.namespace("team").exists("key"))
    with pytest.raises(tiffin.InvalidArgument, match="age"):
        tiffin.open(memory="4MiB", max_ages={"team": 0})
