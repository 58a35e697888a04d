"""Tests the files in deploy/ that need no Kubernetes."""

import contextlib
import os
import re
import shlex
import socket
import subprocess

import pytest
from pods import get

import tiffin
from clusters import Etcd, free_port
from processes import PROGRAM, ROOT, eventually
from services import make_certificate

UNIT = (ROOT / "deploy/tiffin.service").read_text()
SCRIPT = ROOT / "deploy/local-cluster"


def complaints_about(folder, unit):
    # The command must exist. systemd only warns about a bad line, so the status says too little.
    (folder / "tiffin.service").write_text(unit.replace("/usr/local/bin/tiffin", PROGRAM))
    command = ["systemd-analyze", "verify", "--recursive-errors=no", folder / "tiffin.service"]
    done = subprocess.run(command, capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


def test_systemd_accepts_the_unit(folder):
    assert complaints_about(folder, UNIT) == (0, "")
    assert "Restrat" in complaints_about(folder, UNIT.replace("Restart=", "Restrat="))[1]


def test_the_units_commands_start_reload_and_stop_a_member(folder):
    certificate, key = make_certificate(folder, "http")
    (folder / "etcd-ca.pem").symlink_to(certificate)
    for name in ("token", "http-token", "etcd-password"):
        (folder / name).write_text(name * 8)
    with contextlib.ExitStack() as stack:
        etcd = Etcd(folder, f"--cert-file={certificate}", f"--key-file={key}", scheme="https")
        stack.callback(etcd.kill)
        metrics = free_port()
        replacements = {"https://etcd:2379": etcd.url, "GiB": "MiB", "0.0.0.0": "127.0.0.1"}
        replacements |= {":7420": ":0", ":7421": ":0", ":7422": f":{metrics}"}
        replacements |= dict.fromkeys(("/etc/tiffin", "/run/tiffin", "/var/lib"), folder)
        replacements |= {"/usr/local/bin/tiffin": PROGRAM}

        def localised(text):
            for theirs, ours in replacements.items():
                text = text.replace(theirs, str(ours))
            return text

        config = folder / "tiffin.toml"
        config.write_text(localised((ROOT / "deploy/tiffin.toml").read_text()))
        unit = dict(re.findall(r"^(\w+)=(.*)", localised(UNIT), re.MULTILINE))
        environment = dict([unit["Environment"].split("=")])
        command = [PROGRAM, "doctor", "--config", config]
        doctor = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert (doctor.returncode, doctor.stderr) == (0, ""), doctor.stdout

        node = stack.enter_context(subprocess.Popen(unit["ExecStart"].split(), env=environment))
        stack.callback(node.kill)
        assert eventually(lambda: get(metrics, "/ready")[0] == 200)
        with tiffin.connect(folder / "tiffin.sock", timeout=30) as store:
            assert store.namespace("chat").put("key", b"value", pin=tiffin.Pin.HARD)
        config.write_text(config.read_text() + '[quota]\nchat = "1MiB"\n')
        subprocess.run(shlex.split(unit["ExecReload"]), env={"MAINPID": str(node.pid)}, check=True)
        assert eventually(lambda: '{name="chat"} 1048576\n' in get(metrics, "/metrics")[1])
        node.terminate()
        assert node.wait() == 0


def free_ports(count):
    """Returns the first of that many free ports, below the range of the other tests."""
    for first in range(19000, 20000 - count, count):
        with contextlib.ExitStack() as stack, contextlib.suppress(OSError):
            for port in range(first, first + count):
                stack.enter_context(socket.socket()).bind(("127.0.0.1", port))
            return first
    raise AssertionError("no ports are free")


@contextlib.contextmanager
def local_cluster(port, *arguments):
    sizes = {"MEMORY": "8MiB", "DISK_SIZE": "16MiB"}
    environment = {**os.environ, "TIFFIN": PROGRAM, "PORT": str(port), **sizes}
    options = {"env": environment, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([SCRIPT, *arguments], **options) as script:
        try:
            assert any("is ready" in line for line in script.stdout)
            yield
        finally:
            script.terminate()


def test_the_local_cluster_has_metrics_and_keeps_its_data(folder):
    port = free_ports(20)
    with local_cluster(port, folder), tiffin.connect(folder / "node-1.sock", timeout=30) as store:
        assert store.put("key", b"value", pin=tiffin.Pin.HARD)
        for number in range(3):
            assert f"127.0.0.1:{port + number}" in get(port + 5 + number, "/metrics")[1]
    assert len([*folder.glob("disk-*/tiffin.records")]) == 3
    assert not [*folder.glob("*.sock")]

    http = f"127.0.0.1:{port // 10 + 1}{{n}}"
    with local_cluster(port, folder, "--http", http, "--disk-size=32MiB"):
        assert [get(port + 10 + number, "/status")[0] for number in (1, 2, 3)] == [200] * 3
        with tiffin.connect(folder / "node-3.sock", timeout=30) as store:
            assert eventually(lambda: store.get("key") == b"value")
            assert store.stats()["disk_capacity_bytes"] > 16 << 20


@pytest.mark.parametrize("flags", [("--disk", "disk"), ("--http=127.0.0.1:8080",)])
def test_the_local_cluster_refuses_a_value_that_its_nodes_would_share(folder, flags):
    environment = {**os.environ, "TIFFIN": PROGRAM}
    done = subprocess.run([SCRIPT, folder, *flags], env=environment, capture_output=True, text=True)
    assert done.returncode == 2
    assert "put {n} in it" in done.stderr
