"""What a cluster tells of its members."""

from typing import NamedTuple


class NodeInfo(NamedTuple):
    """One node. The figures are 0 if its `health` is "unreachable"."""

    address: str
    host: str
    release: str
    health: str
    objects: int
    memory_used_bytes: int
    memory_capacity_bytes: int
    disk_used_bytes: int
    disk_capacity_bytes: int
