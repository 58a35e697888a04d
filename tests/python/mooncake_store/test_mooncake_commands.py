"""Tests `mooncake_master`, `mooncake_client` and the package that installs them."""

import http.client
import shutil
import ssl
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import yaml

import tiffin
from clusters import free_port
from masters import OURS, THEIRS, Master, fetch
from mooncake.store import MooncakeDistributedStore, MooncakeHostMemAllocator
from mooncake_clients import MIB, client
from processes import ROOT
from tiffin_mooncake.client.arguments import parse_size
from tiffin_mooncake.membership_client import MembershipClient
from tiffin_mooncake.policy import Policy
from tiffin_mooncake.security import Security


def test_the_masters_settings_reach_its_clients(tmp_path, capfd):
    port, path = free_port(), tmp_path / "master.yaml"
    path.write_text(f"rpc_port: {port}\ndefault_kv_lease_ttl: 9\nclient_live_ttl_sec: 7\n")
    flags = [f"--config_path={path}", "-v=1", "-default_kv_lease_ttl", "1.5s", "--port=1"]
    flags += ["--rpc_address=no such host", "--rpc_interface=lo", "--eviction_ratio=0.2"]
    with Master(*flags, port=port) as master:
        policy = Policy.read(MembershipClient.of_master(master.address, Security.of_cluster()))
    assert policy == Policy(lease_ms=1500, liveness_seconds=7)
    assert "no effect here, and protect no data: eviction_ratio\n" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("flag", "text"),
    [
        ("--port=70000", "--port is '70000'; give a whole number from 0 to 65535"),
        ("--rpc_interface=nothing", "has no IPv4 address"),
        ("--metrics_port={taken}", "change --metrics_port"),
    ],
)
def test_the_master_explains_bad_flags(flag, text):
    with Master() as first:
        command = [*first.command, flag.format(taken=first.port)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=30)
    assert (done.returncode, text in done.stderr) == (1, True), done.stderr


def test_the_metrics_port_reflects_the_cluster():
    with Master() as master:
        assert (master.get("/get_all_segments"), master.gauge("master_key_count")) == ("", 0)
        with client(master.address, host="localhost:12345") as store:
            store.put("key", bytes(MIB))
            assert master.get("/get_all_segments") == "localhost:12345\n"
            assert master.gauge("master_allocated_bytes") == MIB
            assert master.gauge("master_key_count") == master.gauge("master_active_clients") == 1
        assert '"ok"' in master.get("/health")


def test_the_masters_ports_refuse_bad_requests_and_keep_serving(tmp_path):
    (tmp_path / "certificate").write_bytes(Security.of_cluster().certificate)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    tls.check_hostname = False
    tls.load_cert_chain(tmp_path / "certificate")
    tls.load_verify_locations(tmp_path / "certificate")
    with Master() as master, client(master.address) as store:
        for body in (b"", b"[]", b"\xff", b'{"key": 5}', b'{"TTL": 1e999}', b"[" * 100_000):
            for path in ("kv/range", "kv/txn", "lease/grant", "lease/keepalive"):
                assert fetch(f"https://{master.address}/v3/{path}", "POST", body, tls)[0] == 400
        assert fetch(f"https://{master.address}/<b>", tls=tls)[0] == 404
        for length in ("2000000", "-1", "²"):
            connection = http.client.HTTPConnection(master.host, master.metadata_port)
            connection.request("PUT", "/metadata?key=a", headers={"Content-Length": length})
            assert connection.getresponse().status == 413
        assert (store.health_check(), store.put("key", b"1")) == (0, 0)


def test_mooncake_client_provides_memory_for_dummy_clients():
    port, probes = free_port(), free_port()
    with Master("--enable_multi_tenants") as master:
        command = [OURS / "mooncake_client", "--host=127.0.0.1", f"--port={port}", "--threads=4"]
        command += ["--tenant_id=a", "--enable_http_server", f"--http_port={probes}"]
        command += ["--global_segment_size", "8 MB", f"--master_server_address={master.address}"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            try:
                assert "ready" in server.stdout.readline()
                store, memory = MooncakeDistributedStore(), MooncakeHostMemAllocator().alloc(MIB)
                assert store.setup_dummy(MIB, MIB, f"127.0.0.1:{master.port}") == -1
                assert store.setup_dummy(MIB, MIB, f"127.0.0.1:{port}") == 0
                assert store.register_buffer(memory, MIB // 2) == -1
                assert store.register_buffer(memory, MIB) == 0
                assert store.batch_put_from(["key"], [memory + 1], [100]) == [0]
                assert store.get("key") == bytes(100)
                with client(master.address, 0, tenant_id="a") as same:
                    assert same.is_exist("key") == 1
                assert fetch(f"http://127.0.0.1:{probes}/health")[0] == 200
                assert master.gauge("master_total_capacity_bytes") == 8 * MIB
                store.close()
            finally:
                server.terminate()
        assert (server.returncode, master.get("/get_all_segments")) == (0, "")


def test_sizes_are_parsed_as_in_mooncake():
    good = {"0": 0, "1024": 1024, "4 GB": 4 << 30, "1.5k": 1536, " 2Mb\r\n": 2 * MIB, "2048b": 2048}
    assert {text: parse_size(text, "size") for text in good} == good
    for text in ("", "50%", "1023", "-1", "1 PB", "1e9", "\N{ARABIC-INDIC DIGIT FIVE}GB", "9" * 25):
        with pytest.raises(tiffin.InvalidArgument, match="such as '4GB'"):
            parse_size(text, "size")


def test_tiffin_alone_shadows_nothing():
    record = Path(sysconfig.get_path("purelib")) / f"tiffin-{tiffin.__version__}.dist-info/RECORD"
    installed = [line.split(",")[0] for line in record.read_text().splitlines()]
    assert [path for path in installed if path.startswith("mooncake") or "/mooncake_" in path] == []
    assert "tiffin/__init__.py" in installed


@pytest.mark.parametrize("order", [1, -1], ids=["ours last", "ours first"])
def test_the_drop_in_takes_precedence_over_mooncakes_wheel(tmp_path, order):
    wheels = [next(THEIRS.parent.glob("mooncake*.whl"))]
    wheels += [next((ROOT / "build" / "dist").glob("tiffin_mooncake*.whl"))]
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path], check=True)
    python = tmp_path / "bin" / "python"
    for wheel in wheels[::order]:
        install = ["--python", python, "install", "--no-index", "--no-deps", "--no-compile", wheel]
        subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    packages = next(tmp_path.glob("lib/*/site-packages"))
    (packages / "tiffin").symlink_to(Path(tiffin.__file__).parent)
    (packages / "yaml").symlink_to(Path(yaml.__file__).parent)
    script = """if True:
        import sys, mooncake.engine, mooncake.store
        store = mooncake.store.MooncakeDistributedStore()
        assert store.setup("localhost", "", 1 << 20, 1 << 20, "tcp", "", sys.argv[1]) == 0
        print(type(store).__module__, hasattr(mooncake.engine, "TransferEngine"))
    """
    with Master(programs=tmp_path / "bin") as master:
        text = subprocess.check_output([python, "-c", script, master.address], text=True)
    assert text.split() == ["tiffin_mooncake.client.store", "True"]
    shutil.rmtree(packages)
