"""Which pages the transfers in flight are using, so that none is reused under them."""

import itertools
from collections.abc import Hashable
from typing import Any, NamedTuple

from tiffin import _native
from tiffin._options import count


class EndedJob(NamedTuple):
    owner: Any
    pages: list[int]  # Each once.
    ok: bool  # On every rank.
    abandoned: bool


class JobTracker:
    """Keeps the books for jobs that may run in other processes. For one thread at a time."""

    def __init__(self) -> None:
        self._native = _native.JobTracker()
        self._numbers = itertools.count(1)
        self._number_of: dict[Hashable, int] = {}
        self._owner_of: dict[int, Hashable] = {}

    def __len__(self) -> int:
        return len(self._native)

    @property
    def held_pages(self) -> int:
        return self._native.held_pages

    def start(self, owner: Hashable, pages: Any, *, writes: bool = False, ranks: int = 1) -> int:
        """Hold pages for a save, or with `writes` a load, until `ranks` have finished it.

        A page may be named several times, and is held once. Raises `InvalidArgument` if another
        job uses one of them and either writes.
        """
        number = self._number_of.get(owner) or next(self._numbers)
        job = self._native.start(number, bool(writes), pages, count(ranks, "ranks"))
        self._number_of[owner], self._owner_of[number] = number, owner
        return job

    def finish(self, job: int, rank: int = 0, ok: bool = True) -> EndedJob | None:
        """Report a rank's end. Gives the job at the last one, and None before and after that."""
        ended = self._native.finish(job, count(rank, "rank"), bool(ok))
        if ended is None:
            return None
        number, pages, all_ok, abandoned = ended
        owner = self._owner_of[number]
        if not self._native.jobs_of(number):
            del self._owner_of[number], self._number_of[owner]
        return EndedJob(owner, pages, all_ok, abandoned)

    def abandon(self, owner: Hashable) -> list[int]:
        """Mark the jobs of a preempted or aborted owner. They hold their pages until they end."""
        return self._native.abandon(self._number_of.get(owner, 0))

    def jobs_of(self, owner: Hashable) -> list[int]:
        return self._native.jobs_of(self._number_of.get(owner, 0))

    def jobs_using(self, pages: Any) -> list[int]:
        """What must end before these pages are written or freed."""
        return self._native.jobs_using(pages)
