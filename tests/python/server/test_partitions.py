"""Tests network partitions between network namespaces. Creating those needs root."""

import json
import os
import subprocess
import sys

import pytest

from history import Call, violations
from partitions import TIMEOUT
from processes import SUPPORT

SEEDS = range(int(os.environ.get("TIFFIN_CHAOS_SEEDS", "1")))


def run_scenario(folder, *arguments):
    program = SUPPORT / "partitions.py"
    command = ["unshare", "--net", sys.executable, program, folder, *map(str, arguments)]
    return subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout


@pytest.mark.root
def test_a_partitioned_node_stops_serving_named_keys_and_rejoins_without_stale_ones(folder):
    run_scenario(folder, "isolation")


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.root
def test_kills_pauses_and_partitions_resurrect_no_value(folder, seed):
    report = json.loads(run_scenario(folder, "chaos", seed))
    print(report)
    assert report["violations"] == []
    assert min(report["hits"], report["writes"]) > 300
    assert report["failures"] > 0
    assert report["longest_seconds"] < TIMEOUT + 1.5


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
def test_the_history_checker_reports_exactly_the_violations(second, read_start, expected_count):
    first, read = Call("k", "put", b"1", 0, 1, True), Call("k", "get", b"1", read_start, 5, True)
    assert len(violations([first, second, read])) == expected_count
