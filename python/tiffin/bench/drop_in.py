"""One script on Mooncake Store and on tiffin-mooncake, with the writer and the reader apart."""

import contextlib
import json
import os
import socket
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tiffin
from tiffin.bench import drop_in_worker
from tiffin.bench.drop_in_worker import BATCH, LOOKUPS, VALUE_BYTES
from tiffin.bench.figures import Figure, require, summarise

# By who lends the pool. Mooncake copies locally only in that process.
_STEPS_SHOWN = {
    "the writer": ("put", "get", "hit", "miss"),
    "a third process": ("put", "get"),
    "the reader": ("get",),
    "each": ("put", "get", "hit", "miss"),
}
_NAMES = {"put": "put", "get": "get", "hit": "is_exist, a hit", "miss": "is_exist, a miss"}
_START_SECONDS = 30
_WARM_UP_ROUNDS = 2


def measure(program: str, peer: str | None, working_set: int, rounds: int) -> list[Figure]:
    """`peer` is a virtual environment that has Mooncake's own wheel."""
    if peer is None:
        raise tiffin.InvalidArgument("give --mooncake, an environment that has Mooncake's wheel")
    batch_bytes = BATCH * VALUE_BYTES
    moved = max(working_set // batch_bytes, 1) * batch_bytes
    figures = []
    for lender, steps in _STEPS_SHOWN.items():
        with contextlib.ExitStack() as running:
            pools = [
                _Pool(programs, lender, moved, running)
                for programs in (Path(peer) / "bin", Path(program).parent)
            ]
            for turn in range(_WARM_UP_ROUNDS + rounds):
                for pool in pools if turn % 2 else reversed(pools):
                    pool.run_round(turn)
        for step in steps:
            theirs, ours = (pool.seconds[step][_WARM_UP_ROUNDS:] for pool in pools)
            figures += _compare(f"{_NAMES[step]}; {lender} lends", step, moved, theirs, ours)
    return figures


def _compare(
    name: str, step: str, moved: int, theirs: list[float], ours: list[float]
) -> list[Figure]:
    if step in ("put", "get"):
        unit, amount = "GB/s", moved / 1e9
    else:
        unit, amount = "k/s", LOOKUPS / 1e3
    their_rates, our_rates = ([amount / seconds for seconds in each] for each in (theirs, ours))
    return [
        summarise(f"Mooncake {name}", unit, their_rates),
        summarise(f"Tiffin {name}", unit, our_rates, their_rates),
    ]


class _Pool:
    """A master and its clients, from the commands in `programs`."""

    def __init__(
        self, programs: Path, lender: str, moved: int, running: contextlib.ExitStack
    ) -> None:
        self.seconds: dict[str, list[float]] = defaultdict(list)
        self._programs, self._running = programs, running
        self._log = running.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
        self._master = self._start_master()
        segments = defaultdict(int, {lender: moved * 3 // 2})
        if lender == "each":
            segments = defaultdict(lambda: moved)
        if lender == "a third process":
            self._start_worker(segments[lender], 0)
        self._writer = self._start_worker(segments["the writer"], moved)
        self._reader = self._start_worker(segments["the reader"], moved)

    def run_round(self, turn: int) -> None:
        written = self._step(self._writer, "put", turn)
        require(self._step(self._reader, "get", turn) == written, "the bytes read are those put")
        for step in ("hit", "miss", "clear"):
            self._step(self._reader, step, turn)

    def _step(self, worker: "subprocess.Popen[str]", step: str, turn: int) -> int:
        print(step, turn, file=worker.stdin, flush=True)
        seconds, checksum = self._answer(worker)
        self.seconds[step].append(seconds)
        return int(checksum)

    def _answer(self, worker: "subprocess.Popen[str]") -> Any:
        if worker.stdout and (line := worker.stdout.readline()):
            return json.loads(line)
        raise self._failure()

    def _failure(self) -> tiffin.Error:
        self._log.seek(0)
        return tiffin.Unavailable(
            f"a process of {self._programs} failed: {self._log.read()[-500:]}"
        )

    def _start_worker(self, segment: int, buffer: int) -> "subprocess.Popen[str]":
        script = ["-I", drop_in_worker.__file__, self._master, str(segment), str(buffer)]
        worker = self._running.enter_context(self._process("python3", *script))
        self._answer(worker)
        return worker

    def _start_master(self) -> str:
        port = _free_port()
        flags = ["--rpc_address=127.0.0.1", f"--port={port}"]
        flags += ["--metrics_host=127.0.0.1", f"--metrics_port={_free_port()}"]
        self._running.enter_context(self._process("mooncake_master", *flags))
        deadline = time.monotonic() + _START_SECONDS
        while time.monotonic() < deadline:
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                return f"127.0.0.1:{port}"
            time.sleep(0.05)
        raise self._failure()

    @contextlib.contextmanager
    def _process(self, command: str, *words: str) -> Iterator["subprocess.Popen[str]"]:
        with subprocess.Popen(
            [self._programs / command, *words],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
            env={**os.environ, "MC_TCP_BIND_ADDRESS": "127.0.0.1"},
        ) as process:
            try:
                yield process
            finally:
                process.kill()


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])
