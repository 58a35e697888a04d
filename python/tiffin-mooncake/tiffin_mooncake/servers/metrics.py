"""Serves the metrics port. The master holds no keys, so it gets the figures from the nodes."""

import contextlib
from collections.abc import Callable
from http import HTTPStatus
from typing import Any

import tiffin
from tiffin_mooncake.servers.web import Request, Response, Routes, as_json

_MAX_NODES_TRIED = 3
_FORBIDDEN = Response(
    b"only the master's own host may read its metrics; start it with --tiffin_open_metrics",
    HTTPStatus.FORBIDDEN,
)
# Maps each of Mooncake's gauges to the field of NodeInfo that it sums, and to its help text.
_GAUGES = {
    "master_key_count": ("objects", "Objects in the cluster, each replica counted"),
    "master_allocated_bytes": ("memory_used_bytes", "Memory in use"),
    "master_total_capacity_bytes": (
        "memory_capacity_bytes",
        "Memory in the cluster",
    ),
    "master_allocated_file_size_bytes": ("disk_used_bytes", "Disk space in use"),
    "master_total_file_capacity_bytes": (
        "disk_capacity_bytes",
        "Disk space in the cluster",
    ),
}


class Metrics:
    def __init__(
        self,
        members: Callable[[], list[dict[str, Any]]],
        attach_to: str,
        token: bytes,
        is_open: bool,
    ) -> None:
        self._members, self._attach_to, self._token = members, attach_to, token
        self._is_open = is_open

    def routes(self) -> Routes:
        return {
            ("GET", "/get_all_segments"): self._segments,
            ("GET", "/metrics"): self._metrics,
            ("GET", "/health"): lambda _: as_json({"status": "ok", "service_ready": True}),
        }

    def _segments(self, request: Request) -> Response:
        if self._attach_to:
            names = [node.address or node.host for node in self._nodes()]
        else:
            names = [str(each.get("label") or each.get("address")) for each in self._members()]
        # SGLang waits, on any host and with no token, until the list is not empty.
        if names and not self._is_open and not request.is_from_this_user():
            names = ["hidden"]
        lines = (name if name.isprintable() else ascii(name) for name in names)
        return Response("".join(f"{line}\n" for line in lines).encode())

    def _metrics(self, request: Request) -> Response:
        if not self._is_open and not request.is_from_this_host():
            return _FORBIDDEN
        nodes = self._nodes()
        gauges = [("master_active_clients", "Clients that lend memory", len(nodes))]
        for name, (field, help_text) in _GAUGES.items():
            gauges.append((name, help_text, sum(getattr(node, field) for node in nodes)))
        text = "".join(
            f"# HELP {name} {help_text}\n# TYPE {name} gauge\n{name} {value}\n"
            for name, help_text, value in gauges
        )
        return Response(text.encode(), content_type="text/plain; version=0.0.4")

    def _nodes(self) -> list[tiffin.NodeInfo]:
        member_addresses = [f"tcp://{member.get('address')}" for member in self._members()]
        addresses = [self._attach_to] if self._attach_to else member_addresses[:_MAX_NODES_TRIED]
        for address in addresses[:-1]:
            with contextlib.suppress(tiffin.Error):
                return self._query_nodes(address)
        return self._query_nodes(addresses[-1]) if addresses else []

    def _query_nodes(self, address: str) -> list[tiffin.NodeInfo]:
        with tiffin.connect(address, token=self._token) as store:
            return store.nodes()
