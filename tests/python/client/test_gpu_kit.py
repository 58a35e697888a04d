"""Runs the GPU kit on the fake CUDA runtime, so that it keeps working between runs on a GPU."""

import json
import os
import subprocess
import sys

from gpu_kit.__main__ import OPTIONAL_TIME_LIMITS, TIME_LIMITS, TOTAL_SECONDS, time_limit
from gpu_kit.report import PartResult, table
from gpus import FAKE_MODULE
from processes import ROOT


def run_kit(folder, *arguments):
    command = [sys.executable, "-m", "gpu_kit", "--json", folder / "kit.json", *arguments]
    environment = {**os.environ, "PYTHONPATH": f"{ROOT}:{ROOT}/tests", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    return done, {
        part["name"]: part for part in json.loads((folder / "kit.json").read_text())["parts"]
    }


def test_every_part_passes(folder):
    done, parts = run_kit(folder, "--fake-cuda", FAKE_MODULE, "--time-scale", "8")
    assert done.returncode == 0, done.stdout
    assert list(parts) == list(TIME_LIMITS)
    assert {*parts, *OPTIONAL_TIME_LIMITS} == {
        path.stem for path in (ROOT / "tests/gpu_kit/parts").glob("[a-z]*.py")
    }
    # The part for the cores has eight figures, of which seven are ratios with a target.
    figures = [row for row in parts["cores"]["rows"] if "value" in row]
    assert [bool(row["at_least"] or row["at_most"]) for row in figures] == [True] * 7 + [False]


def test_only_the_last_part_is_cut_short_to_end_the_run_within_8_minutes():
    *earlier, last = TIME_LIMITS
    # A part that is stopped gets one more second to write its log.
    used = sum(TIME_LIMITS[name] + 1 for name in earlier)
    assert used < TOTAL_SECONDS
    assert used + time_limit(last, 1, used) + 1 < 8 * 60
    assert time_limit(last, 2, used) == 2 * TIME_LIMITS[last]


def test_a_part_that_is_stopped_does_not_stop_the_rest(folder):
    done, parts = run_kit(folder, "--time-scale", "0.0001", "host", "tensors")
    assert done.returncode == 1
    assert ["time limit" in part["error"] for part in parts.values()] == [True, True]


def test_a_failed_check_fails_its_part_and_a_missed_target_is_only_shown():
    missed = {"name": "load", "value": 0.8, "unit": "x", "at_least": 0.9, "at_most": None}
    slow = PartResult("part", 1, [missed], None, "")
    assert slow.passed
    assert "MISSED" in table(slow, judge_targets=True)
    assert not PartResult("part", 1, [{"name": "bytes", "passed": False}], None, "").passed
