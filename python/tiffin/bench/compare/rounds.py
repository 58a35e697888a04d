"""Runs the same workload on several systems in interleaved rounds."""

import contextlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Generic, TypeVar

import tiffin
from tiffin.bench.compare.results import BASELINE, TIFFIN, Experiment, Row

T = TypeVar("T")
SystemFactory = Callable[[], contextlib.AbstractContextManager[T]]
# Runs one round, and returns a sample for each row, or None where the system has no figure.
Round = Callable[[], Sequence[float | None]]
Pair = tuple[float, float | None]  # Tiffin's sample, and the baseline's if the row has one.
FAILURES = (tiffin.Error, OSError)


class RoundRunner(contextlib.AbstractContextManager["RoundRunner[T]"], Generic[T]):
    """Starts each system on first use, and restarts it after a failure.

    A failure affects only that system's results, and only in the rows being measured.
    """

    def __init__(self, factories: Mapping[str, SystemFactory[T]], rounds: int) -> None:
        self._factories, self._rounds = factories, rounds
        self._running: dict[str, tuple[T, contextlib.ExitStack]] = {}
        self._start_errors: dict[str, Exception] = {}

    def measure(
        self,
        rows: Sequence[Row],
        run_round: Callable[[T, int], Sequence[float | None]],
        prepare: Callable[[T], object] = lambda _: None,
        without: Collection[str] = (),
    ) -> None:
        """Fill `rows` with samples from every system that is not in `without`.

        `run_round` takes a system and a round number, and returns a sample for each row. Round 0 is
        a warm-up. The order of the systems alternates between rounds.
        """
        samples: dict[str, list[Sequence[float | None]]] = {
            name: [] for name in self._factories if name not in without
        }
        for round_number in range(self._rounds + 1):
            for name in list(samples)[:: -1 if round_number % 2 else 1]:
                try:
                    system = self._start(name)
                    if round_number == 0:
                        prepare(system)
                    samples[name].append(run_round(system, round_number))
                except FAILURES as error:
                    del samples[name]
                    self._stop(name)
                    for row in rows:
                        row.failures[name] = str(error)
        for name, per_round in samples.items():
            _add_samples(rows, name, per_round[1:])

    def _start(self, name: str) -> T:
        if name in self._start_errors:
            raise self._start_errors[name]
        if name not in self._running:
            stack = contextlib.ExitStack()
            try:
                self._running[name] = stack.enter_context(self._factories[name]()), stack
            except FAILURES as error:
                self._start_errors[name] = error
                raise
        return self._running[name][0]

    def _stop(self, name: str) -> None:
        if name in self._running:
            self._running.pop(name)[1].close()

    def __exit__(self, *exception: object) -> None:
        with contextlib.ExitStack() as stack:
            for name in self._running:
                stack.callback(self._stop, name)


def interleaved(
    rows: list[Row], factories: Mapping[str, SystemFactory[Round]], rounds: int
) -> Experiment:
    """Return an experiment in which the systems take turns."""

    def run() -> None:
        with RoundRunner(factories, rounds) as runner:
            runner.measure(rows, lambda run_round, _: run_round())

    return Experiment(rows, run)


def paired(rows: list[Row], run_rounds: Callable[[], Iterable[Sequence[Pair]]]) -> Experiment:
    """Return an experiment without a warm-up, in which each round measures its own baseline."""

    def run() -> None:
        try:
            rounds = list(run_rounds())
        except FAILURES as error:
            for row in rows:
                row.failures[TIFFIN] = str(error)
            return
        _add_samples(rows, TIFFIN, [[ours for ours, _ in pairs] for pairs in rounds])
        _add_samples(rows, BASELINE, [[theirs for _, theirs in pairs] for pairs in rounds])

    return Experiment(rows, run)


def _add_samples(
    rows: Sequence[Row], system: str, rounds: Sequence[Sequence[float | None]]
) -> None:
    for row, values in zip(rows, zip(*rounds, strict=True), strict=True):
        if samples := [value for value in values if value is not None]:
            row.samples[system] = samples
