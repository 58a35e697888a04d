"""Systems take turns at the same work, and one that fails costs only its own cells."""

import contextlib
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Generic, TypeVar

import tiffin
from tiffin.bench.compare.results import Row

T = TypeVar("T")
Starter = Callable[[], contextlib.AbstractContextManager[T]]
FAILURES = (tiffin.Error, OSError)


class Contest(contextlib.AbstractContextManager["Contest[T]"], Generic[T]):
    """Each system starts when it is first needed, and anew after a failure."""

    def __init__(self, starters: Mapping[str, Starter[T]], rounds: int) -> None:
        self._starters, self._rounds = starters, rounds
        self._running: dict[str, tuple[T, contextlib.ExitStack]] = {}
        self._unable_to_start: dict[str, Exception] = {}

    def measure(
        self,
        rows: Sequence[Row],
        play: Callable[[T, int], Sequence[float]],
        prepare: Callable[[T], object] = lambda _: None,
        without: Collection[str] = (),
    ) -> None:
        """`play` takes a round's number, and gives a sample for each row. Round 0 only warms up."""
        samples: dict[str, list[Sequence[float]]] = {
            name: [] for name in self._starters if name not in without
        }
        for turn in range(self._rounds + 1):
            for name in list(samples)[:: -1 if turn % 2 else 1]:
                try:
                    system = self._start(name)
                    if turn == 0:
                        prepare(system)
                    samples[name].append(play(system, turn))
                except FAILURES as error:
                    del samples[name]
                    self._stop(name)
                    for row in rows:
                        row.failures[name] = str(error)
        for name, of_rounds in samples.items():
            for row, values in zip(rows, zip(*of_rounds[1:], strict=True), strict=True):
                row.samples[name] = list(values)

    def _start(self, name: str) -> T:
        if name in self._unable_to_start:
            raise self._unable_to_start[name]
        if name not in self._running:
            stack = contextlib.ExitStack()
            try:
                self._running[name] = stack.enter_context(self._starters[name]()), stack
            except FAILURES as error:
                self._unable_to_start[name] = error
                raise
        return self._running[name][0]

    def _stop(self, name: str) -> None:
        if name in self._running:
            self._running.pop(name)[1].close()

    def __exit__(self, *exception: object) -> None:
        with contextlib.ExitStack() as all_of_them:
            for name in self._running:
                all_of_them.callback(self._stop, name)
