"""Checks a history of client calls against the cluster's consistency model."""

import math
from collections import defaultdict
from typing import NamedTuple


class Call(NamedTuple):
    key: str
    kind: str  # "get", "put", "overwrite" or "remove".
    value: bytes | None  # The value that was read or written. Every written value is unique.
    start: float
    end: float
    outcome: bool | None  # None if the call raised, so it may take effect later or never.


def violations(calls):
    by_key = defaultdict(list)
    for call in calls:
        by_key[call.key].append(call)
    return [found for key_calls in by_key.values() for found in _violations_of_one_key(key_calls)]


def _violations_of_one_key(calls):
    writes = {call.value: call for call in calls if call.kind in ("put", "overwrite")}
    reads = [call for call in calls if call.kind == "get" and call.value is not None]
    # The earliest time by which each value had certainly been stored.
    stored_by = {value: write.end if write.outcome else math.inf for value, write in writes.items()}
    for read in reads:
        stored_by[read.value] = min(stored_by.get(read.value, math.inf), read.end)
    # Each of these calls supersedes every value that was stored before the call began.
    superseding_calls = [
        call
        for call in calls
        if call.kind != "get"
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
