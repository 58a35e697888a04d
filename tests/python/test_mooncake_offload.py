"""What the drop-in keeps on SSD, over restarts of its clients and of its master."""

import random

import pytest

from masters import Master
from pools import MIB, client, config
from processes import eventually, python_process

FLAGS = ("--enable_offload", "--client_ttl=2", "--default_kv_lease_ttl=0")
VALUES = {f"key-{at}": random.Random(at).randbytes(MIB // 2) for at in range(24)}


@pytest.fixture(autouse=True)
def home(folder, monkeypatch):
    monkeypatch.setenv("HOME", str(folder))
    monkeypatch.setenv("XDG_STATE_HOME", str(folder / "state"))


def offloading(master):
    return client(master.address, enable_ssd_offload=True, ssd_offload_path="~/ssd")


def missing(store):
    found = store.get_batch(list(VALUES))
    assert all(got in (b"", value) for got, value in zip(found, VALUES.values(), strict=True))
    return [key for key, got in zip(VALUES, found, strict=True) if not got]


def fill_one_disk():
    with Master(*FLAGS) as master, offloading(master) as store:
        assert [store.put(key, value) for key, value in VALUES.items()] == [0] * len(VALUES)


def test_a_disk_holds_what_the_segment_cannot_and_keeps_it_for_the_next_client(folder):
    with Master(*FLAGS) as master:
        with offloading(master) as store:
            pinned = config(with_hard_pin=True)
            assert {store.put(key, value, pinned) for key, value in VALUES.items()} == {0}
            assert store.get_replica_desc("key-0")[0].is_local_disk_replica()
            assert store.close() == 0
        with offloading(master) as store:
            assert missing(store) == []
    assert (folder / "ssd/tiffin-mooncake-0").stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("pattern", [None, "^key"])
def test_a_removal_of_many_keys_reaches_a_disk_that_is_away(pattern):
    fill_one_disk()
    with Master(*FLAGS) as master:
        with client(master.address, 0) as other:
            assert other.remove("key-0") == -900
            assert (other.remove_by_regex(pattern) if pattern else other.remove_all()) == 0
        with offloading(master) as store:
            assert store.put("later", b"1") == 0
            assert missing(store) == list(VALUES)


def test_a_killed_client_and_master_keep_what_was_on_disk():
    script = """
        from pools import client
        with client(sys.argv[1], enable_ssd_offload=True, ssd_offload_path="~/ssd") as store:
            print(store.remove("key-0"), flush=True)
            sys.stdin.read()
    """
    fill_one_disk()
    with Master(*FLAGS) as master, python_process(script, master.address):
        master.kill()
    with Master(*FLAGS) as master, offloading(master) as store:
        assert eventually(lambda: missing(store) == ["key-0"])


def test_another_pool_leaves_a_disk_as_it_is(capfd):
    fill_one_disk()
    with Master(*FLAGS) as own, Master(*FLAGS) as other:
        with offloading(other) as store:
            assert missing(store) == list(VALUES)
            assert "tiffin-mooncake-0' is left as it is" in capfd.readouterr().err
        with offloading(own) as store:
            assert missing(store) == []


def test_a_full_disk_keeps_what_it_has_if_it_may_not_evict(monkeypatch):
    monkeypatch.setenv("MOONCAKE_OFFLOAD_TOTAL_SIZE_LIMIT_BYTES", str(16 * MIB))
    fill_one_disk()
    with Master(*FLAGS, "--enable_disk_eviction=false") as master, offloading(master) as store:
        assert {store.put(f"later-{at}", bytes(MIB)) for at in range(40)} == {0}
        assert missing(store) == []
