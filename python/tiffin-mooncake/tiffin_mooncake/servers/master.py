"""Implements `mooncake_master`, which serves the membership and policy, but no keys or values."""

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
from tiffin_mooncake.membership_client import MembershipClient
from tiffin_mooncake.policy import POLICY_ENTRY, Policy, etcd_cluster_name
from tiffin_mooncake.security import Security
from tiffin_mooncake.servers import command, web
from tiffin_mooncake.servers.master_flags import FLAGS, NO_SHARED_FILES
from tiffin_mooncake.servers.membership import MAX_LEASE_SECONDS, MembershipStore
from tiffin_mooncake.servers.metadata import Metadata
from tiffin_mooncake.servers.metrics import Metrics
from tiffin_mooncake.servers.state import claim_state

_MIN_LIVENESS_SECONDS = 2
_SIOCGIFADDR = 0x8915


def policy_of(options: SimpleNamespace) -> Policy:
    for name in ("MOONCAKE_ENABLE_DFS", "MOONCAKE_DFS_ENABLED"):
        if values.variable(name, values.boolean, False):
            raise InvalidArgument(f"{name} cannot be honoured: {NO_SHARED_FILES}")
    if options.client_ttl > MAX_LEASE_SECONDS:
        _native.log(
            f"an unresponsive client is removed after {MAX_LEASE_SECONDS} s, not "
            f"{options.client_ttl}; it rejoins when it responds again"
        )
    return Policy(
        lease_ms=options.default_kv_lease_ttl,
        soft_pin_ms=options.default_kv_soft_pin_ttl,
        max_soft_pin_ms=options.max_kv_soft_pin_ttl,
        liveness_seconds=min(max(options.client_ttl, _MIN_LIVENESS_SECONDS), MAX_LEASE_SECONDS),
        offload=options.enable_offload,
        tenants=options.enable_multi_tenants,
        evict_soft_pins=options.allow_evict_soft_pinned_objects,
        evict_from_disk=options.enable_disk_eviction,
        attach_to=_running_node(options),
        etcd=_etcd_endpoints(options),
        cluster_id=options.cluster_id,
    )


def _running_node(options: SimpleNamespace) -> str:
    node: str = options.tiffin_address
    for name, protects, remedy in (
        (
            "default_kv_lease_ttl",
            "default_kv_lease_ttl" in options.given,
            "start the nodes with --lookup-lease-ms",
        ),
        (
            "allow_evict_soft_pinned_objects",
            not options.allow_evict_soft_pinned_objects,
            "put with_hard_pin",
        ),
        ("enable_disk_eviction", not options.enable_disk_eviction, "put with_hard_pin"),
    ):
        if node and protects:
            raise InvalidArgument(
                f"{name} does not reach the nodes of --tiffin_address; remove it, and {remedy}"
            )
    return node if not node or node.startswith(("tcp://", "@")) else str(Path(node).resolve())


def _etcd_endpoints(options: SimpleNamespace) -> str:
    if not options.enable_ha:
        return ""
    endpoints: str = options.ha_backend_connstring or options.etcd_endpoints
    if options.ha_backend_type.lower() != "etcd" or not endpoints:
        raise InvalidArgument(
            "enable_ha needs etcd; give --ha_backend_type=etcd and --etcd_endpoints, or remove it: "
            "the cluster keeps serving while its master restarts"
        )
    return endpoints


def _address_of(interface: str) -> str:
    try:
        with socket.socket(type=socket.SOCK_DGRAM) as probe:
            answer = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("40s", os.fsencode(interface)))
    except OSError as error:
        names = ", ".join(name for _, name in socket.if_nameindex())
        raise InvalidArgument(
            f"rpc_interface {interface!r} has no IPv4 address ({error.strerror}); give one of "
            f"{names}"
        ) from None
    return socket.inet_ntoa(answer[20:24])


def _start(options: SimpleNamespace, running: ExitStack) -> str:
    policy, security = policy_of(options), Security.of_cluster()
    host = _address_of(options.rpc_interface) if options.rpc_interface else options.rpc_address
    port_flag = "rpc_port" if options.rpc_port else "port"

    # The ports are bound first, so that a second master on the same ports changes nothing.
    def listen(host: str, flag: str, certificate: bytes = b"") -> web.Server:
        return running.enter_context(web.Server(host, getattr(options, flag), flag, certificate))

    servers = {"metrics": listen(options.metrics_host, "metrics_port")}
    if options.enable_http_metadata_server:
        servers["metadata"] = listen(options.http_metadata_server_host, "http_metadata_server_port")
    server = listen(host, port_flag, security.certificate)

    if policy.etcd:
        etcd = MembershipClient.of_etcd(policy.etcd, etcd_cluster_name(policy.cluster_id), security)
        etcd.write(POLICY_ENTRY, asdict(policy))
        membership = MembershipStore(policy, None)
    else:
        folder = Path(os.fsdecode(_native.state_folder()), "mooncake-masters")
        state = claim_state(folder, server.port, policy.cluster_id, policy.offload, running)
        membership = MembershipStore(policy, state)

    members = functools.partial(etcd.read, "members/") if policy.etcd else membership.members
    is_open = not security.token
    node_token = Security.of_running_node().token if policy.attach_to else security.token
    metrics = Metrics(members, policy.attach_to, node_token, is_open or options.tiffin_open_metrics)
    servers["metrics"].start(metrics.routes())
    if "metadata" in servers:
        servers["metadata"].start(Metadata(is_open or options.tiffin_open_metadata).routes())
    server.start(membership.routes())
    _native.log(
        "TIFFIN_INSECURE is set: whoever reaches the cluster's ports can read and change it"
        if is_open
        else f"clients on other hosts need a copy of the token in {security.token_path!r}"
    )
    endpoints = [f"{name} on {join(each.host, each.port)}" for name, each in servers.items()]
    return ", ".join([join(server.host, server.port), *endpoints])


def main() -> int:
    return command.run("mooncake_master", FLAGS, _start)
