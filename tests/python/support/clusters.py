"""Real etcd, and real nodes that have joined it."""

import contextlib
import itertools
import random
import shutil
import socket
import subprocess

import tiffin
from processes import Node, eventually

LIVENESS = 3  # Seconds.
# Below those that the kernel hands out, so that a port stays free over a restart.
_PORTS = itertools.cycle(random.SystemRandom().sample(range(20000, 32000), 12000))


def free_port():
    """Not one that was given before, which its server may have yet to bind."""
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
        assert eventually(self._listens)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def wipe(self):
        shutil.rmtree(self.data)

    def back_up(self):
        self.control("snapshot", "save", self.data.with_name("backup"))

    def restore(self, token="etcd-cluster"):
        """Goes back to the backup. With the default token, etcd keeps its cluster's id."""
        self.kill()
        self.wipe()
        same = [word for word in self.command if word.startswith(("--data-dir", "--initial-"))]
        backup = self.data.with_name("backup")
        self.control("snapshot", "restore", backup, *same, f"--initial-cluster-token={token}")
        self.start()

    def control(self, *words):
        command = ["etcdctl", f"--endpoints={self.url}", *map(str, words)]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout

    def _listens(self):
        with socket.socket() as probe:
            return probe.connect_ex(self.endpoint) == 0


class Cluster:
    """`nodes` are processes, and `stores` a local client of each."""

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
        self.settle()
        return self.stores

    def settle(self, *numbers):
        """Waits until these nodes, or all, are the whole cluster and are well."""
        numbers = numbers or range(len(self.nodes))

        def is_settled(number):
            health = [node.health for node in self.stores[number].nodes()]
            return health == ["ok"] * len(numbers)

        assert eventually(lambda: all(map(is_settled, numbers)))

    def counts(self, name="objects", *numbers):
        return [self.stores[number].stats()[name] for number in numbers or range(len(self.nodes))]

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for store in self.stores:
            store.close()
        for process in (*self.nodes, self.etcd):
            process.kill()
