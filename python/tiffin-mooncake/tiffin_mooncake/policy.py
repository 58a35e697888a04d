"""The settings that a master's flags make for all clients. They are stored with the membership."""

import re
from dataclasses import dataclass, fields

from tiffin import InvalidArgument
from tiffin_mooncake.membership_client import DEFAULT_CLUSTER, MembershipClient

POLICY_ENTRY = "policy"
CLUSTER_INFO_PATH = "/tiffin/pool"  # A `mooncake_client` serves its master and tenant here.
DEFAULT_CLUSTER_ID = "mooncake_cluster"


@dataclass(frozen=True)
class Policy:
    lease_ms: int = 10_000
    soft_pin_ms: int = 1_800_000
    max_soft_pin_ms: int = 86_400_000
    liveness_seconds: int = 10
    offload: bool = False
    tenants: bool = False
    evict_soft_pins: bool = True
    evict_from_disk: bool = True
    attach_to: str = ""  # A running Tiffin node, to use in place of the clients' memory.
    etcd: str = ""  # The etcd endpoints that store the membership, if the master does not.
    cluster_id: str = DEFAULT_CLUSTER_ID

    @classmethod
    def read(cls, membership: MembershipClient) -> "Policy":
        """Read the policy. Returns the defaults if no master has written one to etcd."""
        entry = next(iter(membership.read(POLICY_ENTRY)), {})
        return cls(**{field.name: entry.get(field.name, field.default) for field in fields(cls)})


def etcd_cluster_name(cluster_id: str) -> str:
    if cluster_id in ("", DEFAULT_CLUSTER_ID):
        return DEFAULT_CLUSTER
    if not re.fullmatch(r"[\w.-]{1,55}", name := cluster_id.rstrip("/"), re.A):
        raise InvalidArgument(
            f"the cluster's id is {cluster_id!r}; use 1 to 55 letters, digits, '.', '-' and '_'"
        )
    return f"{DEFAULT_CLUSTER}-{name}"
