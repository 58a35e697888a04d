"""From Mooncake's arguments to what the C++ client and the lent node are started with."""

import contextlib
import os
import time
from dataclasses import dataclass, field
from pathlib import Path

from tiffin import InvalidArgument, Unavailable
from tiffin._native import mooncake as native
from tiffin_mooncake.client import addresses
from tiffin_mooncake.client.arguments import Arguments
from tiffin_mooncake.client.offload import claim_disk
from tiffin_mooncake.policy import Policy, token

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
    local_buffer_bytes: int
    lease_ms: int
    soft_pin_ms: int
    max_soft_pin_ms: int
    liveness_seconds: int
    attach_to: str
    roster: list[str] = field(default_factory=list)
    # The node that this client lends.
    memory_bytes: int = 0
    listen: str = ""
    ucx: bool = False
    disk: bytes = b""
    disk_bytes: int = 0


def settings_for(given: Arguments, resources: contextlib.ExitStack) -> Settings:
    """What they refer to is kept for as long as `resources`."""
    label = addresses.segment_name(given.local_hostname, resources)
    if given.protocol not in ("tcp", "rdma", *_OTHER_PROTOCOLS):
        raise Unavailable(f"protocol is {given.protocol!r}; give 'tcp' or 'rdma'")
    roster, policy = _find_pool(given)
    settings = Settings(
        label=label,
        namespace=f"mooncake/{given.tenant_id or 'default'}" if policy.tenants else "mooncake",
        token=token(),
        local_buffer_bytes=given.local_buffer_size,
        lease_ms=policy.lease_ms,
        soft_pin_ms=policy.soft_pin_ms,
        max_soft_pin_ms=policy.max_soft_pin_ms,
        liveness_seconds=policy.liveness_seconds,
        attach_to=policy.attach_to,
        roster=roster,
    )
    _log_what_is_not_honoured(given, policy)
    if given.global_segment_size > 0 and not policy.attach_to:
        _lend(settings, given, policy, resources)
    return settings


def _find_pool(given: Arguments) -> tuple[list[str], Policy]:
    if address := os.environ.get("TIFFIN_MOONCAKE_ADDRESS"):
        return [], Policy(attach_to=address)
    master = given.master_server_addr
    if master.startswith("etcd://"):
        servers = master.removeprefix("etcd://").replace(",", ";").split(";")
        return [server.strip() for server in servers], Policy()
    if "://" in master:
        raise InvalidArgument(f"the master is {master!r}; give HOST:PORT, or etcd://HOST:PORT")
    # As in Mooncake, a client that names its own port does not wait for the master.
    if addresses.split(given.local_hostname)[1] is not None:
        try:
            return [master], Policy.of_master(master)
        except Unavailable as error:
            raise InvalidArgument(*error.args) from None
    for _ in range(_MASTER_TRIES - 1):
        with contextlib.suppress(Unavailable):
            return [master], Policy.of_master(master)
        time.sleep(_SECONDS_BETWEEN_TRIES)
    return [master], Policy.of_master(master)


def _lend(
    settings: Settings, given: Arguments, policy: Policy, resources: contextlib.ExitStack
) -> None:
    settings.memory_bytes = max(given.global_segment_size, _SMALLEST_NODE_BYTES)
    settings.listen = addresses.listening_address(given.local_hostname, settings.roster[0])
    settings.ucx = given.protocol == "rdma" and any(_RDMA_DEVICES.glob("*"))
    if given.protocol != "tcp" and not settings.ucx:
        native.log_once(
            f"protocol {given.protocol} is not honoured on this host: values cross the network "
            "by TCP"
        )
    if given.enable_ssd_offload and policy.offload:
        folder, size = claim_disk(given.ssd_offload_path, settings.memory_bytes, resources)
        settings.disk, settings.disk_bytes = os.fsencode(folder), size
    if not settings.token:
        native.log_once(
            "there is no token: whoever reaches this client's port can read and change the pool; "
            "set TIFFIN_MOONCAKE_TOKEN_FILE for all clients to need one"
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
            native.log_once(f"{option} is not honoured: {instead}")
