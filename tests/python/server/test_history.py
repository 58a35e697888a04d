"""Tests the checker of the chaos test on hand-made histories."""

import pytest

from history import Call, Outage, lookups, lost_puts, violations


def write(kind, value, start, outcome=True, replicas=2, is_hard_pin=True):
    return Call("k", kind, value, start, start + 1, outcome, is_hard_pin, replicas)


def remove(start, outcome=True):
    return Call("k", "remove", None, start, start + 1, outcome)


def away(node, start=5):
    return Outage(node, start, start + 1)


def crash(node, start=5):
    return Outage(node, start, start + 1, is_crash=True)


PIN = write("put", b"1", 2)
MISS = Call("k", "get", None, 10, 11, True)
FINAL_MISS = MISS._replace(kind="final get")


@pytest.mark.parametrize(
    ("second", "read_start", "expected_count"),
    [
        (Call("k", "remove", None, 2, 3, True), 4, 1),
        (Call("k", "remove", None, 2, 3, False), 4, 1),
        (Call("k", "overwrite", b"2", 2, 3, True), 4, 1),
        (Call("k", "overwrite", b"2", 2, 3, True), 2.5, 0),
        (Call("k", "overwrite", b"2", 2, 3, None), 4, 0),
        (Call("k", "put", b"2", 2, 3, False), 4, 0),
        (Call("k", "get", b"never written", 2, 3, True), 4, 1),
    ],
)
@pytest.mark.parametrize("kind", ["get", "final get"])
def test_a_superseded_or_unwritten_value_is_a_violation(second, read_start, expected_count, kind):
    first, read = Call("k", "put", b"1", 0, 1, True), Call("k", kind, b"1", read_start, 5, True)
    assert len(violations([first, second, read])) == expected_count


LOST_HARD_PINS = {
    "no fault": ([PIN, MISS], []),
    "one crash of two replicas": ([PIN, MISS], [crash(0)]),
    "one node fails twice": ([PIN, MISS], [crash(0), away(0, 7)]),
    "a crash before the put": ([PIN, MISS], [crash(0, 0), crash(1)]),
    "a crash after the read": ([PIN, MISS], [crash(0), crash(1, 12)]),
    "the nodes are back": ([PIN, FINAL_MISS], [away(0), away(1), crash(2)]),
    "a remove before the put": ([remove(0), PIN, MISS], []),
    "a remove after the read": ([PIN, MISS, remove(12, None)], []),
    "a put that raised replaces nothing": ([PIN, write("put", b"2", 4, None), MISS], []),
    "an overwrite with a hard pin": ([PIN, write("overwrite", b"2", 4), MISS], [crash(0)]),
    "a second put wins": ([PIN, write("put", b"2", 4)], []),
}


@pytest.mark.parametrize("case", LOST_HARD_PINS)
def test_the_loss_of_a_hard_pin_within_its_replica_count_is_a_violation(case):
    calls, outages = LOST_HARD_PINS[case]
    (violation,) = violations(calls, outages, hidden_keys={"another key"})
    assert violation.startswith("lost")
    assert len(lost_puts(lookups(calls, outages))) == 1


EXCUSED_LOSSES = {
    "no pin": ([write("put", b"1", 2, is_hard_pin=False), MISS], []),
    "one crash of one replica": ([write("put", b"1", 2, replicas=1), FINAL_MISS], [crash(0)]),
    "two crashes": ([PIN, FINAL_MISS], [crash(0), crash(1, 7)]),
    "a crash during the put": ([PIN, MISS], [crash(0, 1.5), crash(1)]),
    "both replicas are away": ([PIN, MISS], [away(0), away(1)]),
    "an overwrite with fewer replicas": (
        [PIN, write("overwrite", b"2", 4, replicas=1), MISS],
        [crash(0)],
    ),
    "an overwrite that raised": ([write("overwrite", b"2", 0, None), PIN, MISS], []),
    "two misses of one put": ([PIN, MISS, FINAL_MISS], [crash(0), crash(1)]),
}


@pytest.mark.parametrize("case", EXCUSED_LOSSES)
def test_any_other_lost_put_is_only_counted(case):
    calls, outages = EXCUSED_LOSSES[case]
    assert violations(calls, outages) == []
    assert len(lost_puts(lookups(calls, outages))) == 1


def test_a_hidden_hard_pin_excuses_only_a_final_miss():
    assert violations([PIN, FINAL_MISS], hidden_keys={"k"}) == []
    assert len(violations([PIN, MISS], hidden_keys={"k"})) == 1


NO_LOSSES = {
    "a hit": [PIN, MISS._replace(value=b"1")],
    "a read that raised": [PIN, MISS._replace(outcome=None)],
    "a read during the put": [write("put", b"1", 9.5), MISS],
    "a put that raised": [write("put", b"1", 2, None), MISS],
    "a second put loses": [PIN, write("put", b"2", 4, False)],
    "a remove": [PIN, remove(4), MISS],
    "a remove during the put": [remove(1.5), PIN, MISS],
    "a remove during the read": [PIN, MISS, remove(10.5)],
    "an earlier remove that raised": [remove(0, None), PIN, MISS],
    "another key": [PIN, MISS._replace(key="other")],
}


@pytest.mark.parametrize("case", NO_LOSSES)
def test_a_miss_that_the_calls_explain_is_no_loss(case):
    assert violations(NO_LOSSES[case]) == []
    assert lost_puts(lookups(NO_LOSSES[case])) == set()
