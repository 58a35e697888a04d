"""Tests the byte quotas of namespaces, in memory and on disk."""

import pytest

import tiffin
from processes import Node, eventually

KIB = 1 << 10
SIZE = 64 * KIB


def value_of(key):
    return key.encode().ljust(SIZE, b".")


def fill(namespace, count, **options):
    keys = [f"key-{number}" for number in range(count)]
    for key in keys:
        namespace.put(key, value_of(key), **options)
    return keys


def present(namespace, keys):
    found = {key: namespace.get(key) for key in keys}
    assert all(value is None or bytes(value) == value_of(key) for key, value in found.items())
    return [key for key, value in found.items() if value is not None]


@pytest.mark.parametrize("eviction", ["adaptive", "lru"])
def test_a_namespace_over_its_quota_evicts_only_its_own_objects(eviction):
    with tiffin.open(memory="4MiB", quotas={"limited": "1MiB"}, eviction=eviction) as store:
        unlimited, limited = store.namespace("unlimited"), store.namespace("limited")
        kept = fill(unlimited, 48)
        written = fill(limited, 160)
        assert present(unlimited, kept) == kept
        assert present(limited, written) == written[-16:]
        assert store.stats()["quota_evictions"] == 144


def test_in_a_full_store_a_namespace_displaces_at_most_its_quota():
    with tiffin.open(memory="4MiB", quotas={"limited": "1MiB"}) as store:
        kept = fill(store.namespace("unlimited"), 64)
        fill(store.namespace("limited"), 160)
        assert len(present(store.namespace("unlimited"), kept)) == 48


def test_a_quota_full_of_hard_pins_rejects_puts_and_keeps_the_pins():
    with tiffin.open(memory="4MiB", quotas={"team": "256KiB"}, timeout=0.2) as store:
        team = store.namespace("team")
        pinned = fill(team, 4, pin=tiffin.Pin.HARD)
        with pytest.raises(tiffin.StoreFull, match="quota"):
            team.put("more", b"x")
        assert present(team, pinned) == pinned
        assert store.put("elsewhere", b"x")
        team.remove(pinned[0])
        assert team.put("more", b"x")


def test_a_value_larger_than_the_quota_evicts_nothing():
    with tiffin.open(memory="4MiB", quotas={"team": "256KiB"}) as store:
        team = store.namespace("team")
        keys = fill(team, 4)
        with pytest.raises(tiffin.InvalidArgument, match="quota"):
            team.put("large", bytes(257 * KIB))
        assert present(team, keys) == keys


def test_a_quota_still_applies_after_an_invalidation():
    with tiffin.open(memory="4MiB", quotas={"team": "256KiB"}) as store:
        team = store.namespace("team")
        fill(team, 4, pin=tiffin.Pin.HARD)
        team.invalidate()
        assert len(present(team, fill(team, 9))) == 4


def test_a_quota_spans_both_tiers_and_a_lower_one_trims_the_disk(folder):
    flags = ["--memory", "1MiB", "--disk", folder / "disk", "--disk-size", "64MiB", "--quota"]
    for quota, objects in [("team=2MiB", 32), ("team=512KiB", 8)]:
        with Node(folder / "socket", *flags, quota) as node, tiffin.connect(node.address) as store:
            team = store.namespace("team")
            if objects == 32:
                keys = []
                for key in (f"key-{number}" for number in range(100)):
                    team.put(key, value_of(key))
                    store.flush()
                    keys.append(key)
            assert len(present(team, keys)) == objects
            node.stop()


@pytest.mark.parametrize(
    "quotas", [{"team": 0}, {"team": "lots"}, ["team"], {str(name): "1MiB" for name in range(257)}]
)
def test_a_bad_quota_is_refused(quotas):
    with pytest.raises(tiffin.InvalidArgument, match=r"quota|not a size"):
        tiffin.open(memory="1MiB", quotas=quotas)


def test_a_quota_covers_the_namespaces_within_it_beside_their_own_quotas():
    quotas = {"team": "1MiB", "team/small": "256KiB"}
    with tiffin.open(memory="8MiB", quotas=quotas, eviction="lru") as store:
        names = ("teams", "team/small/model", "team/a", "team/b")
        other, small, first, second = map(store.namespace, names)
        kept = fill(other, 32)
        assert len(present(small, fill(small, 32))) == 4
        keys = fill(first, 32)
        fill(second.salted("customer"), 32)
        assert store.stats()["objects"] == 32 + 16
        assert (present(other, kept), present(first, keys)) == (kept, [])


def test_a_quota_limits_the_whole_cluster(cluster):
    stores = cluster.start(2, "--quota", "team=2MiB")
    first, second = (store.namespace(f"team/{number}") for number, store in enumerate(stores))
    # A node that is alone in using the quota gets all of it.
    assert eventually(lambda: fill(first, 64) and cluster.counts() == [32, 0])
    assert eventually(lambda: fill(second, 64) and cluster.counts() == [16, 16])
    cluster.nodes[1].stop()
    assert eventually(lambda: fill(first, 64) and cluster.counts("objects", 0) == [32])
