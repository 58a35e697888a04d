"""Runs a standalone node or a cluster with its clients, and injects faults into them."""

import contextlib
import multiprocessing
import os
import resource
import subprocess

import tiffin
from client import SHARED, SharedState, run_client
from clusters import Cluster
from processes import PROGRAM, Node
from values import KEYS, MinStamps, new_stamp

MEMORY_BYTES = 32 << 20
DISK_BYTES = 64 << 20
FILES = ("tiffin.payloads", "tiffin.records")


class Worker:
    """Runs one client process, which can be killed and started again."""

    def __init__(self, deployment, address, namespace):
        self.deployment, self.address, self.namespace = deployment, address, namespace
        self.state = SharedState()

    def start(self):
        deployment, seed = self.deployment, self.deployment.random.getrandbits(64)
        replicas = min(2, len(deployment.nodes))
        arguments = (
            deployment.rate,
            self.address,
            self.namespace,
            deployment.min_stamps,
            self.state,
            seed,
            replicas,
        )
        self.process = multiprocessing.get_context("spawn").Process(
            target=run_client, args=arguments
        )
        self.process.start()

    def kill(self):
        self.process.kill()
        self.process.join()
        self.state.paused.value = False


class Deployment(contextlib.ExitStack):
    """The first `protected` nodes are never killed, so that a slow leak has time to show."""

    def __init__(self, folder, random, rate, nodes, protected):
        super().__init__()
        self.folder, self.random, self.rate = folder, random, rate
        self.size, self.protected = nodes, protected

    def start(self):
        self.folder.mkdir()
        log = self.enter_context((self.folder / "log").open("a"))
        if self.size == 1:
            disk = ("--disk", self.folder / "disk-0", "--disk-size", DISK_BYTES)
            node = Node(self.folder / "socket", "--memory", MEMORY_BYTES, *disk, stderr=log)
            self.cluster, self.nodes = None, [self.enter_context(node)]
            self.stores = [self.enter_context(tiffin.connect(node.address, timeout=30))]
            addresses = [node.address] * 2
        else:
            self.cluster = self.enter_context(Cluster(self.folder))
            self.cluster.start(self.size, memory=MEMORY_BYTES, disk=DISK_BYTES, stderr=log)
            self.nodes, self.stores = self.cluster.nodes, self.cluster.stores
            addresses = [node.address for node in self.nodes] + [f"tcp://{self.nodes[0].listen}"]
        self.workers = [Worker(self, address, f"own-{n}") for n, address in enumerate(addresses)]
        self.min_stamps = {worker.namespace: MinStamps() for worker in self.workers}
        for worker in self.workers:
            worker.start()
            self.callback(worker.kill)

    def check_processes(self):
        for node in self.nodes:
            assert node.process.poll() is None, f"{node.address} ended: {node.process.returncode}"
        for worker in self.workers:
            assert worker.process.is_alive(), f"a client of {worker.address} failed; see above"

    def empty(self):
        if self.cluster:
            self.cluster.wait_until_healthy()
        for namespace in (SHARED, *self.min_stamps):
            self.stores[0].namespace(namespace).invalidate()
        for min_stamps in self.min_stamps.values():
            min_stamps.raise_to(range(KEYS), new_stamp())

    def faults(self):
        """Returns context managers that inject a fault, and on exit undo it if possible."""
        fatal = [self.kill_node, self.corrupt_records, self.truncate_file, self.fill_disk]
        return [
            self.kill_client,
            self.corrupt_values,
            *(fatal if self.protected < self.size else []),
        ]

    @contextlib.contextmanager
    def kill_client(self):
        worker = self.random.choice(self.workers[1:])
        worker.kill()
        worker.start()
        yield

    @contextlib.contextmanager
    def kill_node(self, number=None):
        node = self.nodes[self._pick_victim() if number is None else number]
        node.kill()
        yield
        self._start(self.nodes.index(node))

    @contextlib.contextmanager
    def corrupt_values(self):
        self._corrupt(self.random.randrange(self.size), FILES[0], 100)
        yield

    @contextlib.contextmanager
    def corrupt_records(self):
        with self.kill_node(number := self._pick_victim()):
            self._corrupt(number, FILES[1], 20)
            yield

    @contextlib.contextmanager
    def truncate_file(self):
        path = self._path(number := self._pick_victim(), self.random.choice(FILES))
        os.truncate(path, self.random.randint(0, path.stat().st_size))
        yield
        self._restart(number)

    @contextlib.contextmanager
    def fill_disk(self):
        pid = self.nodes[self._pick_victim()].process.pid
        limit = int(DISK_BYTES ** self.random.uniform(0.5, 1))
        before = resource.prlimit(pid, resource.RLIMIT_FSIZE)
        resource.prlimit(pid, resource.RLIMIT_FSIZE, (limit, before[1]))
        yield
        resource.prlimit(pid, resource.RLIMIT_FSIZE, before)

    def _restart(self, number):
        self.check_processes()
        self.nodes[number].kill()
        self._start(number)

    def _start(self, number):
        """Repairs first: a node refuses to start on corruption that could lose a hard pin."""
        for command in ("repair", "accept"):
            folder = self._path(number, "")
            subprocess.run([PROGRAM, "disk", command, folder], capture_output=True, check=False)
        self.nodes[number].start()

    def _pick_victim(self):
        return self.random.randrange(self.protected, self.size)

    def _path(self, number, name):
        return self.folder / f"disk-{number}" / name

    def _corrupt(self, number, name, places):
        with self._path(number, name).open("r+b", buffering=0) as file:
            size = file.seek(0, os.SEEK_END)
            for _ in range(places):
                is_header = self.random.random() < 0.01
                file.seek(self.random.randint(0, 63 if is_header else max(0, size - 64)))
                file.write(self.random.randbytes(self.random.randint(1, 64)))
