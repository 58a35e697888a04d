"""Starts a real etcd, and a cluster of real nodes that have joined it."""

import contextlib
import itertools
import os
import random
import shutil
import socket
import subprocess

import tiffin
from processes import Node, eventually

LIVENESS = 3  # Seconds.
# These are below the kernel's ephemeral range, so a port stays free while its node restarts.
_ALL_PORTS = range(20000, 32000)
# Parallel test processes use separate ports.
_WORKER = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
_OWN_PORTS = _ALL_PORTS[_WORKER :: int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))]
_PORTS = itertools.cycle(random.SystemRandom().sample(_OWN_PORTS, len(_OWN_PORTS)))


def free_port():
    """Returns a new port each time, since a server may not have bound an earlier one yet."""
    while True:
        port = next(_PORTS)
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port


class Etcd:
    def __init__(self, folder, *flags, host="127.0.0.1", scheme="http", prefix=()):
        self.data = folder / "etcd"
        self.endpoint = (host, free_port())
        self.url = f"{scheme}://{host}:{self.endpoint[1]}"
        peer = f"http://127.0.0.1:{free_port()}"
        self.command = [
            *prefix,
            "etcd",
            f"--data-dir={self.data}",
            f"--listen-client-urls={self.url}",
            f"--advertise-client-urls={self.url}",
            f"--listen-peer-urls={peer}",
            f"--initial-advertise-peer-urls={peer}",
            f"--initial-cluster=default={peer}",
            "--heartbeat-interval=20",
            "--election-timeout=100",
            *map(str, flags),
        ]
        self.start()

    def start(self):
        self.process = subprocess.Popen(self.command, stderr=subprocess.DEVNULL)
        assert eventually(self._is_listening)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def wipe(self):
        shutil.rmtree(self.data)

    def back_up(self):
        self.control("snapshot", "save", self.data.with_name("backup"))

    def restore(self, token="etcd-cluster"):
        """Restores the backup. With the default token, etcd keeps its cluster id."""
        self.kill()
        self.wipe()
        flags = [flag for flag in self.command if flag.startswith(("--data-dir", "--initial-"))]
        backup = self.data.with_name("backup")
        self.control("snapshot", "restore", backup, *flags, f"--initial-cluster-token={token}")
        self.start()

    def control(self, *arguments, stdin=None):
        """Runs etcdctl against this etcd, and returns its output."""
        command = ["etcdctl", f"--endpoints={self.url}", *map(str, arguments)]
        done = subprocess.run(command, input=stdin, check=True, capture_output=True, text=True)
        return done.stdout

    def _is_listening(self):
        with socket.socket() as probe:
            return probe.connect_ex(self.endpoint) == 0


class Cluster:
    """`nodes` holds the node processes, and `stores` a local client of each."""

    def __init__(self, folder, etcd=None):
        self.folder = folder
        self.etcd = etcd or Etcd(folder)
        self.nodes, self.stores = [], []

    def add(self, *flags, memory="32MiB", disk=None, ip="127.0.0.1", **options):
        number = len(self.nodes)
        listen = f"{ip}:{free_port()}"
        flags += ("--memory", memory, "--etcd", self.etcd.url, "--listen", listen)
        if "--liveness" not in flags:
            flags += ("--liveness", LIVENESS)
        if disk:
            flags += ("--disk", self.folder / f"disk-{number}", "--disk-size", disk)
        node = Node(self.folder / f"socket-{number}", *flags, **options)
        node.listen = listen
        self.nodes.append(node)
        self.stores.append(tiffin.connect(node.address, timeout=30, streams=3))
        return self.stores[-1]

    def start(self, count, *flags, **options):
        for _ in range(count):
            self.add(*flags, **options)
        self.wait_until_healthy()
        return self.stores

    def wait_until_healthy(self, *numbers):
        """Waits until these nodes (default: all) are the only members, and all are healthy."""
        numbers = numbers or range(len(self.nodes))

        def is_healthy(number):
            health = [node.health for node in self.stores[number].nodes()]
            return health == ["ok"] * len(numbers)

        assert eventually(lambda: all(map(is_healthy, numbers)))

    def counts(self, name="objects", *numbers):
        return [self.stores[number].stats()[name] for number in numbers or range(len(self.nodes))]

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for store in self.stores:
            store.close()
        for process in (*self.nodes, self.etcd):
            process.kill()
