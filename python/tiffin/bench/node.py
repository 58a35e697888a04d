"""Runs nodes and clusters as child processes for the duration of a measurement."""

import contextlib
import shutil
import socket
import subprocess
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import tiffin

_AWAIT_SECONDS = 600
_recent_ports: deque[int] = deque(maxlen=16)


class NodeProcess:
    """A `tiffin serve` process, which can be killed and started again."""

    def __init__(self, program: str, address: str, memory_bytes: int, *flags: str) -> None:
        self.address = address
        self._command = [
            program,
            "serve",
            "--socket",
            address,
            "--memory",
            str(memory_bytes),
            *flags,
        ]
        self.start()

    def start(self) -> None:
        """Start the process, and return once the node is ready."""
        self._process = subprocess.Popen(
            self._command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        output = []
        with self._process.stdout or contextlib.nullcontext(()) as lines:
            for line in lines:
                if line.startswith("tiffin: ready"):
                    return
                output.append(line.strip().removeprefix("tiffin: "))
        self._process.wait()
        raise tiffin.Unavailable(f"the node did not start: {' '.join(output)}")

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()


@contextlib.contextmanager
def running_node(
    program: str, memory_bytes: int, *flags: str, warm: bool = True
) -> Iterator[NodeProcess]:
    """Yield a node, and kill it afterwards. A `warm` one has finished pre-faulting its memory."""
    with tempfile.TemporaryDirectory(prefix="tiffin-bench-") as folder:
        node = NodeProcess(program, f"{folder}/socket", memory_bytes, *flags)
        try:
            if warm:
                with tiffin.connect(node.address) as store:
                    await_prefault(store)
            yield node
        finally:
            node.kill()


@contextlib.contextmanager
def running_cluster(program: str, *memories: int) -> Iterator[list[NodeProcess]]:
    """Start etcd, and yield one clustered node for each memory size in `memories`."""
    if shutil.which("etcd") is None:
        raise tiffin.Unavailable("a cluster needs etcd; install Debian's etcd-server")
    url, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    with contextlib.ExitStack() as stack:
        command = [
            "etcd",
            f"--data-dir={stack.enter_context(tempfile.TemporaryDirectory())}",
            f"--listen-client-urls={url}",
            f"--advertise-client-urls={url}",
            f"--listen-peer-urls={peer}",
            f"--initial-advertise-peer-urls={peer}",
            f"--initial-cluster=default={peer}",
        ]
        etcd = stack.enter_context(subprocess.Popen(command, stderr=subprocess.DEVNULL))
        stack.callback(etcd.kill)
        yield [stack.enter_context(running_node(program, size, "--etcd", url)) for size in memories]


def free_port() -> int:
    """Return an unused port. Recent results are skipped, as their servers may not be bound yet."""
    while True:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = int(probe.getsockname()[1])
        if port not in _recent_ports:
            _recent_ports.append(port)
            return port


def await_prefault(store: tiffin.Store) -> None:
    await_stats(
        store,
        lambda stats: stats["memory_prefaulted_bytes"] >= stats["memory_capacity_bytes"],
        "fault in its memory",
    )


def await_stats(store: tiffin.Store, is_done: Callable[[dict[str, Any]], bool], work: str) -> None:
    """Wait until `is_done` accepts the node's stats. `work` says what the node is doing."""
    deadline = time.monotonic() + _AWAIT_SECONDS
    while not is_done(store.stats()):
        if time.monotonic() > deadline:
            raise tiffin.Timeout(
                f"the node did not {work} within {_AWAIT_SECONDS} s; is the host overloaded?"
            )
        time.sleep(0.01)
