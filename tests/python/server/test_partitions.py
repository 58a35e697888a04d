"""Tests network partitions between network namespaces. Creating those needs root."""

import json
import os
import subprocess
import sys

import pytest

from chaos import TIMEOUT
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
def test_kills_pauses_and_partitions_resurrect_no_value_and_lose_no_hard_pin(folder, seed):
    report = json.loads(run_scenario(folder, "chaos", seed))
    print(report)
    assert report["violations"] == []
    assert min(report["hits"], report["writes"]) > 300
    assert min(report["guaranteed_lookups"], report["guaranteed_final_gets"]) > 30
    assert report["failures"] > 0
    assert report["longest_seconds"] < TIMEOUT + 1.5
