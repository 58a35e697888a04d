"""What a master's flags decide for all of its clients. It is an entry of the roster."""

import re
from dataclasses import dataclass, fields

from tiffin import InvalidArgument
from tiffin_mooncake.roster_client import DEFAULT_CLUSTER, RosterClient

POLICY_ENTRY = "policy"
POOL_PATH = "/tiffin/pool"  # A `mooncake_client` names its master and its tenant there.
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
    etcd: str = ""  # Has the roster, if the master does not.
    cluster_id: str = DEFAULT_CLUSTER_ID

    @classmethod
    def read(cls, roster: RosterClient) -> "Policy":
        """An etcd that no master has written to gives the defaults."""
        entry = next(iter(roster.read(POLICY_ENTRY)), {})
        return cls(**{each.name: entry.get(each.name, each.default) for each in fields(cls)})


def cluster_in_etcd(cluster_id: str) -> str:
    if cluster_id in ("", DEFAULT_CLUSTER_ID):
        return DEFAULT_CLUSTER
    if not re.fullmatch(r"[\w.-]{1,55}", name := cluster_id.rstrip("/"), re.A):
        raise InvalidArgument(
            f"the cluster's id is {cluster_id!r}; use 1 to 55 letters, digits, '.', '-' and '_'"
        )
    return f"{DEFAULT_CLUSTER}-{name}"
