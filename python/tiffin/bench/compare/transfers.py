"""Defines the throughput rows: local memory, local disk, and a cluster."""

import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import partial

from tiffin.bench.compare import systems
from tiffin.bench.compare.clients.work import MIB, PAGE_BYTES
from tiffin.bench.compare.fio import Fio, fio
from tiffin.bench.compare.processes import ClientGroup
from tiffin.bench.compare.results import BASELINE, PEERS, SPEED, TIFFIN, Experiment, Row, Target
from tiffin.bench.compare.rounds import RoundRunner, SystemFactory
from tiffin.bench.compare.systems import BenchConfig

SystemFactories = dict[str, SystemFactory[ClientGroup | Fio]]
_MEMCPY = f"{BASELINE}: memcpy"
SERVER_COPIES = "LMCache: the server copies"
_MAX_VALUES = 1 << 16
_SETTLE_SECONDS = 0.2


@dataclass(frozen=True)
class Shape:
    name: str
    value_bytes: int
    paged: bool = False

    def prepare(self, size: int, group: ClientGroup | Fio) -> None:
        if not self.paged:
            size = min(size, _MAX_VALUES * self.value_bytes)
        group.prepare(size, self.value_bytes, self.paged)


KIB_4, KIB_64 = Shape("4 KiB", 4 << 10), Shape("64 KiB", 64 << 10)
MIB_1, MIB_32 = Shape("1 MiB", MIB), Shape("32 MiB", 32 * MIB)
PAGES = Shape("16 KiB pages", PAGE_BYTES, paged=True)


def experiments(config: BenchConfig) -> list[Experiment]:
    return [
        _local(config, 1),
        _local(config, 8),
        _disk(config),
        _remote(config, 1, [KIB_64, MIB_1, PAGES]),
        _remote(config, 2, [MIB_1]),
        _cluster_puts(config),
        *config.peers.extra_experiments(config),
    ]


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def transfer_experiment(
    config: BenchConfig,
    factories: SystemFactories,
    size: int,
    rows: Mapping[Shape, list[Row]],
    unpaged: Collection[str] = (),
    paged: Collection[str] = (),
) -> Experiment:
    """Return an experiment that times puts and gets of each shape.

    `rows` gives each shape a put row and a get row, or only a get row. The systems in `unpaged`
    skip paged shapes, and those in `paged` skip the other shapes.
    """

    def measure(runner: RoundRunner[ClientGroup | Fio], shape: Shape) -> None:
        runner.measure(
            rows[shape],
            lambda group, round_number: group.put_and_get(round_number)[-len(rows[shape]) :],
            partial(shape.prepare, size),
            without=unpaged if shape.paged else paged,
        )

    def run() -> None:
        with RoundRunner(factories, config.rounds) as runner:
            for shape, shape_rows in rows.items():
                if any(config.selects(row.work) for row in shape_rows):
                    measure(runner, shape)

    return Experiment([row for shape_rows in rows.values() for row in shape_rows], run)


def _local_rows(shape: Shape, clients: int) -> list[Row]:
    put, get = "put", "get"
    put_targets = get_targets = [Target((BASELINE,)), Target(PEERS)]
    if shape.paged:
        put, get = "save", "load"
        get_targets = [Target((BASELINE,), 0.85), Target(("LMCache",), 8), Target(("Mooncake",))]
    elif shape == KIB_4:
        put_targets = [Target((BASELINE,), 0.45), Target(PEERS)]
        get_targets = [Target((BASELINE,), 0.65), Target(PEERS)]
    elif shape.value_bytes >= MIB:
        put_targets = [Target((BASELINE,), 0.9), Target(PEERS)]
        get_targets = [Target((BASELINE,), 0.9), Target(PEERS, 10)]
    work = f"{shape.name}, {_counted(clients, 'client')}"
    return [
        Row(f"local {put}, {work}", SPEED, put_targets),
        Row(f"local {get}, {work}", SPEED, get_targets),
    ]


def _local(config: BenchConfig, clients: int) -> Experiment:
    size = max(config.working_set, clients * MIB_32.value_bytes)
    copy = partial(
        systems.start_clients, "baselines:Copy", clients, threads=systems.threads_for(clients)
    )
    factories: SystemFactories = {
        TIFFIN: partial(systems.tiffin_local, config, size, clients),
        f"{BASELINE}: streaming copy": partial(copy, streaming=True),
        _MEMCPY: partial(copy, streaming=False),
        **config.peers.local(size, clients),
    }
    rows = {shape: _local_rows(shape, clients) for shape in (KIB_4, KIB_64, MIB_1, MIB_32, PAGES)}
    return transfer_experiment(
        config, factories, size, rows, unpaged=(_MEMCPY, "Redis"), paged=(SERVER_COPIES,)
    )


def _disk(config: BenchConfig) -> Experiment:
    size = 2 * config.working_set
    factories: SystemFactories = {TIFFIN: partial(systems.tiffin_on_disk, config, size)}
    for jobs in (1, 4):
        factories[f"{BASELINE}: fio, {_counted(jobs, 'job')}"] = partial(fio, config.disk, jobs)
    factories |= config.peers.disk(config.disk)
    lmcache_target = Target(("LMCache",), 1)
    rows = {
        shape: [
            Row(f"disk write, {shape.name}", SPEED, [Target((BASELINE,), 0.85), lmcache_target]),
            Row(f"disk read, {shape.name}", SPEED, [Target((BASELINE,), 0.95), lmcache_target]),
        ]
        for shape in (KIB_64, MIB_1)
    }
    return transfer_experiment(config, factories, size, rows)


def _remote(config: BenchConfig, streams: int, shapes: list[Shape]) -> Experiment:
    size = config.working_set
    factories: SystemFactories = {
        TIFFIN: partial(systems.tiffin_remote, config, size, streams),
        BASELINE: partial(systems.start_clients, "baselines:Socket", streams=streams, size=size),
        **config.peers.remote(size),
    }
    rows = {}
    for shape in shapes:
        bounds = (0.95, 1.5) if shape == MIB_1 else (None, None)
        targets = [Target((BASELINE,), bounds[0]), Target(("Mooncake",), bounds[1])]
        work = f"remote {'load' if shape.paged else 'get'}, {shape.name}"
        rows[shape] = [Row(f"{work}, {_counted(streams, 'stream')}", SPEED, targets)]
    return transfer_experiment(config, factories, size, rows)


def _cluster_puts(config: BenchConfig) -> Experiment:
    size = config.working_set
    factories = {
        TIFFIN: partial(systems.tiffin_member, config, size),
        BASELINE: partial(systems.tiffin_local, config, size, 1),
    }
    rows = {
        KIB_64: Row(f"cluster put, {KIB_64.name}", SPEED, [Target((BASELINE,), 0.8)]),
        MIB_1: Row(f"cluster put, {MIB_1.name}", SPEED, [Target((BASELINE,))]),
        PAGES: Row(f"cluster save, {PAGES.name}", SPEED, [Target((BASELINE,))]),
    }

    def run_round(group: ClientGroup, round_number: int) -> list[float]:
        put, _ = group.put_and_get(round_number)
        # The directory nodes now drop the round's location records, which would slow the next one.
        time.sleep(min(_SETTLE_SECONDS, config.seconds))
        return [put]

    def run() -> None:
        with RoundRunner(factories, config.rounds) as runner:
            for shape, row in rows.items():
                if config.selects(row.work):
                    runner.measure([row], run_round, partial(shape.prepare, size))

    return Experiment(list(rows.values()), run)
