"""`mooncake_master`: the pool's roster and policy. No key or value passes through it."""

from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace

from tiffin._native.mooncake import log
from tiffin_mooncake.client.addresses import join
from tiffin_mooncake.policy import POLICY_PATH, Policy, token
from tiffin_mooncake.servers import flags, web
from tiffin_mooncake.servers.flags import Flag, boolean, duration, number, port
from tiffin_mooncake.servers.metadata import Metadata
from tiffin_mooncake.servers.metrics import Metrics
from tiffin_mooncake.servers.roster import Roster

_YEAR_HOURS = 24 * 365
_FLAGS = {
    "port": Flag(port, 50051, "Where clients find the pool"),
    "rpc_port": Flag(port, 0, "Stands in for --port, unless it is 0"),
    "rpc_address": Flag(str, "0.0.0.0", "The address of that port"),
    "metrics_port": Flag(port, 9003, "Serves /metrics, /get_all_segments and /health"),
    "metrics_host": Flag(str, "0.0.0.0", "The address of that port"),
    "enable_http_metadata_server": Flag(boolean, False, "Opens the metadata port"),
    "http_metadata_server_port": Flag(port, 8080, "Serves /metadata and /health"),
    "http_metadata_server_host": Flag(str, "0.0.0.0", "The address of that port"),
    "default_kv_lease_ttl": Flag(duration(1), Policy.lease_ms, "How long a lookup protects a key"),
    "default_kv_soft_pin_ttl": Flag(duration(_YEAR_HOURS), Policy.soft_pin_ms, "A soft pin's life"),
    "max_kv_soft_pin_ttl": Flag(
        duration(_YEAR_HOURS), Policy.max_soft_pin_ms, "The longest that a put may ask for"
    ),
    "client_ttl": Flag(
        number(1, 600), Policy.liveness_seconds, "Seconds until a silent client is dropped"
    ),
    "enable_offload": Flag(boolean, False, "Lets clients put a disk behind their segments"),
    "enable_multi_tenants": Flag(boolean, False, "Gives each tenant_id keys of its own"),
    "tiffin_address": Flag(str, "", "A running Tiffin node to use: its socket, or tcp://HOST:PORT"),
}


def _policy_of(given: SimpleNamespace) -> Policy:
    node = given.tiffin_address
    return Policy(
        lease_ms=given.default_kv_lease_ttl,
        soft_pin_ms=given.default_kv_soft_pin_ttl,
        max_soft_pin_ms=given.max_kv_soft_pin_ttl,
        liveness_seconds=max(given.client_ttl, 2),  # A node takes no less.
        offload=given.enable_offload,
        tenants=given.enable_multi_tenants,
        attach_to=node
        if not node or node.startswith(("tcp://", "@"))
        else str(Path(node).resolve()),
    )


def _start(given: SimpleNamespace, running: ExitStack) -> str:
    policy, roster = _policy_of(given), Roster()

    def serve(host: str, flag: str, routes: web.Routes) -> str:
        return join(
            host, running.enter_context(web.serving(host, getattr(given, flag), flag, routes))
        )

    metrics = Metrics(roster, policy.attach_to, token())
    places = [f"metrics on {serve(given.metrics_host, 'metrics_port', metrics.routes())}"]
    if given.enable_http_metadata_server:
        host = given.http_metadata_server_host
        places.append(
            f"metadata on {serve(host, 'http_metadata_server_port', Metadata().routes())}"
        )
    routes = {**roster.routes(), ("GET", POLICY_PATH): lambda _: web.as_json(asdict(policy))}
    address = serve(given.rpc_address, "rpc_port" if given.rpc_port else "port", routes)
    log(f"there is no token: whoever reaches {address} can join the pool, or disturb it")
    return ", ".join([address, *places])


def main() -> int:
    return flags.run("mooncake_master", _FLAGS, _start)
