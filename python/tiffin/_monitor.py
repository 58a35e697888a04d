"""What a node tells those who watch it."""

from typing import Literal, NamedTuple


class NamespaceInfo(NamedTuple):
    """One node's share of a namespace. A value that is in both tiers counts in both."""

    name: bytes
    objects: int
    memory_bytes: int
    disk_bytes: int
    quota_bytes: int  # 0 is none.


class GpuStats(NamedTuple):
    """How a connection's GPUs reach the node's arena. All is zero before its first GPU call."""

    registered_bytes: int  # GPUs copy to and from these directly.
    staged_bytes: int  # Copied through the staging ring instead, so far.
    page_table_bytes: int  # The GPU memory that the registrations took.
    registration_failure: str | None  # Why the rest is not being registered, if it is not.


class Event(NamedTuple):
    """A change to a tier, or a mark in the stream. The fields that do not apply are empty."""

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
    events: list[Event]
    cursor: str
