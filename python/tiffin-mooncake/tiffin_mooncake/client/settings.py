"""Turns Mooncake's arguments and variables into the settings of the C++ client and its node."""

import contextlib
import os
import time
from dataclasses import dataclass
from pathlib import Path

from tiffin import InvalidArgument, Unavailable
from tiffin_mooncake import _native, values
from tiffin_mooncake.client import addresses
from tiffin_mooncake.client.arguments import Arguments
from tiffin_mooncake.client.offload import Disk, claim_disk, evicts_from_disk
from tiffin_mooncake.membership_client import MembershipClient
from tiffin_mooncake.policy import Policy, etcd_cluster_name
from tiffin_mooncake.security import Security

_OTHER_PROTOCOLS = (
    "ascend", "barex", "cxi", "cxl", "efa", "hip", "maca", "nvlink", "nvlink_intra", "nvmeof",
    "rpc_only", "sunrise_link", "ub", "ubshmem",
)  # fmt: skip
_RDMA_DEVICES = Path("/sys/class/infiniband")
_SMALLEST_NODE_BYTES = 4096
_MASTER_TRIES = 20
_SECONDS_BETWEEN_TRIES = 0.25


@dataclass
class Settings:
    label: str
    namespace: str
    token: bytes
    plaintext: bool
    local_buffer_bytes: int
    policy: Policy
    membership: MembershipClient | None  # None for a client of a running node that needs no master.
    # The rest configure the embedded node, which provides this client's segment.
    memory_bytes: int = 0
    listen: str = ""
    ucx: bool = False
    disk: bytes = b""
    disk_bytes: int = 0
    evict_from_disk: bool = True
    force_join: bool = False  # Serve a disk's contents even if it has no node record.


def settings_for(
    arguments: Arguments, resources: contextlib.ExitStack
) -> tuple[Settings, Disk | None]:
    """Return the settings and the disk. Their port and folder stay reserved by `resources`."""
    label = addresses.segment_name(arguments.local_hostname, resources)
    if arguments.protocol not in ("tcp", "rdma", *_OTHER_PROTOCOLS):
        raise Unavailable(f"protocol is {arguments.protocol!r}; give 'tcp' or 'rdma'")
    if values.variable("MOONCAKE_STORE_CHECKSUM", values.boolean, False):
        raise InvalidArgument(
            "MOONCAKE_STORE_CHECKSUM cannot be honoured: values are verified on disk and by TLS, "
            "but not in memory; unset it"
        )
    if address := values.variable("TIFFIN_MOONCAKE_ADDRESS", values.path, ""):
        membership, policy, security = None, Policy(attach_to=address), Security.of_running_node()
    else:
        security = Security.of_cluster()
        membership, policy = _find_cluster(arguments, security)
    settings = Settings(
        label=label,
        namespace=f"mooncake/{arguments.tenant_id or 'default'}" if policy.tenants else "mooncake",
        token=(Security.of_running_node() if policy.attach_to else security).token,
        plaintext=security.plaintext,
        local_buffer_bytes=arguments.local_buffer_size,
        policy=policy,
        membership=membership,
    )
    _log_ignored_options(arguments, policy)
    if membership is None or policy.attach_to or arguments.global_segment_size == 0:
        return settings, None
    _configure_node(settings, arguments, membership)
    if not (arguments.enable_ssd_offload and policy.offload):
        return settings, None
    settings.force_join = values.variable("TIFFIN_MOONCAKE_FORCE_JOIN", values.boolean, False)
    disk = claim_disk(
        arguments.ssd_offload_path,
        settings.memory_bytes,
        lambda member: settings.force_join or bool(membership.read(f"notes/{member}")),
        resources,
    )
    settings.disk, settings.disk_bytes = os.fsencode(disk.folder), disk.size
    settings.evict_from_disk = policy.evict_from_disk and evicts_from_disk()
    return settings, disk


def _find_cluster(arguments: Arguments, security: Security) -> tuple[MembershipClient, Policy]:
    address = arguments.master_server_addr
    if address.startswith("etcd://"):
        cluster = etcd_cluster_name(os.environ.get("MC_STORE_CLUSTER_ID", ""))
        etcd = MembershipClient.of_etcd(address, cluster, security)
        return etcd, _await_policy(etcd, _MASTER_TRIES)
    if "://" in address:
        raise InvalidArgument(f"the master is {address!r}; give HOST:PORT, or etcd://HOST:PORT")
    master = MembershipClient.of_master(address, security)
    # As in Mooncake, a client that names its own port does not wait for the master.
    waits = addresses.split(arguments.local_hostname)[1] is None
    tries = values.variable("MC_STORE_CLIENT_SETUP_RETRIES", values.integer(1), _MASTER_TRIES)
    try:
        policy = _await_policy(master, tries if waits else 1)
    except (InvalidArgument, Unavailable) as error:
        failure = Unavailable if waits else InvalidArgument
        raise failure(unreachable_message("mooncake_master", address, security, error)) from None
    if policy.etcd:
        cluster = etcd_cluster_name(policy.cluster_id)
        return MembershipClient.of_etcd(policy.etcd, cluster, security), policy
    return master, policy


def unreachable_message(command: str, address: str, security: Security, error: Exception) -> str:
    return (
        f"no {command} answers at {address!r} ({error}). It must be tiffin-mooncake's, not "
        f"Mooncake's; {security.remedy()}"
    )


def _await_policy(membership: MembershipClient, tries: int) -> Policy:
    for _ in range(tries - 1):
        with contextlib.suppress(Unavailable):
            return Policy.read(membership)
        time.sleep(_SECONDS_BETWEEN_TRIES)
    return Policy.read(membership)


def _configure_node(settings: Settings, arguments: Arguments, membership: MembershipClient) -> None:
    settings.memory_bytes = max(arguments.global_segment_size, _SMALLEST_NODE_BYTES)
    master = membership.urls[0].partition("://")[2].rstrip("/")
    settings.listen = addresses.listening_address(arguments.local_hostname, master)
    has_rdma = arguments.protocol == "rdma" and any(_RDMA_DEVICES.glob("*"))
    settings.ucx = has_rdma and settings.plaintext
    if has_rdma and not settings.plaintext:
        _native.log_once(
            "RDMA is not encrypted, so values go between hosts by TCP with TLS; to use RDMA on a "
            "network that you trust, set TIFFIN_PLAINTEXT=1 for all clients"
        )
    elif arguments.protocol != "tcp" and not has_rdma:
        _native.log_once(
            f"protocol {arguments.protocol} is not honoured on this host: values cross the network "
            "by TCP"
        )
    if not settings.token:
        _native.log_once(
            "TIFFIN_INSECURE is set: whoever reaches this client's port can read and change "
            "the cluster"
        )


def _log_ignored_options(arguments: Arguments, policy: Policy) -> None:
    attached = bool(policy.attach_to)
    for applies, option, instead in (
        (arguments.engine is not None, "engine", "Tiffin moves the values itself"),
        (
            arguments.enable_client_http_server,
            "enable_client_http_server",
            "ask the master's metrics",
        ),
        (
            arguments.rdma_devices and arguments.protocol == "rdma",
            "rdma_devices",
            "set UCX_NET_DEVICES",
        ),
        (
            attached and arguments.global_segment_size,
            "global_segment_size",
            "the cluster is Tiffin's",
        ),
        (attached and arguments.enable_ssd_offload, "enable_ssd_offload", "give the node a --disk"),
        (
            not attached and arguments.enable_ssd_offload and not policy.offload,
            "enable_ssd_offload",
            "start the master with --enable_offload",
        ),
    ):
        if applies:
            _native.log_once(f"{option} is not honoured: {instead}")
