"""Tests `tiffin doctor` and --numa-node, on this host and in private mount namespaces."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest

import tiffin
from clusters import Etcd, free_port
from gpus import FAKE_MODULE
from processes import PROGRAM, Node, eventually

NUMA_NODES = "/sys/devices/system/node"


def after_mounting(script):
    """Returns a command prefix that first runs `script` in a private mount namespace."""
    return ("unshare", "--mount", "sh", "-ec", f'{script}\nexec "$@"', "sh")


class Report:
    def __init__(self, *flags, prefix=(), **env):
        flags = flags if "--memory" in flags else ("--memory", "4MiB", *flags)
        command = [*prefix, PROGRAM, "doctor", "--json", *map(str, flags)]
        done = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
        report = json.loads(done.stdout or pytest.fail(done.stderr))
        self.findings = report["findings"]
        self.failed = [row["check"] for row in self.findings if row["level"] == "failure"]
        assert (done.returncode, report["ok"]) == ((1, False) if self.failed else (0, True))
        assert all(bool(row["remedy"]) == (row["level"] != "ok") for row in self.findings)

    def text_of(self, check, level):
        rows = [row for row in self.findings if (row["check"], row["level"]) == (check, level)]
        return "\n".join(f"{row['finding']}; {row['remedy']}" for row in rows)


def serve_error(*flags, prefix=()):
    command = [*prefix, PROGRAM, "serve", *map(str, flags)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=30)
    assert done.returncode != 0
    return done.stderr


def snapshot(folder):
    paths = [folder, *folder.rglob("*")]
    return {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in paths}


def test_a_good_set_up_passes_leaves_nothing_and_agrees_with_the_node(folder):
    flags = ("--memory", "4MiB", "--disk", folder / "new" / "disk", "--disk-size", "8MiB")
    before = snapshot(folder)
    report = Report("--socket", folder / "socket", *flags)
    assert report.failed == []
    assert snapshot(folder) == before
    checks = {"socket", "memory", "huge pages", "numa", "io_uring", "disk", "cuda", "etcd"}
    assert {row["check"] for row in report.findings} == checks

    with Node(folder / "socket", *flags) as node, tiffin.connect(node.address) as store:
        assert eventually(lambda: store.stats()["memory_prefaulted_bytes"] == 4 << 20)
        stats = store.stats()
    assert f"an index of {stats['max_objects']} objects" in report.text_of("memory", "ok")
    assert bool(report.text_of("huge pages", "ok")) == (stats["memory_huge_page_bytes"] > 0)
    assert bool(report.text_of("io_uring", "ok")) == stats["disk_io"].startswith("io_uring")
    assert ("O_DIRECT" in report.text_of("disk", "ok")) == ("O_DIRECT" in stats["disk_io"])


def test_text_gives_the_remedy_and_escapes_names(folder):
    flags = ["--memory", "100TiB", "--socket", f"{folder}/\x1b[2J/socket"]
    done = subprocess.run([PROGRAM, "doctor", *flags], capture_output=True, text=True)
    assert done.returncode == 1
    assert re.search(r"failure +memory +a store of 100 TiB.*\n +-> ask for less", done.stdout)
    assert re.search(r"failure +socket .*\\x1b\[2J.*\n +-> put the socket in", done.stdout)
    assert "2 of 8 checks failed" in done.stderr


def test_a_running_node_is_recognised_and_left_alone(folder):
    disk = ("--disk", folder / "disk", "--disk-size", "8MiB")
    ports = ("--listen", f"127.0.0.1:{free_port()}", "--http", f"127.0.0.1:{free_port()}")
    with Node(folder / "socket", "--memory", "4MiB", *disk, *ports) as node:
        store = tiffin.connect(node.address)
        store.put("key", b"value")
        store.flush()
        own = Report("--socket", node.address, *disk, *ports)
        assert own.failed == []
        assert f"pid {node.process.pid}" in own.text_of("socket", "ok")

        second = Report("--socket", folder / "other", *disk, *ports)
        assert second.failed == ["disk", "network", "http"]
        assert f"pid {node.process.pid}" in second.text_of("disk", "failure")
        assert store.get("key") == b"value"


@pytest.mark.root
def test_a_cgroup_that_is_too_small_is_named():
    files = "for f in memory.max memory/memory.limit_in_bytes; do echo 33554432 >$c/$f; done"
    cgroup = after_mounting(f"c=/sys/fs/cgroup; mount -t tmpfs none $c; mkdir $c/memory; {files}")
    message = Report("--memory", "64MiB", prefix=cgroup).text_of("memory", "failure")
    assert "the cgroup limit of 32 MiB" in message
    assert "raise the container's memory limit" in message


@pytest.mark.root
def test_folders_that_are_small_read_only_or_slow(folder):
    def on(mount, *sizes):
        disks = [f"--disk={folder}/{number}" for number in range(len(sizes))]
        prefix = after_mounting(f"mount -t {mount} none {folder}")
        return Report(*disks, "--disk-size", *sizes, prefix=prefix)

    small = on("tmpfs -o size=8m", "16MiB")
    assert "has room for 8 MiB of 16 MiB" in small.text_of("disk", "failure")
    assert "is in memory" in small.text_of("disk", "warning")
    shared = on("tmpfs -o size=8m", "6MiB", "6MiB")
    assert "/1' has room for 2 MiB of 6 MiB" in shared.text_of("disk", "failure")
    assert "Read-only file system" in on("tmpfs -o ro", "1MiB").text_of("disk", "failure")
    assert "refuses O_DIRECT" in on("ramfs", "1MiB").text_of("disk", "warning")


@pytest.mark.parametrize(
    ("flags", "check"),
    [
        ("--disk {0}/file --disk-size 8MiB", "disk"),
        ("--disk {0}/file/below --disk-size 8MiB", "disk"),
        ("--disk {0}/d --disk {0}/d/ --disk-size 8MiB", "disk"),
        ("--disk {0}/d --disk-size 100", "disk"),
        ("--max-objects 3", "memory"),
        ("--numa-node 4000000000", "numa"),
        ("--tls --plaintext --listen 127.0.0.1:0", "network"),
        ("--http nowhere", "http"),
        ("--etcd ftp://127.0.0.1", "etcd"),
    ],
)
def test_what_serve_refuses_is_a_failure(folder, flags, check):
    (folder / "file").touch()
    flags = ("--socket", folder / "socket", "--memory", "4MiB", *flags.format(folder).split())
    assert Report(*flags).failed == [check]
    assert serve_error(*flags)


def test_each_etcd_url_is_checked(folder):
    etcd, dead = Etcd(folder), f"http://127.0.0.1:{free_port()}"
    try:
        with Node(folder / "socket", "--memory", "4MiB", "--etcd", etcd.url) as node:
            report = Report("--etcd", f"{dead},{etcd.url}")
            assert report.failed == []
            assert f"{etcd.url} answers; members of the cluster 'default': 1" in report.text_of(
                "etcd", "ok"
            )
            assert f"cannot reach etcd at {dead}" in report.text_of("etcd", "warning")
            assert tiffin.connect(node.address).stats()["cluster_nodes"] == 1
    finally:
        etcd.kill()
    assert "check that it runs" in Report("--etcd", dead).text_of("etcd", "failure")


@pytest.mark.root
def test_the_cuda_module_is_tried(folder):
    assert "there and back" in Report(TIFFIN_CUDA_MODULE=str(FAKE_MODULE)).text_of("cuda", "ok")
    broken = Report(TIFFIN_CUDA_MODULE=str(folder / "absent"))
    assert "with nvcc on the PATH" in broken.text_of("cuda", "warning")
    assert broken.failed == []


def arena_of(pid):
    lines = Path(f"/proc/{pid}/numa_maps").read_text().splitlines()
    return next(line for line in lines if "tiffin-arena" in line).split()


def test_the_arena_is_bound_for_the_node_and_its_clients(folder, node):
    assert arena_of(node.process.pid)[1] == "default"
    first = re.match(r"\d+", Path(NUMA_NODES, "has_memory").read_text())[0]
    assert "can be bound" in Report("--numa-node", first).text_of("numa", "ok")
    with (
        Node(folder / "bound", "--memory", "8MiB", "--numa-node", first) as bound,
        tiffin.connect(bound.address) as store,
    ):
        assert eventually(lambda: store.stats()["memory_prefaulted_bytes"] == 8 << 20)
        store.put("key", bytes(1 << 20))
        arena = arena_of(bound.process.pid)
        assert arena[1] == f"bind:{first}"
        assert {word.split("=")[0] for word in arena if word.startswith("N")} <= {f"N{first}"}
        assert f" bind:{first} file=/memfd:tiffin-arena" in Path("/proc/self/numa_maps").read_text()


@pytest.mark.root
def test_a_numa_node_that_is_absent_small_or_forbidden_is_refused(folder):
    # Node 900 exists only in this fake sysfs, so the kernel refuses to bind to it.
    for node, free in ((0, 2048), (1, 0), (900, 65536)):
        (folder / f"node{node}").mkdir()
        fields = (f"Node {node} {name}: {free} kB\n" for name in ("MemTotal", "MemFree"))
        (folder / f"node{node}" / "meminfo").write_text("".join(fields))
    host = after_mounting(f"mount --bind {folder} {NUMA_NODES}")
    flags = ("--socket", folder / "socket", "--memory", "4MiB", "--numa-node")
    both = "node 0 has 2 MiB available, node 900 has 64 MiB available"
    assert f"NUMA node 0 cannot hold 4 MiB: {both}" in serve_error(*flags, 0, prefix=host)
    assert "there is no NUMA node 1 with memory" in serve_error(*flags, 1, prefix=host)
    assert "cpuset.mems" in serve_error(*flags, 900, prefix=host)
    assert both in Report(prefix=host).text_of("numa", "note")
