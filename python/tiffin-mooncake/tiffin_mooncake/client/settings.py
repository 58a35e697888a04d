"""From Mooncake's arguments to what the C++ client and the lent node are started with."""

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
from tiffin_mooncake.policy import Policy, cluster_in_etcd
from tiffin_mooncake.roster_client import RosterClient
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
    roster: RosterClient | None  # None for a client of a running node that needs no master.
    # The node that this client lends.
    memory_bytes: int = 0
    listen: str = ""
    ucx: bool = False
    disk: bytes = b""
    disk_bytes: int = 0
    evict_from_disk: bool = True
    force_join: bool = False  # A disk that the roster does not know serves all that it has.


def settings_for(given: Arguments, resources: contextlib.ExitStack) -> tuple[Settings, Disk | None]:
    """What they refer to is kept for as long as `resources`."""
    label = addresses.segment_name(given.local_hostname, resources)
    if given.protocol not in ("tcp", "rdma", *_OTHER_PROTOCOLS):
        raise Unavailable(f"protocol is {given.protocol!r}; give 'tcp' or 'rdma'")
    if values.variable("MOONCAKE_STORE_CHECKSUM", values.boolean, False):
        raise InvalidArgument(
            "MOONCAKE_STORE_CHECKSUM cannot be honoured: values are verified on disk and by TLS, "
            "but not in memory; unset it"
        )
    if address := values.variable("TIFFIN_MOONCAKE_ADDRESS", values.path, ""):
        roster, policy, security = None, Policy(attach_to=address), Security.of_running_node()
    else:
        security = Security.of_pool()
        roster, policy = _find_pool(given, security)
    settings = Settings(
        label=label,
        namespace=f"mooncake/{given.tenant_id or 'default'}" if policy.tenants else "mooncake",
        token=(Security.of_running_node() if policy.attach_to else security).token,
        plaintext=security.plaintext,
        local_buffer_bytes=given.local_buffer_size,
        policy=policy,
        roster=roster,
    )
    _log_what_is_not_honoured(given, policy)
    if roster is None or policy.attach_to or given.global_segment_size == 0:
        return settings, None
    _lend(settings, given, roster)
    if not (given.enable_ssd_offload and policy.offload):
        return settings, None
    settings.force_join = values.variable("TIFFIN_MOONCAKE_FORCE_JOIN", values.boolean, False)
    disk = claim_disk(
        given.ssd_offload_path,
        settings.memory_bytes,
        lambda member: settings.force_join or bool(roster.read(f"notes/{member}")),
        resources,
    )
    settings.disk, settings.disk_bytes = os.fsencode(disk.folder), disk.size
    settings.evict_from_disk = policy.evict_from_disk and evicts_from_disk()
    return settings, disk


def _find_pool(given: Arguments, security: Security) -> tuple[RosterClient, Policy]:
    address = given.master_server_addr
    if address.startswith("etcd://"):
        cluster = cluster_in_etcd(os.environ.get("MC_STORE_CLUSTER_ID", ""))
        etcd = RosterClient.of_etcd(address, cluster, security)
        return etcd, _await_policy(etcd, _MASTER_TRIES)
    if "://" in address:
        raise InvalidArgument(f"the master is {address!r}; give HOST:PORT, or etcd://HOST:PORT")
    master = RosterClient.of_master(address, security)
    # As in Mooncake, a client that names its own port does not wait for the master.
    waits = addresses.split(given.local_hostname)[1] is None
    tries = values.variable("MC_STORE_CLIENT_SETUP_RETRIES", values.integer(1), _MASTER_TRIES)
    try:
        policy = _await_policy(master, tries if waits else 1)
    except (InvalidArgument, Unavailable) as error:
        failure = Unavailable if waits else InvalidArgument
        raise failure(no_answer("mooncake_master", address, security, error)) from None
    if policy.etcd:
        cluster = cluster_in_etcd(policy.cluster_id)
        return RosterClient.of_etcd(policy.etcd, cluster, security), policy
    return master, policy


def no_answer(command: str, address: str, security: Security, error: Exception) -> str:
    return (
        f"no {command} answers at {address!r} ({error}). It must be that of tiffin-mooncake, not "
        f"Mooncake's; {security.remedy()}"
    )


def _await_policy(roster: RosterClient, tries: int) -> Policy:
    for _ in range(tries - 1):
        with contextlib.suppress(Unavailable):
            return Policy.read(roster)
        time.sleep(_SECONDS_BETWEEN_TRIES)
    return Policy.read(roster)


def _lend(settings: Settings, given: Arguments, roster: RosterClient) -> None:
    settings.memory_bytes = max(given.global_segment_size, _SMALLEST_NODE_BYTES)
    keeper = roster.urls[0].partition("://")[2].rstrip("/")
    settings.listen = addresses.listening_address(given.local_hostname, keeper)
    has_rdma = given.protocol == "rdma" and any(_RDMA_DEVICES.glob("*"))
    settings.ucx = has_rdma and settings.plaintext
    if has_rdma and not settings.plaintext:
        _native.log_once(
            "RDMA is not encrypted, so values go between hosts by TCP with TLS; to use RDMA on a "
            "network that you trust, set TIFFIN_PLAINTEXT=1 for all clients"
        )
    elif given.protocol != "tcp" and not has_rdma:
        _native.log_once(
            f"protocol {given.protocol} is not honoured on this host: values cross the network "
            "by TCP"
        )
    if not settings.token:
        _native.log_once(
            "TIFFIN_INSECURE is set: whoever reaches this client's port can read and change "
            "the pool"
        )


def _log_what_is_not_honoured(given: Arguments, policy: Policy) -> None:
    attached = bool(policy.attach_to)
    for applies, option, instead in (
        (given.engine is not None, "engine", "Tiffin moves the values itself"),
        (given.enable_client_http_server, "enable_client_http_server", "ask the master's metrics"),
        (given.rdma_devices and given.protocol == "rdma", "rdma_devices", "set UCX_NET_DEVICES"),
        (attached and given.global_segment_size, "global_segment_size", "the pool is Tiffin's"),
        (attached and given.enable_ssd_offload, "enable_ssd_offload", "give the node a --disk"),
        (
            not attached and given.enable_ssd_offload and not policy.offload,
            "enable_ssd_offload",
            "start the master with --enable_offload",
        ),
    ):
        if applies:
            _native.log_once(f"{option} is not honoured: {instead}")
