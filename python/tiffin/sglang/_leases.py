"""Keeps the pages that a lookup has found until they are read.

SGLang does not say when it gives a hit up, so such a lease runs out. A lease also counts as a use,
and starts the read from disk.
"""

import threading
from collections import OrderedDict
from collections.abc import Iterable, Sequence

import tiffin
from tiffin._adapter.plugin import PluginClient

_MAX_PAGES = 65536  # Beyond it, the oldest are let go.


class Leases:
    """A page is under its latest lookup's lease. One with no page left ends by being dropped."""

    def __init__(self, client: PluginClient) -> None:
        self._client = client
        self._lock = threading.Lock()
        self._by_name: OrderedDict[str, tiffin.Lease] = OrderedDict()

    def hold(self, names: Sequence[str]) -> bool:
        """False if the node does not answer, or some have gone since they were found."""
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
        """The leases of these pages, for their reader to keep until it is done."""
        with self._lock:
            return [lease for name in names if (lease := self._by_name.pop(name, None))]
