"""Runs servers and groups of client processes for the duration of a measurement."""

import contextlib
import multiprocessing
import os
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import tiffin

_TIMEOUT_SECONDS = 120
_EXIT_SECONDS = 5


@contextlib.contextmanager
def scratch(parent: Path | None = None) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="tiffin-bench-", dir=parent) as folder:
        yield Path(folder).absolute()


class ChildProcess(contextlib.AbstractContextManager["ChildProcess"]):
    """Runs a command in its own process group, which is killed when the `with` block ends."""

    def __init__(
        self, command: Sequence[object], environment: dict[str, str], **options: Any
    ) -> None:
        self._name = Path(str(command[0])).name
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            list(map(str, command)),
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            env={**os.environ, **environment},
            start_new_session=True,
            **options,
        )

    def await_port(self, port: int) -> None:
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        while self._process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                return
            time.sleep(0.02)
        raise self.failure(f"{self._name} did not start")

    def failure(self, what: str) -> tiffin.Error:
        """Return an error that adds the most relevant line of the process's output to `what`."""
        self.await_exit()
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").strip().splitlines() or ["no message"]
        causes = [line for line in lines if "Error: " in line] or lines
        return tiffin.Unavailable(f"{what}: {causes[-1][:300]}")

    def await_exit(self) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_SECONDS)

    def __exit__(self, *exception: object) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._log.close()


class ClientGroup(contextlib.AbstractContextManager["ClientGroup"]):
    """Controls `count` client processes of one class, which run each step concurrently."""

    def __init__(
        self, python: object, kind: str, count: int, environment: dict[str, str], **settings: Any
    ) -> None:
        self._connections, child_ends = zip(
            *(multiprocessing.Pipe() for _ in range(count)), strict=True
        )
        descriptors = [connection.fileno() for connection in child_ends]
        command = [python, "-m", "clients", kind, *descriptors]
        self._child = ChildProcess(
            command, environment, cwd=Path(__file__).parent, pass_fds=descriptors
        )
        for connection in child_ends:
            connection.close()
        self._send([settings] * count)

    def prepare(self, size: int, value_bytes: int, paged: bool = False) -> None:
        """Allocate `size` bytes of buffers, divided evenly among the clients."""
        self.run("release")
        self._size, count = size, len(self._connections)
        self._send([("prepare", (n, size // count, value_bytes, paged)) for n in range(count)])
        self.finish()

    def put_and_get(self, round_number: int) -> tuple[float, float]:
        """Run one round, verify every byte, and return the put and get throughput in GB/s."""
        self.run("fill", round_number)
        put = self.run("put")
        self.run("wipe")
        get = self.run("get")
        self.run("verify")
        self.run("clear")
        return self._size / put / 1e9, self._size / get / 1e9

    def run(self, step: str, *arguments: object) -> float:
        """Run a step, and return the seconds from the earliest start to the latest end."""
        self.start(step, *arguments)
        starts, ends, _ = zip(*self.finish(), strict=True)
        return float(max(ends) - min(starts))

    def call(self, step: str, *arguments: object) -> Any:
        """Run a step, and return the first client's result."""
        self.start(step, *arguments)
        return self.finish()[0][2]

    def start(self, step: str, *arguments: object) -> None:
        self._send([(step, arguments)] * len(self._connections))

    def finish(self) -> list[tuple[float, float, Any]]:
        replies = []
        for connection in self._connections:
            if not connection.poll(_TIMEOUT_SECONDS):
                raise tiffin.Timeout(f"a client did not reply within {_TIMEOUT_SECONDS} s")
            try:
                replies.append(connection.recv())
            except (EOFError, OSError):
                self._close_connections()
                raise self._child.failure("a client failed") from None
        return replies

    def _send(self, commands: list[Any]) -> None:
        for connection, command in zip(self._connections, commands, strict=True):
            with contextlib.suppress(OSError):  # `finish` reports the failure.
                connection.send(command)

    def _close_connections(self) -> None:
        for connection in self._connections:
            connection.close()

    def __exit__(self, *exception: object) -> None:
        # Let the clients exit cleanly first, so that LMCache's remove their files in /dev/shm.
        self._close_connections()
        self._child.await_exit()
        self._child.__exit__()
