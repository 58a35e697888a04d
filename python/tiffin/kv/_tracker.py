"""Tracks which pages the transfers in flight use, so that an engine does not reuse them early."""

import itertools
from collections.abc import Hashable
from typing import Any, NamedTuple

from tiffin import _native
from tiffin._options import count


class EndedJob(NamedTuple):
    owner: Any
    pages: list[int]  # Without duplicates.
    ok: bool  # Whether the job succeeded on every rank.
    abandoned: bool


class JobTracker:
    """Records jobs, which may run in other processes. Not thread-safe."""

    def __init__(self) -> None:
        self._native = _native.JobTracker()
        self._next_owner_id = itertools.count(1)
        self._id_of_owner: dict[Hashable, int] = {}
        self._owner_of_id: dict[int, Hashable] = {}

    def __len__(self) -> int:
        return len(self._native)

    @property
    def held_pages(self) -> int:
        return self._native.held_pages

    def start(self, owner: Hashable, pages: Any, *, writes: bool = False, ranks: int = 1) -> int:
        """Record a save, or with `writes` a load, which uses `pages` until all `ranks` finish it.

        A page may be listed several times, and counts once. Raises `InvalidArgument` if another job
        uses one of the pages and either job writes.
        """
        owner_id = self._id_of_owner.get(owner) or next(self._next_owner_id)
        job = self._native.start(owner_id, bool(writes), pages, count(ranks, "ranks"))
        self._id_of_owner[owner], self._owner_of_id[owner_id] = owner_id, owner
        return job

    def finish(self, job: int, rank: int = 0, ok: bool = True) -> EndedJob | None:
        """Record that `rank` finished. Return the result at the last rank's report, else None."""
        ended = self._native.finish(job, count(rank, "rank"), bool(ok))
        if ended is None:
            return None
        owner_id, pages, all_ok, abandoned = ended
        owner = self._owner_of_id[owner_id]
        if not self._native.jobs_of(owner_id):
            del self._owner_of_id[owner_id], self._id_of_owner[owner]
        return EndedJob(owner, pages, all_ok, abandoned)

    def abandon(self, owner: Hashable) -> list[int]:
        """Mark and return a preempted or aborted owner's jobs. Their pages stay in use."""
        return self._native.abandon(self._id_of_owner.get(owner, 0))

    def jobs_of(self, owner: Hashable) -> list[int]:
        return self._native.jobs_of(self._id_of_owner.get(owner, 0))

    def jobs_using(self, pages: Any) -> list[int]:
        """Return the jobs that must end before these pages are written or freed."""
        return self._native.jobs_using(pages)
