"""Tests the behaviour of the Mooncake drop-in that the parity tests cannot check."""

import random
import subprocess
import sys
import time
from pathlib import Path

import pytest

import gpus
import tiffin
from clusters import Etcd, free_port
from masters import Master
from mooncake.store import MooncakeDistributedStore, SoftPinAction
from mooncake_clients import (
    MIB,
    address_of,
    client,
    config,
    memory_server,
    replica_addresses,
    replica_stats,
)
from processes import SUPPORT, Node, eventually, run_python, running
from tiffin_mooncake.client import settings
from tiffin_mooncake.security import Security


@pytest.fixture
def master():
    with Master("--client_ttl=2") as started:
        yield started


def value_of(number, size=MIB):
    return random.Random(number).randbytes(size)


def fill(store, count, name="filler", **fields):
    return [store.put(f"{name}-{at}", value_of(at), config(**fields)) for at in range(count)]


def test_processes_of_one_host_share_memory(master):
    with (
        memory_server(master.address),
        memory_server(master.address),
        client(master.address, 0) as store,
    ):
        keys = [f"filler-{at}" for at in range(12)]
        assert fill(store, 12) == [0] * 12
        assert len({replica_addresses(store, key)[0] for key in keys}) == 2
        sent = [replica_stats(store, key)["sent_bytes"] for key in keys]
        assert store.get_batch(keys) == [value_of(at) for at in range(12)]
        assert [replica_stats(store, key)["sent_bytes"] for key in keys] == sent


def test_segments_add_up_and_hard_pins_fill_them(master):
    with (
        client(master.address) as store,
        memory_server(master.address),
        memory_server(master.address),
    ):
        assert master.gauge("master_total_capacity_bytes") == 24 * MIB
        codes = fill(store, 26, with_hard_pin=True)
        stored = [at for at, code in enumerate(codes) if code == 0]
        assert (set(codes), len(stored) >= 21) == ({0, -200}, True)
        assert all(store.get(f"filler-{at}") == value_of(at) for at in stored)
        assert store.put("filler-0", b"a duplicate needs no room" * 50_000) == 0
        assert store.batch_remove(["filler-0", "filler-1"], force=True) == [0, 0]
        assert store.put("late", value_of(0), config(with_hard_pin=True)) == 0


def test_space_in_any_segment_is_found_right_after_a_failed_put(master):
    with (
        client(master.address) as store,
        memory_server(master.address),
        memory_server(master.address),
    ):
        pinned = config(with_hard_pin=True)
        fill(store, 26, with_hard_pin=True)
        for at in range(12):
            assert store.put(f"late-{at}", value_of(at), pinned) == -200
            assert store.remove(f"filler-{at}", force=True) == 0
            assert store.put(f"late-{at}", value_of(at), pinned) == 0


def test_a_put_evicts_what_is_least_protected(master):
    enable = {"soft_pin_action": SoftPinAction.ENABLE}
    kinds = {
        "hard": {"with_hard_pin": True},
        "soft": enable,
        "soft, as released": {"with_soft_pin": True},
        "looked up": {},
        "plain": {},
        "expired": {**enable, "soft_pin_ttl_ms": 1},
        "unpinned": enable,
    }
    with client(master.address) as store:
        for key, fields in kinds.items():
            assert store.put(key, b"first", config(**fields)) == 0
        assert store.upsert_batch(["hard", "soft"], [b"second"] * 2) == 0
        assert store.upsert("unpinned", b"x", config(soft_pin_action=SoftPinAction.DISABLE)) == 0
        assert store.is_exist("looked up") == 1
        time.sleep(0.01)
        assert fill(store, 24) == [0] * 24
        assert store.batch_is_exist(list(kinds)) == [1, 1, 1, 1, 0, 0, 0]
        assert store.put("larger than any segment", bytes(9 * MIB)) == -200


@pytest.mark.parametrize("segments", [1, 2])
@pytest.mark.parametrize("kind", ["lease", "soft pin"])
def test_protected_keys_survive_a_full_cluster(kind, segments):
    flags = ["--default_kv_lease_ttl=24h"]
    if kind == "soft pin":
        flags = ["--default_kv_lease_ttl=0", "--noallow_evict_soft_pinned_objects"]
    with (
        Master(*flags) as master,
        client(master.address, (segments - 1) * 8 * MIB),
        client(master.address) as store,
    ):
        codes = []
        for at in range(20):
            codes.append(store.put(f"{at}", value_of(at), config(with_soft_pin=kind == "soft pin")))
            store.is_exist(f"{at}")
        stored = [at for at, code in enumerate(codes) if code == 0]
        assert (set(codes), len(stored) >= 7 * segments) == ({0, -200}, True)
        assert all(store.get(f"{at}") == value_of(at) for at in stored)


def test_a_full_cluster_has_space_again_when_the_protection_ends():
    flags = ["--default_kv_lease_ttl=300ms", "--default_kv_soft_pin_ttl=300ms"]
    with (
        Master(*flags, "--allow_evict_soft_pinned_objects=false") as master,
        client(master.address) as store,
    ):
        fill(store, 8, with_soft_pin=True)
        store.batch_is_exist([f"filler-{at}" for at in range(8)])
        assert eventually(lambda: store.put("large", value_of(0, 7 * MIB)) == 0)


def test_close_hands_hard_pins_over_or_reports_their_loss(master, capfd):
    with client(master.address) as last:
        with client(master.address) as first:
            there = config(with_hard_pin=True, preferred_segment=first.get_hostname())
            assert first.put("key", value_of(1), there) == 0
            assert first.close() == 0
        assert last.get("key") == value_of(1)
        assert (last.close(), last.close()) == (-1, 0)
    assert "hard" in capfd.readouterr().err


@pytest.mark.parametrize("segments", [1, 2])
def test_forced_removes_and_upserts_never_corrupt_a_reader(master, segments):
    values = [bytes([at]) * (MIB // at) for at in range(1, 4)]
    buffer, hits = bytearray(MIB), []
    with (
        client(master.address) as writer,
        client(master.address, (segments - 1) * 8 * MIB) as other,
    ):

        def write():
            assert writer.upsert("key", random.choice(values)) == 0
            assert other.upsert("key", random.choice(values)) == 0
            assert writer.batch_remove(["key"], force=True) == [0]

        def read():
            length = other.get_into("key", address_of(buffer), MIB)
            assert length == -704 or buffer[:length] in values
            handle = other.get_buffer("key")
            assert handle is None or bytes(handle) in values
            hits.extend([length] if length > 0 else [])

        with running(write, read):
            assert eventually(lambda: len(hits) > 300)


def test_killing_a_client_loses_only_keys_with_one_replica(master):
    with client(master.address) as store, memory_server(master.address) as victim:
        there = {"preferred_segment": victim.first_line}
        assert store.put("one", b"1", config(**there)) == 0
        assert store.put("two", b"2", config(**there, replica_num=2)) == 0
        victim.kill()
        victim.wait()
        assert store.get_batch(["one", "two"]) == [b"", b"2"]
        assert store.put("one", b"new", config(**there)) == 0
        assert store.get("one") == b"new"
        assert eventually(lambda: master.get("/get_all_segments") == f"{store.get_hostname()}\n")


def test_the_cluster_outlives_its_master(master, capfd):
    with (
        memory_server(master.address),
        client(master.address) as first,
        client(master.address, 0) as last,
    ):
        assert first.put("before", b"1") == 0
        master.kill()
        assert first.health_check() == last.health_check() == 2
        time.sleep(2.5)
        assert first.put("meanwhile", b"2") == 0
        assert last.get_batch(["before", "meanwhile"]) == [b"1", b"2"]
        master.start()
        assert eventually(lambda: master.get("/get_all_segments").count("\n") == 2)
        with client(master.address) as newcomer:
            assert last.health_check() == 0
            assert newcomer.get_batch(["before", "meanwhile"]) == [b"1", b"2"]
    assert f"cannot reach the master at https://{master.address}" in capfd.readouterr().err


def test_a_segment_that_other_hosts_cannot_reach_is_logged(folder, capfd, monkeypatch):
    monkeypatch.setenv("TIFFIN_INSECURE", "1")
    with Master() as master:
        flags = ("--memory", "1MiB", "--etcd", master.address, "--cluster", "mooncake")
        with Node(folder / "socket", *flags, "--host-name", "another"), client(master.address):
            assert "a segment listens on a loopback address" in capfd.readouterr().err


def test_a_cluster_with_no_segments_is_full_until_one_joins(master):
    with client(master.address, 0) as store:
        assert (store.put("key", b"1"), store.is_exist("key"), store.remove("key")) == (
            -200,
            0,
            -704,
        )
        with client(master.address):
            assert store.put("key", b"1") == 0
        assert store.get("key") == b""
        with client(master.address):
            assert (store.put("key", b"2"), store.get("key")) == (0, b"2")


def test_a_closed_store_refuses_every_call_and_its_handles_stay_valid(master):
    with client(master.address) as store:
        store.put("key", b"value")
        handle = store.get_buffer("key")
    assert bytes(handle) == b"value"
    assert {store.put("a", b"1"), store.is_exist("key"), store.remove_all()} == {-600}
    assert store.batch_get_into(["key"], [handle.ptr()], [5]) == [-600]
    assert (store.get_batch(["key"]), store.batch_get_buffer(["key"])) == ([b""], [None])


def test_handles_are_bounded_by_the_local_buffer(master):
    with client(master.address) as store:
        store.put("key", value_of(1, 6 * MIB))
        handles = store.batch_get_buffer(["key"] * 3)
        assert [handle is None for handle in handles] == [False, False, True]
        del handles[0]
        assert bytes(store.get_buffer("key")) == value_of(1, 6 * MIB)


def test_a_client_that_never_closes_leaves_at_its_exit_and_a_fork_changes_nothing():
    script = """
        from mooncake.store import MooncakeDistributedStore
        store = MooncakeDistributedStore()
        store.setup("localhost", "", 1 << 20, 1 << 20, "tcp", "", sys.argv[1])
        store.put("parent's", b"1")
        if os.fork() == 0:
            sys.exit(store.put("child's", store.get("parent's") + b"2"))
        print(os.wait()[1], store.get("child's"))
    """
    with Master("--client_ttl=600") as master:
        assert run_python(script, master.address) == "0 b'12'"
        assert master.get("/get_all_segments") == ""


def test_a_forked_child_can_use_the_stores_of_both_extensions(master):
    script = """
        from mooncake_clients import client
        with tiffin.open("1MiB") as embedded, client(sys.argv[1]) as store:
            if os.fork() == 0:
                os._exit(store.put("key", b"1") + (not embedded.put("key", b"2")))
            print(os.wait()[1], store.get("key"), embedded.get("key"))
    """
    assert run_python(script, master.address) == "0 b'1' b'2'"


def test_another_version_of_tiffin_is_refused():
    script = """
        tiffin.__version__ = "0.0.0"
        try:
            import mooncake.store
        except ImportError as error:
            print(error)
    """
    assert "cannot be used with tiffin 0.0.0" in run_python(script)


def test_setup_takes_lmcaches_spellings_and_explains_a_missing_master(master, capfd, monkeypatch):
    store = MooncakeDistributedStore()
    given = {"local_hostname": "localhost", "metadata_server": "P2PHANDSHAKE", "device_name": ""}
    assert store.setup(given | {"master_server_address": master.address}) == 0
    assert master.gauge("master_total_capacity_bytes") == 16 * MIB
    store.close()
    master.kill()
    monkeypatch.setattr(settings, "_SECONDS_BETWEEN_TRIES", 0)
    assert store.setup("localhost", "", 0, 0, "tcp", "", master.address) == -1
    assert store.setup("localhost:12345", "", 0, 0, "tcp", "", master.address) == -600
    assert store.setup("localhost", "", 0, 0, "tcp", "", "redis://localhost:1") == -600
    assert capfd.readouterr().err.count(f"no mooncake_master answers at '{master.address}'") == 2


def test_each_option_that_is_not_honoured_is_logged_once(master):
    script = """
        from mooncake_clients import client, config
        for _ in range(2):
            options = {"engine": object(), "enable_client_http_server": True}
            with client(sys.argv[1], protocol="efa", enable_ssd_offload=True, **options) as store:
                assert store.put("key", b"1", config(group_ids=["a"])) == 0
    """
    log = run_python(f"\n        os.dup2(1, 2){script}", master.address)
    options = ["engine", "enable_client_http_server", "efa", "enable_ssd_offload", "group_ids"]
    assert [log.count(f"{option} is not honoured") for option in options] == [1] * 5


def test_unsupported_options_that_protect_data_are_refused(master, monkeypatch):
    with client(master.address) as store:
        assert store.put("key", b"1", config(nof_replica_num=1)) == -600
        monkeypatch.setenv("MOONCAKE_STORE_CHECKSUM", "1")
        assert store.setup("localhost", "", 0, 0, "tcp", "", master.address) == -600


def test_mooncakes_variables_choose_a_clients_ports(master, monkeypatch):
    name, data = free_port(), free_port()
    for end in ("MIN", "MAX"):
        monkeypatch.setenv(f"MC_STORE_CLIENT_{end}_PORT", str(name))
        monkeypatch.setenv(f"MC_{end}_RPC_PORT", str(data))
    monkeypatch.setenv("MC_TCP_BIND_ADDRESS", "127.0.0.2")
    with client(master.address) as store:
        assert store.put("key", b"1") == 0
        assert store.get_hostname() == f"127.0.0.1:{name}"
        assert replica_addresses(store, "key") == [f"127.0.0.2:{data}"]


def test_rdma_asks_for_ucx_where_there_is_a_device(master, folder, monkeypatch, capfd):
    monkeypatch.setattr(settings, "_RDMA_DEVICES", folder)
    (folder / "mlx5_0").touch()
    with client(master.address, protocol="rdma"):
        assert "set TIFFIN_PLAINTEXT=1" in capfd.readouterr().err
    monkeypatch.setenv("TIFFIN_PLAINTEXT", "1")
    with client(master.address, protocol="rdma") as store:
        assert "libucp" in Path("/proc/self/maps").read_text()
        assert store.put("key", value_of(1)) == 0
        address, token = f"tcp://{replica_addresses(store, 'key')[0]}", Security.of_cluster().token
        with tiffin.connect(address, token=token) as remote:
            assert remote.namespace("mooncake").get("key") == value_of(1)


@pytest.mark.parametrize("flags", [[], ["--enable_multi_tenants"]])
def test_tenants_are_isolated_only_if_the_master_enables_them(flags):
    with (
        Master(*flags) as master,
        client(master.address, tenant_id="a") as first,
        client(master.address, tenant_id="b") as second,
    ):
        assert first.put("key", b"1") == 0
        assert second.remove_all() == (0 if flags else 1)


def test_a_client_attaches_to_a_running_node(folder, monkeypatch):
    with (
        Node(folder / "socket", "--memory", "8MiB", "--lookup-lease-ms", "600000") as node,
        tiffin.connect(node.address) as native,
        Master(f"--tiffin_address={node.address}") as master,
        client(master.address) as store,
    ):
        native.put("another program's", b"1")
        assert (store.put("key", b"2"), store.get("key"), store.remove("key")) == (0, b"2", -706)
        assert native.namespace("mooncake").get("key") == b"2"
        assert master.gauge("master_key_count") == 2
        assert master.get("/get_all_segments").strip()
        master.kill()
        monkeypatch.setenv("TIFFIN_MOONCAKE_ADDRESS", node.address)
        with client("no master is needed") as other:
            assert other.remove_all(force=True) == 1
        assert native.exists("another program's")
        node.kill()
        assert (store.is_exist("key"), store.put("key", b"3"), store.health_check()) == (0, -900, 2)
        node.start()
        assert (store.put("key", b"3"), store.get("key")) == (0, b"3")


def test_a_client_attaches_to_a_running_cluster(cluster, monkeypatch):
    cluster.start(2)
    monkeypatch.setenv("TIFFIN_MOONCAKE_ADDRESS", f"tcp://{cluster.nodes[0].listen}")
    with client("") as store:
        assert store.put("key", value_of(1), config(replica_num=2)) == 0
        assert cluster.counts() == [1, 1]
        assert bytes(store.get_buffer("key")) == value_of(1)


def test_etcd_can_replace_the_master(folder):
    etcd = Etcd(folder)
    address = etcd.url.replace("http", "etcd")
    try:
        with client(address) as first, client(f"{address};{address[7:]}", 0) as second:
            assert (second.put("key", b"1"), first.get("key")) == (0, b"1")
    finally:
        etcd.kill()


def test_a_master_with_high_availability_gives_its_settings_to_etcds_clients(folder, monkeypatch):
    etcd = Etcd(folder)
    address = etcd.url.replace("http", "etcd")
    flags = ["--enable_ha", f"--etcd_endpoints={etcd.url}", "--cluster_id=blue"]
    try:
        with Master(*flags, "--default_kv_lease_ttl=0") as master, client(address) as other:
            monkeypatch.setenv("MC_STORE_CLUSTER_ID", "blue")
            with client(address) as first, client(master.address, 0) as second:
                assert master.get("/get_all_segments") == f"{first.get_hostname()}\n"
                master.kill()
                assert (second.put("key", b"1"), other.get("key")) == (0, b"")
                assert (first.get("key"), first.remove("key")) == (b"1", 0)
    finally:
        etcd.kill()


def test_gpu_addresses_are_detected_and_copied(master):
    script = """
        import gpus, mooncake_clients, torch, ctypes
        memory = gpus.noise(4, 4096)
        expected = memory[:2].clone()
        if not gpus.IS_REAL:
            ctypes.CDLL(gpus.FAKE_MODULE, ctypes.RTLD_GLOBAL)
            gpus.view_on_gpu(memory)
        rows, host = [row.data_ptr() for row in memory], bytearray(4096)
        with mooncake_clients.client(sys.argv[1]) as store:
            assert store.batch_put_from(["a"], rows[:1], [4096]) == [0]
            assert store.register_buffer(rows[0], memory.nbytes) == 0
            assert store.batch_put_from_multi_buffers(["b"], [[rows[1]]], [[4096]]) == [0]
            targets = [*rows[2:], mooncake_clients.address_of(host)]
            assert store.batch_get_into(["a", "b", "a"], targets, [4096] * 3) == [4096] * 3
            assert torch.equal(memory[2:], expected) and list(host) == expected[0].tolist()
            mixed = [[rows[0], targets[2]]]
            print(store.batch_get_into_multi_buffers(["a"], mixed, [[2048, 2048]]))
    """
    assert gpus.IS_REAL or gpus.FAKE_MODULE.exists()
    assert run_python(script, master.address) == "[-600]"


@pytest.mark.root
def test_a_master_is_enough_for_several_hosts():
    program = SUPPORT / "mooncake_hosts.py"
    subprocess.run(["unshare", "--net", sys.executable, program], check=True, timeout=120)
