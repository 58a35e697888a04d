"""Single calls from Python, beside a bare round trip over a Unix socket."""

import random
import socket
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable

import tiffin
from tiffin.bench.figures import Figure, require, summarise
from tiffin.bench.node import running_node

KEYS = 50_000
ROUND_TRIPS = 5_000
VALUE_BYTES = 4096
_ECHO = "import os\nwhile data := os.read(0, 64): os.write(0, data)"


def _microseconds_each(call: Callable[[str], object], keys: list[str]) -> float:
    started = time.perf_counter()
    succeeded = all(map(call, keys))
    elapsed = time.perf_counter() - started
    require(succeeded, "a call missed")
    return elapsed / len(keys) * 1e6


def measure(program: str, rounds: int) -> list[Figure]:
    keys = [f"value-{number}" for number in range(KEYS)]
    value, buffer = random.randbytes(VALUE_BYTES), bytearray(VALUE_BYTES)
    times: dict[str, list[float]] = defaultdict(list)
    ours, theirs = socket.socketpair()
    with (
        theirs,
        subprocess.Popen([sys.executable, "-c", _ECHO], stdin=theirs.fileno()),
        ours,
        running_node(program, 2 * KEYS * VALUE_BYTES) as node,
        tiffin.connect(node.address) as store,
    ):
        store.put_many(keys, [value] * KEYS)
        calls: dict[str, tuple[Callable[[str], object], int]] = {
            "socket round trip": (lambda _: ours.send(b"?") and ours.recv(64), ROUND_TRIPS),
            "one exists": (store.exists, KEYS),
            "one get_into, 4 KiB": (lambda key: store.get_into(key, buffer), KEYS),
            "one put, 4 KiB": (lambda key: store.put(key, value, overwrite=True), ROUND_TRIPS),
        }
        for _ in range(rounds):
            for name, (call, count) in calls.items():
                times[name].append(_microseconds_each(call, random.sample(keys, count)))
        require(buffer == value, "the bytes that were read differ from those that were written")
    return [summarise(name, "us", samples) for name, samples in times.items()]
