"""Tests the micro-benchmarks whose results are counts rather than times."""

import json
import subprocess
import sys

from processes import ROOT


def test_a_million_objects_cost_under_200_bytes_each():
    command = [sys.executable, "-m", "benchmarks", "metadata", "--json"]
    report = json.loads(subprocess.check_output(command, cwd=ROOT))
    figures = {figure["name"]: figure["median"] for figure in report["figures"]}
    assert 50 < figures["metadata, 1,000,000 named objects"] < 200
    assert 50 < figures["metadata, 1,000,000 chained blocks"] < 200
