"""Tests retaining prefixes under names, and what a lease says about its hit."""

import subprocess

import pytest

import blocks
import tiffin
from processes import PROGRAM, Node, eventually
from tiffin import kv


def pinned(*stores):
    return sum(store.stats()["soft_pinned_objects"] for store in stores)


def command(node, *arguments):
    arguments = [PROGRAM, *arguments, "--socket", node.address]
    done = subprocess.run(arguments, capture_output=True, text=True)
    return done.stdout + done.stderr


def test_a_retained_prefix_outlasts_other_traffic_until_its_release():
    def flood(first):
        for number in range(first, first + 100):
            blocks.save(store, number)
            blocks.load(store, number)

    with tiffin.open(memory="2MiB") as store:
        cache = kv.Cache(store)
        assert cache.retain(blocks.prompt(1), "system", 600) == 0
        blocks.save(store, 1)
        assert cache.retain(blocks.prompt(1, 20), "system", 600) == 8 * blocks.TOKENS
        flood(100)
        assert kv.Cache(store).match(blocks.prompt(1)) == 8 * blocks.TOKENS
        assert (cache.release("system"), cache.release("system")) == (True, False)
        flood(200)
        assert blocks.load(store, 1) == 0


@pytest.mark.parametrize("remove", [False, True])
def test_a_release_on_another_node_spares_what_another_name_retains(cluster, remove):
    first, second = cluster.start(2)
    blocks.save(first, 1, 8)
    kv.Cache(first).retain(blocks.prompt(1, 3), "system", 600)
    kv.Cache(second).retain(blocks.prompt(1, 8), "session", 900)
    first.blocks().pin_many(blocks.prompt(1).keys()[:1], tiffin.Pin.HARD)
    assert pinned(first, second) == 7 + 2
    assert kv.Cache(first).release("session", remove=remove)
    assert (pinned(first, second), blocks.load(second, 1)) == (2 + 1, 3 if remove else 8)
    assert cluster.counts("hard_pinned_objects") == [1, 0]


def test_a_short_retention_expires_and_never_shortens_a_longer_one():
    with tiffin.open(memory="2MiB") as store:
        blocks.save(store, 1)
        kv.Cache(store).retain(blocks.prompt(1, 3), "long", 600)
        kv.Cache(store).retain(blocks.prompt(1, 3), "long", 0.01)
        kv.Cache(store).retain(blocks.prompt(1, 8), "short", 0.05)
        assert eventually(lambda: pinned(store) <= 3 + 1)
        assert (pinned(store), kv.Cache(store).release("short")) == (3 + 1, False)


def test_retention_stays_within_the_quota_and_half_of_the_node():
    with tiffin.open(memory="4MiB", quotas={"team": "512KiB"}) as store:
        team = store.namespace("team/model")
        for number in range(10):
            blocks.save(team, number)
            kv.Cache(team).retain(blocks.prompt(number), str(number), 600)
        assert 256 << 10 < store.stats()["soft_pinned_bytes"] <= 512 << 10
        blocks.save(store, 1, 130)
        kv.Cache(store).retain(blocks.prompt(1, 130), "large", 600)
        with pytest.raises(tiffin.StoreFull, match="release"):
            kv.Cache(store).retain(blocks.prompt(1), "more", 600)


def test_the_commands_list_prefetch_and_release_after_a_restart(folder):
    flags = ("--memory", "8MiB", "--disk", folder / "disk", "--disk-size", "16MiB")
    with Node(folder / "s", *flags) as node:
        store = tiffin.connect(node.address)
        for scoped in (store.namespace("a/model"), store.namespace("a/model").salted("customer")):
            blocks.save(scoped, 1)
            kv.Cache(scoped).retain(blocks.prompt(1), "system\n", 3600)
        node.stop()
        node.start()
        rows = command(node, "retained", "--prefetch").splitlines()[1:]
        assert [row.split()[2:8] for row in rows] == [["8", "0", "0", "B", "128", "KiB"]] * 2
        assert eventually(lambda: store.stats()["promotions"] >= 16)
        assert "2 namespaces retain" in command(node, "release", "system\n")
        assert "released" in command(node, "release", "system\n", "--namespace", "a/model")
        assert "released" in command(node, "release", "system\n", "--remove")
        assert "nothing is retained" in command(node, "release", "system\n")
        assert (pinned(store), store.stats()["objects"]) == (0, 8)


def test_a_lease_and_the_namespaces_metrics_give_tiers_and_reasons(cluster):
    first, second = (store.namespace("team/model") for store in cluster.start(2, disk="16MiB"))

    def look_up(store, number):
        with kv.Cache(store).lease(blocks.prompt(number)) as lease:
            return lease.tiers, lease.miss_reason

    blocks.save(first, 1)
    blocks.save(first.salted("customer"), 2, 6)
    assert look_up(second, 1) == ({"remote": 128}, "")
    assert all(first.blocks().demote(blocks.prompt(1).keys()[5:]))
    assert look_up(first, 1) == ({"memory": 80, "disk": 48}, "")
    assert look_up(first.salted("customer"), 2) == ({"memory": 96}, "absent")
    metrics = first.metrics()
    assert 'tiffin_namespace_hit_tokens_total{name="team/model",tier="memory"} 176\n' in metrics
    assert 'tiffin_namespace_missed_tokens_total{name="team/model",reason="absent"} 32\n' in metrics
    assert "91.7%" in command(cluster.nodes[1], "namespaces")


def test_a_lease_tells_a_removal_from_an_eviction():
    with tiffin.open(memory="1MiB", eviction="lru") as store:
        for number in range(9):
            blocks.save(store, number)
        store.blocks().remove(blocks.prompt(8).keys()[4])
        reasons = [kv.Cache(store).lease(blocks.prompt(number)).miss_reason for number in (0, 8)]
        assert reasons == ["evicted", "removed"]
