"""Measures the transfer of samples between two processes, through a store that holds only a few.

The writer cycles through a working set that is larger than the CPU's cache. An untimed first round
compares every byte. The timed rounds check each sample's number, and that the store ends empty.
"""

import multiprocessing
import time
from collections import defaultdict
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

import tiffin
from tiffin import samples
from tiffin.bench.compare.clients.work import MIB, address_of, allocate, libc
from tiffin.bench.figures import Figure, require, summarise
from tiffin.bench.node import running_node

WORKING_SET = 512 * MIB
_SPARE_BYTES = 4096  # For a sample's header and number.
_TIMEOUT_SECONDS = 120


@dataclass(frozen=True)
class Scenario:
    count: int
    sample_bytes: int
    samples_in_store: int

    def sample(self, source: Any, number: int) -> samples.Sample:
        start = number * self.sample_bytes % WORKING_SET
        auxiliary, last = np.split(
            source[start : start + self.sample_bytes], [self.sample_bytes // 4 * 3]
        )
        return {"number": np.int64(number), "hidden_states": auxiliary, "last": last}


SCENARIOS = (Scenario(10_000, MIB, 20), Scenario(20, 256 * MIB, 3))


def _source() -> Any:
    """Return pseudo-random bytes that are the same in both processes."""
    return np.random.PCG64(0).random_raw(WORKING_SET // 8).view(np.uint8)


def _write(address: str, scenario: Scenario, commands: Connection) -> None:
    """Write the scenario once for each command. A command is the value of the `copy` argument."""
    source = _source()
    with (
        tiffin.connect(address) as store,
        samples.Writer(store, hard_pin=True, timeout=_TIMEOUT_SECONDS) as writer,
    ):
        while True:
            copy = commands.recv()
            for number in range(scenario.count):
                writer.put(f"sample-{number}", scenario.sample(source, number), copy=copy)
            writer.flush()


def _read(reader: samples.Reader, scenario: Scenario, copy: bool, source: Any = None) -> None:
    def check(sample: samples.Sample, number: int) -> None:
        require(sample["number"] == number, "a sample arrived under the wrong key")
        if source is not None:
            for name, written in scenario.sample(source, number).items():
                require(np.array_equal(sample[name], written), "a sample's bytes changed")

    for number in range(scenario.count):
        if copy:
            check(reader.take(f"sample-{number}"), number)
        else:
            with reader.borrow(f"sample-{number}") as sample:
                check(sample, number)


def _run_rounds(
    address: str, scenario: Scenario, commands: Connection, rounds: int
) -> tuple[list[float], dict[bool, list[float]]]:
    """Return the GB/s of memcpy, and of the samples with and without copies."""
    one, other, source = allocate(WORKING_SET), allocate(WORKING_SET), _source()
    baseline: list[float] = []
    speeds: dict[bool, list[float]] = defaultdict(list)
    with tiffin.connect(address) as store:
        reader = samples.Reader(store, framework="numpy", timeout=_TIMEOUT_SECONDS)
        for copy in (True, False):
            commands.send(copy)
            _read(reader, scenario, copy, source)
        for _ in range(rounds):
            started = time.perf_counter()
            for at in range(0, WORKING_SET, MIB):
                libc.memcpy(address_of(one) + at, address_of(other) + at, MIB)
            baseline.append(WORKING_SET / (time.perf_counter() - started) / 1e9)
            for copy in (True, False):
                started = time.perf_counter()
                commands.send(copy)
                _read(reader, scenario, copy)
                elapsed = time.perf_counter() - started
                speeds[copy].append(scenario.count * scenario.sample_bytes / elapsed / 1e9)
                require(store.stats()["objects"] == 0, "a sample was left in the store")
    return baseline, speeds


def _measure_one(program: str, scenario: Scenario, rounds: int) -> list[Figure]:
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    store_bytes = scenario.samples_in_store * (scenario.sample_bytes + _SPARE_BYTES)
    with running_node(program, store_bytes) as node, receiver, sender:
        writer = context.Process(target=_write, args=(node.address, scenario, receiver))
        writer.start()
        try:
            baseline, speeds = _run_rounds(node.address, scenario, sender, rounds)
        finally:
            writer.kill()
            writer.join()
    size = f"{scenario.sample_bytes // MIB} MiB"
    figures = [summarise(f"memcpy, beside samples of {size}", "GB/s", baseline)]
    for copy, method in ((True, "put and take"), (False, "copy=False and borrow")):
        rates = [speed * 1e9 / scenario.sample_bytes for speed in speeds[copy]]
        figures.append(summarise(f"{size} samples, {method}", "GB/s", speeds[copy], baseline))
        figures.append(summarise(f"{size} samples, {method}, rate", "/s", rates))
    return figures


def measure(program: str, rounds: int) -> list[Figure]:
    return [figure for one in SCENARIOS for figure in _measure_one(program, one, rounds)]
