"""The connector's client. Without an `address` it uses this host's node, starting it if needed."""

from functools import partial

import tiffin
from tiffin._adapter.client import ReconnectingClient
from tiffin.vllm._host_node import join_or_start
from tiffin.vllm._log import log, rate_limited
from tiffin.vllm._settings import Settings

# A node rounds its sizes, and keeps a part of each disk for itself.
_SIZE_TOLERANCE = 0.1


class ConnectorClient(ReconnectingClient):
    def __init__(self, settings: Settings, logs_node: bool = False) -> None:
        start_node = None if settings.address else partial(join_or_start, settings)
        super().__init__(settings, rate_limited, start_node, settings.gpu_direct)
        self._wanted_sizes = {"memory": settings.memory, "disk": settings.disk_size}
        self._logs_node = logs_node

    def _on_connect(self, store: tiffin.Store) -> None:
        if not self._logs_node:
            return
        stats = store.stats()
        sizes = {tier: stats.get(f"{tier}_capacity_bytes", 0) for tier in self._wanted_sizes}
        log.info(
            "Tiffin: this engine uses the node at %s, with %s of memory and %s of disk",
            store.address,
            *map(_in_mebibytes, sizes.values()),
        )
        for tier, wanted in self._wanted_sizes.items():
            if wanted and abs(sizes[tier] - int(wanted)) > int(wanted) * _SIZE_TOLERANCE:
                log.warning(
                    "Tiffin: the setting `%s` is not applied, because the node was already running "
                    "with %s; restart the node to change that",
                    tier,
                    _in_mebibytes(sizes[tier]),
                )


def _in_mebibytes(size: int) -> str:
    return f"{size >> 20:,} MiB"
