"""Checks a history of client calls against the cluster's consistency model."""

import math
from collections import defaultdict
from typing import NamedTuple

# A final get starts after the last fault, once every node is healthy again.
READS = ("get", "final get")
PUTS = ("put", "overwrite")


class Call(NamedTuple):
    key: str
    kind: str  # One of READS or PUTS, or "remove".
    value: bytes | None  # The value that was read or written. Every written value is unique.
    start: float
    end: float
    outcome: bool | None  # None if the call raised, so it may take effect later or never.
    is_hard_pin: bool = False
    replicas: int = 1


class Outage(NamedTuple):
    """A period in which a node may have left the membership, or in which it lost its memory."""

    node: int
    start: float
    end: float
    is_crash: bool = False


class Lookup(NamedTuple):
    """A call that should have found a value, since `put` had returned and no remove followed."""

    call: Call
    put: Call
    is_guaranteed: bool  # Whether `put` is a hard pin that had a replica left.

    @property
    def missed(self):
        """A put without `overwrite` succeeds only if it finds no value."""
        return self.call.outcome if self.call.kind == "put" else self.call.value is None


def violations(calls, outages=(), hidden_keys=()):
    """Describes each wrong value, and each miss of a hard pin that had a replica left."""
    wrong = [text for key_calls in _by_key(calls) for text in _wrong_values(key_calls)]
    return wrong + [
        f"lost: {lookup.put}, then {lookup.call}"
        for lookup in lookups(calls, outages, hidden_keys)
        if lookup.missed and lookup.is_guaranteed
    ]


def lookups(calls, outages=(), hidden_keys=()):
    """`hidden_keys` are the keys of the hard pins that the nodes hid at the final gets."""
    return [
        lookup
        for key_calls in _by_key(calls)
        for lookup in _lookups_of_one_key(key_calls, outages, key_calls[0].key in hidden_keys)
    ]


def lost_puts(found_lookups):
    """Returns the acknowledged puts that a lookup missed, whether or not faults excuse that."""
    return {lookup.put for lookup in found_lookups if lookup.missed}


def _by_key(calls):
    by_key = defaultdict(list)
    for call in calls:
        by_key[call.key].append(call)
    return by_key.values()


def _wrong_values(calls):
    writes = {call.value: call for call in calls if call.kind in PUTS}
    reads = [call for call in calls if call.kind in READS and call.value is not None]
    # The earliest time by which each value had certainly been stored.
    stored_by = {value: write.end if write.outcome else math.inf for value, write in writes.items()}
    for read in reads:
        stored_by[read.value] = min(stored_by.get(read.value, math.inf), read.end)
    # Each of these calls supersedes every value that was stored before the call began.
    superseding_calls = [
        call
        for call in calls
        if call.kind not in READS
        and (call.outcome or (call.kind == "remove" and call.outcome is False))
    ]
    for read in reads:
        write = writes.get(read.value)
        if write is None or write.outcome is False or write.start > read.end:
            yield f"never stored: {read}"
            continue
        for later in superseding_calls:
            if stored_by[read.value] < later.start and later.end < read.start:
                yield f"resurrected: {write}, then {later}, then {read}"
                break


def _lookups_of_one_key(calls, outages, is_hidden):
    removes = [call for call in calls if call.kind == "remove"]
    overwrites = [call for call in calls if call.kind == "overwrite"]
    acknowledged = [call for call in calls if call.kind in PUTS and call.outcome]
    for call in calls:
        if call.outcome is None or call.kind not in (*READS, "put"):
            continue
        removed = _last_effect(removes, call)
        puts = [put for put in acknowledged if removed < put.start and put.end < call.start]
        if not puts:
            continue
        # An overwrite that may itself be lost takes the guarantee from the value that it replaces.
        replaced = _last_effect(
            [one for one in overwrites if not _must_survive(one, call, outages)], call
        )
        guaranteed = [
            put for put in puts if replaced < put.start and _must_survive(put, call, outages)
        ]
        if is_hidden and call.kind == "final get":
            guaranteed = []
        yield Lookup(call, max(guaranteed or puts, key=lambda put: put.end), bool(guaranteed))


def _last_effect(writes, lookup):
    """Returns the latest time at which one of the writes that `lookup` may see took effect."""
    return max(
        (
            math.inf if write.outcome is None else write.end
            for write in writes
            if write.start <= lookup.end
        ),
        default=-math.inf,
    )


def _must_survive(put, lookup, outages):
    """Returns whether `put` is an acknowledged hard pin with more replicas than failed nodes.

    Repairs are not counted, since the history does not say when they end. A node that has only been
    away still has its hard pins at a final get, though it may hide them.
    """
    if not (put.is_hard_pin and put.outcome and put.end < lookup.start):
        return False
    failed_nodes = {
        outage.node
        for outage in outages
        if put.start <= outage.end
        and outage.start <= lookup.end
        and (outage.is_crash or lookup.kind != "final get")
    }
    return len(failed_nodes) < put.replicas
