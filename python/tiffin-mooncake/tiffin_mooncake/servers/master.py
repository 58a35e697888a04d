"""`mooncake_master`: the pool's roster and policy. No key or value passes through it."""

import fcntl
import functools
import os
import socket
import struct
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace

from tiffin import InvalidArgument
from tiffin_mooncake import _native, values
from tiffin_mooncake.client.addresses import join
from tiffin_mooncake.policy import POLICY_ENTRY, Policy, cluster_in_etcd
from tiffin_mooncake.roster_client import RosterClient
from tiffin_mooncake.security import Security
from tiffin_mooncake.servers import command, web
from tiffin_mooncake.servers.master_flags import FLAGS, NO_SHARED_FILES
from tiffin_mooncake.servers.metadata import Metadata
from tiffin_mooncake.servers.metrics import Metrics
from tiffin_mooncake.servers.roster import MAX_LEASE_SECONDS, Roster
from tiffin_mooncake.servers.state import claim_state

_SHORTEST_LIVENESS = 2
_SIOCGIFADDR = 0x8915


def policy_of(given: SimpleNamespace) -> Policy:
    for name in ("MOONCAKE_ENABLE_DFS", "MOONCAKE_DFS_ENABLED"):
        if values.variable(name, values.boolean, False):
            raise InvalidArgument(f"{name} cannot be honoured: {NO_SHARED_FILES}")
    if given.client_ttl > MAX_LEASE_SECONDS:
        _native.log(
            f"a silent client is dropped after {MAX_LEASE_SECONDS} s, not {given.client_ttl}; it "
            "joins again when it answers"
        )
    return Policy(
        lease_ms=given.default_kv_lease_ttl,
        soft_pin_ms=given.default_kv_soft_pin_ttl,
        max_soft_pin_ms=given.max_kv_soft_pin_ttl,
        liveness_seconds=min(max(given.client_ttl, _SHORTEST_LIVENESS), MAX_LEASE_SECONDS),
        offload=given.enable_offload,
        tenants=given.enable_multi_tenants,
        evict_soft_pins=given.allow_evict_soft_pinned_objects,
        evict_from_disk=given.enable_disk_eviction,
        attach_to=_running_node(given),
        etcd=_etcd_endpoints(given),
        cluster_id=given.cluster_id,
    )


def _running_node(given: SimpleNamespace) -> str:
    node: str = given.tiffin_address
    for name, protects, remedy in (
        (
            "default_kv_lease_ttl",
            "default_kv_lease_ttl" in given.given,
            "start the nodes with --lookup-lease-ms",
        ),
        (
            "allow_evict_soft_pinned_objects",
            not given.allow_evict_soft_pinned_objects,
            "put with_hard_pin",
        ),
        ("enable_disk_eviction", not given.enable_disk_eviction, "put with_hard_pin"),
    ):
        if node and protects:
            raise InvalidArgument(
                f"{name} does not reach the nodes of --tiffin_address; remove it, and {remedy}"
            )
    return node if not node or node.startswith(("tcp://", "@")) else str(Path(node).resolve())


def _etcd_endpoints(given: SimpleNamespace) -> str:
    if not given.enable_ha:
        return ""
    endpoints: str = given.ha_backend_connstring or given.etcd_endpoints
    if given.ha_backend_type.lower() != "etcd" or not endpoints:
        raise InvalidArgument(
            "enable_ha needs etcd; give --ha_backend_type=etcd and --etcd_endpoints, or remove it: "
            "the pool goes on while its master restarts"
        )
    return endpoints


def _address_of(interface: str) -> str:
    try:
        with socket.socket(type=socket.SOCK_DGRAM) as trial:
            answer = fcntl.ioctl(trial, _SIOCGIFADDR, struct.pack("40s", os.fsencode(interface)))
    except OSError as error:
        names = ", ".join(name for _, name in socket.if_nameindex())
        raise InvalidArgument(
            f"rpc_interface {interface!r} has no IPv4 address ({error.strerror}); give one of "
            f"{names}"
        ) from None
    return socket.inet_ntoa(answer[20:24])


def _start(given: SimpleNamespace, running: ExitStack) -> str:
    policy, security = policy_of(given), Security.of_pool()
    host = _address_of(given.rpc_interface) if given.rpc_interface else given.rpc_address
    port_flag = "rpc_port" if given.rpc_port else "port"

    # The ports are taken first, so that a second master on the same ports changes nothing.
    def listen(host: str, flag: str, certificate: bytes = b"") -> web.Server:
        return running.enter_context(web.Server(host, getattr(given, flag), flag, certificate))

    servers = {"metrics": listen(given.metrics_host, "metrics_port")}
    if given.enable_http_metadata_server:
        servers["metadata"] = listen(given.http_metadata_server_host, "http_metadata_server_port")
    server = listen(host, port_flag, security.certificate)

    if policy.etcd:
        etcd = RosterClient.of_etcd(policy.etcd, cluster_in_etcd(policy.cluster_id), security)
        etcd.write(POLICY_ENTRY, asdict(policy))
        roster = Roster(policy, None)
    else:
        folder = Path(os.fsdecode(_native.state_folder()), "mooncake-masters")
        state = claim_state(folder, server.port, policy.cluster_id, policy.offload, running)
        roster = Roster(policy, state)

    members = functools.partial(etcd.read, "members/") if policy.etcd else roster.members
    is_open = not security.token
    node_token = Security.of_running_node().token if policy.attach_to else security.token
    metrics = Metrics(members, policy.attach_to, node_token, is_open or given.tiffin_open_metrics)
    servers["metrics"].start(metrics.routes())
    if "metadata" in servers:
        servers["metadata"].start(Metadata(is_open or given.tiffin_open_metadata).routes())
    server.start(roster.routes())
    _native.log(
        "TIFFIN_INSECURE is set: whoever reaches the pool's ports can read and change it"
        if is_open
        else f"clients on other hosts need a copy of the token in {security.token_path!r}"
    )
    places = [f"{name} on {join(each.host, each.port)}" for name, each in servers.items()]
    return ", ".join([join(server.host, server.port), *places])


def main() -> int:
    return command.run("mooncake_master", FLAGS, _start)
