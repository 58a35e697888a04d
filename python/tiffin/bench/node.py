"""A node in another process, for the length of one measurement."""

import contextlib
import subprocess
import tempfile
import time
from collections.abc import Iterator

import tiffin

_PREFAULT_SECONDS = 600


@contextlib.contextmanager
def running_node(program: str, memory_bytes: int) -> Iterator[str]:
    """Yield the node's address, once its background pre-faulting is over."""
    with tempfile.TemporaryDirectory(prefix="tiffin-bench-") as folder:
        address = f"{folder}/socket"
        command = [program, "serve", "--socket", address, "--memory", str(memory_bytes)]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as node:
            try:
                if node.stdout is None or "ready" not in node.stdout.readline():
                    raise tiffin.Unavailable("the benchmark's node did not start")
                _await_prefault(address)
                yield address
            finally:
                node.terminate()


def _await_prefault(address: str) -> None:
    deadline = time.monotonic() + _PREFAULT_SECONDS
    with tiffin.connect(address) as store:
        while (stats := store.stats())["memory_prefaulted_bytes"] < stats["memory_capacity_bytes"]:
            if time.monotonic() > deadline:
                raise tiffin.Timeout(
                    "the node's memory was not ready in time; is the host swapping?"
                )
            time.sleep(0.05)
