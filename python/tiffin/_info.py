"""The result types of the monitoring calls: namespaces, nodes, events and GPU statistics."""

from typing import Literal, NamedTuple


class NamespaceInfo(NamedTuple):
    """A namespace's usage on one node. A value that is in both tiers counts in both."""

    name: bytes
    objects: int
    memory_bytes: int
    disk_bytes: int
    quota_bytes: int  # 0 means no quota.


class GpuStats(NamedTuple):
    """How a connection's GPUs access the node's memory. Zero until its first GPU call."""

    registered_bytes: int  # Registered with CUDA, so that GPUs copy to and from it directly.
    staged_bytes: int  # The total that was copied through the pinned staging ring instead.
    page_table_bytes: int  # The GPU memory that the registrations use.
    registration_failure: str | None  # Why registration has stopped, or None.


class Event(NamedTuple):
    """A change to a node's memory or disk tier, or a marker in the event stream.

    "gap" marks lost events, and "synced" marks the end of a `resync` listing. The fields that do
    not apply to an event are empty or 0.
    """

    type: Literal["stored", "removed", "cleared", "gap", "synced"]
    sequence: int
    reason: str
    namespace: bytes
    tier: Literal["memory", "disk", ""]
    is_block: bool
    key: bytes
    parent: bytes
    size: int
    missed: int


class EventBatch(NamedTuple):
    """The result of `Store.events`. Pass `cursor` to the next call to continue from here."""

    events: list[Event]
    cursor: str


class NodeInfo(NamedTuple):
    """A member of a cluster. The counts and sizes are 0 if its `health` is "unreachable"."""

    address: str
    host: str
    release: str
    health: str
    objects: int
    memory_used_bytes: int
    memory_capacity_bytes: int
    disk_used_bytes: int
    disk_capacity_bytes: int
