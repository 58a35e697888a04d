"""Detects when one key of a vLLM cache has been used for different contents."""

from collections import OrderedDict
from collections.abc import Hashable

# Least recently used keys are dropped beyond this, which is more than vLLM's caches hold.
_MAX_KEYS = 1 << 16


class ContentLabels:
    """Maps a key to a label of its content. None, or a second label, marks the key as mixed."""

    def __init__(self) -> None:
        self._labels: OrderedDict[Hashable, object] = OrderedDict()

    def __contains__(self, key: Hashable) -> bool:
        return key in self._labels

    def has_only(self, key: Hashable, label: object) -> bool:
        return label is not None and self._labels.get(key, label) == label

    def put(self, key: Hashable, label: object) -> bool:
        """Returns whether the key has only ever had this label."""
        is_only = self.has_only(key, label)
        self._labels[key] = label if is_only else None
        self._labels.move_to_end(key)
        if len(self._labels) > _MAX_KEYS:
            self._labels.popitem(last=False)
        return is_only

    def clear(self) -> None:
        self._labels.clear()
