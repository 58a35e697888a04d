"""Leases the pages that a lookup found until they are read.

SGLang does not report an abandoned hit, so its lease simply expires. A lease also counts as a use,
and starts the read from disk.
"""

import threading
from collections import OrderedDict
from collections.abc import Iterable, Sequence

import tiffin
from tiffin._adapter.plugin import PluginClient

_MAX_PAGES = 65536  # Beyond this, the oldest pages are released.


class Leases:
    """Each page keeps its latest lookup's lease alive. A lease ends when no page refers to it."""

    def __init__(self, client: PluginClient) -> None:
        self._client = client
        self._lock = threading.Lock()
        self._by_name: OrderedDict[str, tiffin.Lease] = OrderedDict()

    def hold(self, names: Sequence[str]) -> bool:
        """False if the node fails, or some pages have been evicted since the lookup."""
        if not names:
            return True
        lease = self._client.lease(names)
        if lease is None or not all(lease.held):
            return False
        with self._lock:
            for name in names:
                self._by_name[name] = lease
                self._by_name.move_to_end(name)
            while len(self._by_name) > _MAX_PAGES:
                self._by_name.popitem(last=False)
        return True

    def take(self, names: Iterable[str]) -> list[tiffin.Lease]:
        """Remove and return these pages' leases, which the reader must keep until it is done."""
        with self._lock:
            return [lease for name in names if (lease := self._by_name.pop(name, None))]
