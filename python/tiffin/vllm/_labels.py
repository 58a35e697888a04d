"""Notices when one name in a cache of vLLM's has stood for different contents."""

from collections import OrderedDict
from collections.abc import Hashable

# The least recently used are forgotten beyond this, which is more than vLLM's caches hold.
_MAX_NAMES = 1 << 16


class Labels:
    """A label says what is under a name. None, and any second label, make that unknown for good."""

    def __init__(self) -> None:
        self._labels: OrderedDict[Hashable, object] = OrderedDict()

    def __contains__(self, name: Hashable) -> bool:
        return name in self._labels

    def has_only(self, name: Hashable, label: object) -> bool:
        return label is not None and self._labels.get(name, label) == label

    def put(self, name: Hashable, label: object) -> bool:
        """Returns whether the name has had no other label."""
        is_only = self.has_only(name, label)
        self._labels[name] = label if is_only else None
        self._labels.move_to_end(name)
        if len(self._labels) > _MAX_NAMES:
            self._labels.popitem(last=False)
        return is_only

    def clear(self) -> None:
        self._labels.clear()
