"""A lone node or a cluster, with its clients, and what can be done to them."""

import contextlib
import multiprocessing
import os
import resource
import subprocess

import tiffin
from client import SHARED, Desk, work
from clusters import Cluster
from processes import PROGRAM, Node
from values import KEYS, Floors, new_stamp

MEMORY_BYTES = 32 << 20
DISK_BYTES = 64 << 20
FILES = ("tiffin.payloads", "tiffin.records")


class Worker:
    """A client's process, and those that take its place."""

    def __init__(self, site, address, space):
        self.site, self.address, self.space = site, address, space
        self.desk = Desk()

    def start(self):
        site, seed = self.site, self.site.random.getrandbits(64)
        replicas = min(2, len(site.nodes))
        arguments = (site.pace, self.address, self.space, site.floors, self.desk, seed, replicas)
        self.process = multiprocessing.get_context("spawn").Process(target=work, args=arguments)
        self.process.start()

    def kill(self):
        self.process.kill()
        self.process.join()
        self.desk.resting.value = False


class Site(contextlib.ExitStack):
    """The first `elders` nodes are never killed, so that a slow leak has time to show."""

    def __init__(self, folder, random, pace, nodes, elders):
        super().__init__()
        self.folder, self.random, self.pace = folder, random, pace
        self.size, self.elders = nodes, elders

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
        self.workers = [Worker(self, at, f"own-{n}") for n, at in enumerate(addresses)]
        self.floors = {worker.space: Floors() for worker in self.workers}
        for worker in self.workers:
            worker.start()
            self.callback(worker.kill)

    def check_that_all_run(self):
        for node in self.nodes:
            assert node.process.poll() is None, f"{node.address} ended: {node.process.returncode}"
        for worker in self.workers:
            assert worker.process.is_alive(), f"a client of {worker.address} failed; see above"

    def empty(self):
        if self.cluster:
            self.cluster.settle()
        for space in (SHARED, *self.floors):
            self.stores[0].namespace(space).invalidate()
        for floors in self.floors.values():
            floors.lift(range(KEYS), new_stamp())

    def faults(self):
        """Each is a context, which undoes what can be undone."""
        mortal = [self.kill_node, self.damage_records, self.cut_file, self.fill_disk]
        return [self.kill_client, self.damage_values, *(mortal if self.elders < self.size else [])]

    @contextlib.contextmanager
    def kill_client(self):
        worker = self.random.choice(self.workers[1:])
        worker.kill()
        worker.start()
        yield

    @contextlib.contextmanager
    def kill_node(self, number=None):
        node = self.nodes[self._mortal() if number is None else number]
        node.kill()
        yield
        self._start(self.nodes.index(node))

    @contextlib.contextmanager
    def damage_values(self):
        self._damage(self.random.randrange(self.size), FILES[0], 100)
        yield

    @contextlib.contextmanager
    def damage_records(self):
        with self.kill_node(number := self._mortal()):
            self._damage(number, FILES[1], 20)
            yield

    @contextlib.contextmanager
    def cut_file(self):
        path = self._path(number := self._mortal(), self.random.choice(FILES))
        os.truncate(path, self.random.randint(0, path.stat().st_size))
        yield
        self._restart(number)

    @contextlib.contextmanager
    def fill_disk(self):
        pid = self.nodes[self._mortal()].process.pid
        limit = int(DISK_BYTES ** self.random.uniform(0.5, 1))
        before = resource.prlimit(pid, resource.RLIMIT_FSIZE)
        resource.prlimit(pid, resource.RLIMIT_FSIZE, (limit, before[1]))
        yield
        resource.prlimit(pid, resource.RLIMIT_FSIZE, before)

    def _restart(self, number):
        self.check_that_all_run()
        self.nodes[number].kill()
        self._start(number)

    def _start(self, number):
        """A node refuses damage that could cost a hard pin, until an operator gives that up."""
        for command in ("repair", "accept"):
            folder = self._path(number, "")
            subprocess.run([PROGRAM, "disk", command, folder], capture_output=True, check=False)
        self.nodes[number].start()

    def _mortal(self):
        return self.random.randrange(self.elders, self.size)

    def _path(self, number, name):
        return self.folder / f"disk-{number}" / name

    def _damage(self, number, name, places):
        with self._path(number, name).open("r+b", buffering=0) as file:
            size = file.seek(0, os.SEEK_END)
            for _ in range(places):
                is_header = self.random.random() < 0.01
                file.seek(self.random.randint(0, 63 if is_header else max(0, size - 64)))
                file.write(self.random.randbytes(self.random.randint(1, 64)))
