"""Defines the rows that put several working sets in a row: into a new node, and past a drive."""

import contextlib
import itertools
import time
from collections.abc import Iterator, Sequence
from functools import partial

import tiffin
from tiffin.bench.compare.clients.work import MIB, Client, address_of, allocate, libc, split
from tiffin.bench.compare.results import BASELINE, SPEED, TIFFIN, Experiment, Row, Target
from tiffin.bench.compare.rounds import Pair, Round, interleaved, paired
from tiffin.bench.compare.systems import BenchConfig, connected_node
from tiffin.bench.figures import require
from tiffin.bench.node import await_prefault, await_stats, running_node

_ARENA_PASSES = 8  # The new node's memory, in working sets. The puts fill all but one of them.
_MAX_STARTS = 3
_BLOCK_PASSES = 4
_TIMEOUT_SECONDS = 120


def experiments(config: BenchConfig) -> list[Experiment]:
    return [_new_node(config), _busy_drive(config)]


class _Source:
    """A working set of 1 MiB values. Each pass puts them under new keys, in a rotated order."""

    def __init__(self, size: int) -> None:
        client = Client()
        client.prepare(0, size, MIB, paged=False)
        client.fill(0)
        self._values = [view for batch in client.batches for view in batch.views]
        self._batch_values = len(client.batches[0].views)
        self._buffer = allocate(MIB)

    def put(self, store: tiffin.Store, passes: range) -> int:
        """Return the number of bytes put."""
        for number in passes:
            for batch in split(self._pass(number), self._batch_values):
                keys, values = zip(*batch, strict=True)
                require(all(store.put_many(keys, values)), "a put stored nothing")
        return len(passes) * len(self._values) * MIB

    def verify(self, store: tiffin.Store, passes: range) -> int:
        """Compare every value that the store still has, and return the number of bytes found."""
        found = 0
        for number in passes:
            for key, value in self._pass(number):
                if (length := store.get_into(key, self._buffer)) is not None:
                    differs = libc.memcmp(address_of(self._buffer), address_of(value), MIB)
                    require(length == MIB and not differs, "a value was read with other bytes")
                    found += length
        return found

    def _pass(self, number: int) -> list[tuple[str, memoryview]]:
        count = len(self._values)
        return [(f"{number}@{at}", self._values[(at + number) % count]) for at in range(count)]


def _new_node(config: BenchConfig) -> Experiment:
    """The time until `ready` is a row too, since a node could speed up its puts by delaying it."""
    rows = [
        Row("first pass of puts, against a warm one", SPEED, [Target((BASELINE,), 0.8)]),
        Row("start until ready, before the first pass", "s", []),
    ]

    def run_rounds() -> Iterator[Sequence[Pair]]:
        source = _Source(config.working_set)
        for _ in range(min(config.rounds, _MAX_STARTS)):
            yield _first_and_warm_pass(config, source)

    return paired(rows, run_rounds)


def _first_and_warm_pass(config: BenchConfig, source: _Source) -> list[Pair]:
    passes, started = range(_ARENA_PASSES - 1), time.perf_counter()
    with running_node(config.program, _ARENA_PASSES * config.working_set, warm=False) as node:
        ready = time.perf_counter()
        with tiffin.connect(node.address, _TIMEOUT_SECONDS) as store:

            def speed_since(since: float) -> float:
                size = source.put(store, passes)
                seconds = time.perf_counter() - since
                require(source.verify(store, passes) == size, "a value was lost")
                return size / seconds / 1e9

            first = speed_since(ready)
            await_prefault(store)
            store.invalidate()
            await_stats(store, lambda stats: stats["memory_used_bytes"] == 0, "free its memory")
            warm = speed_since(time.perf_counter())
    return [(first, warm), (ready - started, None)]


def _busy_drive(config: BenchConfig) -> Experiment:
    """The second row shows whether the drive kept up: it did not if that speed is the lower."""
    rows = [
        Row("block put, busy disk against none", SPEED, [Target((BASELINE,), 0.8)]),
        Row("block put, busy disk: written meanwhile", SPEED, []),
    ]
    factories = {
        TIFFIN: partial(_block_puts, config, has_disk=True),
        BASELINE: partial(_block_puts, config, has_disk=False),
    }
    return interleaved(rows, factories, config.rounds)


@contextlib.contextmanager
def _block_puts(config: BenchConfig, has_disk: bool) -> Iterator[Round]:
    size, firsts = config.working_set, itertools.count(step=_BLOCK_PASSES)
    source = _Source(size)
    with connected_node(config, size, 2 * size if has_disk else 0) as store:

        def run_round() -> list[float | None]:
            first = next(firsts)
            passes = range(first, first + _BLOCK_PASSES)
            before, started = store.stats()["disk_written_bytes"], time.perf_counter()
            put = source.put(store.blocks(), passes)
            seconds = time.perf_counter() - started
            written = store.stats()["disk_written_bytes"] - before
            require(source.verify(store.blocks(), passes[-1:]) > 0, "the last pass was lost")
            # Writes that were still running would slow down the other node's round.
            await_stats(store, lambda stats: stats["disk_backlog_bytes"] == 0, "end its writes")
            return [put / seconds / 1e9, written / seconds / 1e9 if has_disk else None]

        yield run_round
