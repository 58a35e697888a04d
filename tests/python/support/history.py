"""Checks what clients saw of some keys against the cluster's consistency model."""

import math
from collections import defaultdict
from typing import NamedTuple


class Call(NamedTuple):
    key: str
    kind: str  # "get", "put", "overwrite" or "remove".
    value: bytes | None  # Written, and unique; or read.
    start: float
    end: float
    outcome: bool | None  # None: it raised, so it may take effect at any later time, or never.


def violations(calls):
    by_key = defaultdict(list)
    for call in calls:
        by_key[call.key].append(call)
    return [found for of_key in by_key.values() for found in _violations_of_one_key(of_key)]


def _violations_of_one_key(calls):
    writes = {call.value: call for call in calls if call.kind in ("put", "overwrite")}
    reads = [call for call in calls if call.kind == "get" and call.value is not None]
    # When a value is first known to have been stored.
    known_at = {value: write.end if write.outcome else math.inf for value, write in writes.items()}
    for read in reads:
        known_at[read.value] = min(known_at.get(read.value, math.inf), read.end)
    # Each of these ends all values that were stored before it began.
    endings = [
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
        for ending in endings:
            if known_at[read.value] < ending.start and ending.end < read.start:
                yield f"resurrected: {write}, then {ending}, then {read}"
                break
