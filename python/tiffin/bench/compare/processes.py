"""Other programs, and teams of client processes, for the length of a measurement."""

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

_PATIENCE_SECONDS = 120
_EXIT_SECONDS = 5


@contextlib.contextmanager
def scratch(parent: Path | None = None) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="tiffin-bench-", dir=parent) as folder:
        yield Path(folder).absolute()


class Program(contextlib.AbstractContextManager["Program"]):
    """A command in a process group of its own, which ends with the `with` block."""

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
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while self._process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                return
            time.sleep(0.02)
        raise self.failure(f"{self._name} did not start")

    def failure(self, what: str) -> tiffin.Error:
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


class Team(contextlib.AbstractContextManager["Team"]):
    """`count` clients of one kind, which take each step together."""

    def __init__(
        self, python: object, kind: str, count: int, environment: dict[str, str], **settings: Any
    ) -> None:
        self._links, theirs = zip(*(multiprocessing.Pipe() for _ in range(count)), strict=True)
        descriptors = [link.fileno() for link in theirs]
        command = [python, "-m", "clients", kind, *descriptors]
        self._program = Program(
            command, environment, cwd=Path(__file__).parent, pass_fds=descriptors
        )
        for link in theirs:
            link.close()
        self._send([settings] * count)

    def prepare(self, size: int, value_bytes: int, paged: bool = False) -> None:
        """Share out `size` bytes."""
        self.run("release")
        self._size, count = size, len(self._links)
        self._send([("prepare", (n, size // count, value_bytes, paged)) for n in range(count)])
        self.finish()

    def put_and_get(self, turn: int) -> tuple[float, float]:
        """Their speeds in GB/s. Every byte is checked."""
        self.run("fill", turn)
        put = self.run("put")
        self.run("wipe")
        get = self.run("get")
        self.run("verify")
        self.run("clear")
        return self._size / put / 1e9, self._size / get / 1e9

    def run(self, step: str, *arguments: object) -> float:
        """The seconds from the first client's start to the last one's end."""
        self.start(step, *arguments)
        starts, ends, _ = zip(*self.finish(), strict=True)
        return float(max(ends) - min(starts))

    def ask(self, step: str, *arguments: object) -> Any:
        self.start(step, *arguments)
        return self.finish()[0][2]

    def start(self, step: str, *arguments: object) -> None:
        self._send([(step, arguments)] * len(self._links))

    def finish(self) -> list[tuple[float, float, Any]]:
        answers = []
        for link in self._links:
            if not link.poll(_PATIENCE_SECONDS):
                raise tiffin.Timeout(f"a client gave no answer in {_PATIENCE_SECONDS} s")
            try:
                answers.append(link.recv())
            except (EOFError, OSError):
                self._hang_up()
                raise self._program.failure("a client failed") from None
        return answers

    def _send(self, orders: list[Any]) -> None:
        for link, order in zip(self._links, orders, strict=True):
            with contextlib.suppress(OSError):  # `finish` says why.
                link.send(order)

    def _hang_up(self) -> None:
        for link in self._links:
            link.close()

    def __exit__(self, *exception: object) -> None:
        # LMCache's clients have files in /dev/shm to remove.
        self._hang_up()
        self._program.await_exit()
        self._program.__exit__()
