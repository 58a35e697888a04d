"""Tests what the drop-in keeps on SSD across restarts of its clients and of its master."""

import random
import re
import shutil
import subprocess

import pytest

import tiffin
from masters import OURS, Master
from mooncake_clients import MIB, client, config
from processes import eventually, python_process, run_python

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


def test_the_library_log_is_printed_once_however_many_stores_are_open(folder, capfd):
    with Master(*FLAGS) as master, client(master.address), tiffin.open("1MiB"), offloading(master):
        assert capfd.readouterr().err.count(f"tiffin-mooncake: disk '{folder}/ssd/") == 1


def test_all_ranks_keep_their_disks_when_everything_restarts_on_another_port():
    with Master(*FLAGS) as master, offloading(master) as first, offloading(master) as second:
        for at, (key, value) in enumerate(VALUES.items()):
            there = config(preferred_segment=(first, second)[at % 2].get_hostname())
            assert first.put(key, value, there) == 0
    with Master(*FLAGS) as master, offloading(master) as first:
        assert first.put("warm-up", b"1") == 0
        with offloading(master):
            assert eventually(lambda: missing(first) == [])


def test_a_key_that_was_removed_while_its_disk_was_offline_stays_removed():
    with Master(*FLAGS) as master:
        with offloading(master) as store:
            assert {store.put(key, value) for key, value in VALUES.items()} == {0}
        with client(master.address) as other:
            assert other.remove("key-3") == -704
            master.kill()
            master.start()
            assert eventually(lambda: master.get("/get_all_segments"))
        master.kill()
        master.start()
        with offloading(master) as store:
            assert eventually(lambda: missing(store) == ["key-3"])


@pytest.mark.parametrize("pattern", [None, "^key"])
def test_a_removal_of_many_keys_reaches_an_offline_disk(pattern, folder, capfd):
    with Master(*FLAGS) as master:
        with offloading(master) as store:
            assert store.put("key-0", VALUES["key-0"]) == 0
            assert store.put("pinned", b"1", config(with_hard_pin=True)) == 0
        with client(master.address, 0) as other:
            assert other.remove("key-0") == -900
            assert (other.remove_by_regex(pattern) if pattern else other.remove_all()) == 0
        with offloading(master) as store:
            assert store.put("later", b"1") == 0
            assert store.get_batch(["key-0", "pinned"]) == [b"", b""]
            address = re.findall(r"this segment is at (\S+)", capfd.readouterr().err)[-1]
            command = [OURS / "tiffin", "hidden", "restore", "--all", f"--address={address}"]
            command += [f"--token-file={folder}/state/tiffin/mooncake.token"]
            subprocess.run(command, check=True)
            assert store.get("pinned") == (b"1" if pattern else b"")


def test_a_killed_client_and_master_keep_what_was_on_disk():
    script = """
        from mooncake_clients import client
        with client(sys.argv[1], enable_ssd_offload=True, ssd_offload_path="~/ssd") as store:
            print(store.remove("key-0"), flush=True)
            sys.stdin.read()
    """
    fill_one_disk()
    with Master(*FLAGS) as master, python_process(script, master.address):
        master.kill()
    with Master(*FLAGS) as master, offloading(master) as store:
        assert eventually(lambda: missing(store) == ["key-0"])


def test_a_forked_worker_does_not_keep_its_parents_disk_from_the_next_client():
    script = """
        from mooncake_clients import client
        options = {"enable_ssd_offload": True, "ssd_offload_path": "~/ssd"}
        ended, running = os.pipe()
        with client(sys.argv[1], **options) as store:
            store.put("key", b"1")
            if os.fork() == 0:
                os.close(running)
                os._exit(len(os.read(ended, 1)))
        with client(sys.argv[1], **options) as store:
            print(store.get("key"))
    """
    with Master(*FLAGS) as master:
        assert run_python(script, master.address) == "b'1'"


def test_another_cluster_leaves_a_disk_untouched(capfd):
    fill_one_disk()
    with Master(*FLAGS) as own, Master(*FLAGS) as other:
        with offloading(other) as store:
            assert missing(store) == list(VALUES)
            assert "tiffin-mooncake-0' is left as it is" in capfd.readouterr().err
        with offloading(own) as store:
            assert missing(store) == []


def test_a_master_that_lost_its_state_accepts_running_disks_and_others_if_forced(
    folder, monkeypatch
):
    def restart_with_no_state():
        master.kill()
        shutil.rmtree(folder / "state/tiffin/mooncake-masters")
        master.start()

    fill_one_disk()
    with Master(*FLAGS) as master:
        with offloading(master) as store:
            restart_with_no_state()
            assert eventually(lambda: master.get("/get_all_segments"))
        with offloading(master) as store:
            assert eventually(lambda: missing(store) == [])
        restart_with_no_state()
        monkeypatch.setenv("TIFFIN_MOONCAKE_FORCE_JOIN", "1")
        with offloading(master) as store:
            assert eventually(lambda: missing(store) == [])


def test_a_full_disk_keeps_what_it_has_if_it_may_not_evict(monkeypatch):
    monkeypatch.setenv("MOONCAKE_OFFLOAD_TOTAL_SIZE_LIMIT_BYTES", str(16 * MIB))
    fill_one_disk()
    with Master(*FLAGS, "--enable_disk_eviction=false") as master, offloading(master) as store:
        assert {store.put(f"later-{at}", bytes(MIB)) for at in range(40)} == {0}
        assert missing(store) == []
