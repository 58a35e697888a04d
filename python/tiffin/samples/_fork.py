"""State that a forked child must not share with its parent."""

import os
import weakref


class PerProcess:
    def __init__(self) -> None:
        self._start_afresh()
        _ALL.add(self)

    def _start_afresh(self) -> None:
        """Make all locks, queues and buffers anew. A child has none of its parent's threads."""
        raise NotImplementedError


_ALL: "weakref.WeakSet[PerProcess]" = weakref.WeakSet()


def _forget_parents_work() -> None:
    for one in _ALL:
        one._start_afresh()


os.register_at_fork(after_in_child=_forget_parents_work)
