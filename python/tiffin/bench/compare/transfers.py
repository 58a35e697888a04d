"""The table's rows of throughput: local memory, local disk, and reads from another node."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import partial

from tiffin.bench.compare import systems
from tiffin.bench.compare.clients.work import MIB, PAGE_BYTES
from tiffin.bench.compare.fio import Fio, fio
from tiffin.bench.compare.processes import Team
from tiffin.bench.compare.results import BASELINE, OURS, PEERS, SPEED, Row, Target, Trial
from tiffin.bench.compare.rounds import Contest, Starter
from tiffin.bench.compare.systems import Bench

Starters = dict[str, Starter[Team | Fio]]
_MEMCPY = f"{BASELINE}: memcpy"
SERVER_COPIES = "LMCache: the server copies"
_MOST_VALUES = 1 << 16


@dataclass(frozen=True)
class Shape:
    name: str
    value_bytes: int
    paged: bool = False

    def prepare(self, size: int, team: Team | Fio) -> None:
        if not self.paged:
            size = min(size, _MOST_VALUES * self.value_bytes)
        team.prepare(size, self.value_bytes, self.paged)


KIB_4, KIB_64 = Shape("4 KiB", 4 << 10), Shape("64 KiB", 64 << 10)
MIB_1, MIB_32 = Shape("1 MiB", MIB), Shape("32 MiB", 32 * MIB)
PAGES = Shape("16 KiB pages", PAGE_BYTES, paged=True)


def trials(bench: Bench) -> list[Trial]:
    return [
        _local(bench, 1),
        _local(bench, 8),
        _disk(bench),
        _remote(bench, 1, [KIB_64, MIB_1, PAGES]),
        _remote(bench, 2, [MIB_1]),
        *bench.peers.further_trials(bench),
    ]


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def transfer_trial(
    bench: Bench,
    starters: Starters,
    size: int,
    rows: Mapping[Shape, list[Row]],
    unpaged: Collection[str] = (),
    paged: Collection[str] = (),
) -> Trial:
    """A shape has the rows of its put and its get, or only that of its get.

    The systems in `unpaged` and `paged` take only such shapes.
    """

    def measure(contest: Contest[Team | Fio], shape: Shape) -> None:
        contest.measure(
            rows[shape],
            lambda team, turn: team.put_and_get(turn)[-len(rows[shape]) :],
            partial(shape.prepare, size),
            without=unpaged if shape.paged else paged,
        )

    def run() -> None:
        with Contest(starters, bench.rounds) as contest:
            for shape, of_shape in rows.items():
                if any(bench.wants(row.work) for row in of_shape):
                    measure(contest, shape)

    return Trial([row for of_shape in rows.values() for row in of_shape], run)


def _local_rows(shape: Shape, clients: int) -> list[Row]:
    put, get = "put", "get"
    put_targets = get_targets = [Target((BASELINE,)), Target(PEERS)]
    if shape.paged:
        put, get = "save", "load"
        get_targets = [Target((BASELINE,), 0.85), Target(("LMCache",), 8), Target(("Mooncake",))]
    elif shape.value_bytes >= MIB:
        put_targets = [Target((BASELINE,), 0.9), Target(PEERS)]
        get_targets = [Target((BASELINE,), 0.9), Target(PEERS, 10)]
    work = f"{shape.name}, {_counted(clients, 'client')}"
    return [
        Row(f"local {put}, {work}", SPEED, put_targets),
        Row(f"local {get}, {work}", SPEED, get_targets),
    ]


def _local(bench: Bench, clients: int) -> Trial:
    size = max(bench.working_set, clients * MIB_32.value_bytes)
    copy = partial(systems.own_team, "limits:Copy", clients, threads=systems.threads_for(clients))
    starters: Starters = {
        OURS: partial(systems.tiffin_local, bench, size, clients),
        f"{BASELINE}: streaming copy": partial(copy, streaming=True),
        _MEMCPY: partial(copy, streaming=False),
        **bench.peers.local(size, clients),
    }
    rows = {shape: _local_rows(shape, clients) for shape in (KIB_4, KIB_64, MIB_1, MIB_32, PAGES)}
    return transfer_trial(
        bench, starters, size, rows, unpaged=(_MEMCPY, "Redis"), paged=(SERVER_COPIES,)
    )


def _disk(bench: Bench) -> Trial:
    size = 2 * bench.working_set
    starters: Starters = {OURS: partial(systems.tiffin_on_disk, bench, size)}
    for jobs in (1, 4):
        starters[f"{BASELINE}: fio, {_counted(jobs, 'job')}"] = partial(fio, bench.disk, jobs)
    starters |= bench.peers.disk(bench.disk)
    ahead = Target(("LMCache",), 1)
    rows = {
        shape: [
            Row(f"disk write, {shape.name}", SPEED, [Target((BASELINE,), 0.85), ahead]),
            Row(f"disk read, {shape.name}", SPEED, [Target((BASELINE,), 0.95), ahead]),
        ]
        for shape in (KIB_64, MIB_1)
    }
    return transfer_trial(bench, starters, size, rows)


def _remote(bench: Bench, streams: int, shapes: list[Shape]) -> Trial:
    size = bench.working_set
    starters: Starters = {
        OURS: partial(systems.tiffin_remote, bench, size, streams),
        BASELINE: partial(systems.own_team, "limits:Socket", streams=streams, size=size),
        **bench.peers.remote(size),
    }
    rows = {}
    for shape in shapes:
        bounds = (0.95, 1.5) if shape == MIB_1 else (None, None)
        targets = [Target((BASELINE,), bounds[0]), Target(("Mooncake",), bounds[1])]
        work = f"remote {'load' if shape.paged else 'get'}, {shape.name}"
        rows[shape] = [Row(f"{work}, {_counted(streams, 'stream')}", SPEED, targets)]
    return transfer_trial(bench, starters, size, rows)
