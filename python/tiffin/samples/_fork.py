"""A base class for objects whose state must be reset in a forked child."""

import os
import weakref


class PerProcess:
    def __init__(self) -> None:
        self._reset()
        _ALL.add(self)

    def _reset(self) -> None:
        """Create new locks, queues and buffers. A child has none of its parent's threads."""
        raise NotImplementedError


_ALL: "weakref.WeakSet[PerProcess]" = weakref.WeakSet()


def _reset_after_fork() -> None:
    for instance in _ALL:
        instance._reset()


os.register_at_fork(after_in_child=_reset_after_fork)
