"""Runs the GPU kit's part for vLLM on the CPU, so that it keeps working between runs on a GPU."""

import os
import subprocess
import sys

import pytest

from processes import ROOT


@pytest.mark.timeout(1300)
def test_the_kits_engines_pass(folder):
    fake = ROOT / "build/release/tests/cpp/libtiffin_fake_cuda.so"
    flags = ("--fake-cuda", fake, "--time-scale", "3", "--json", folder / "kit.json")
    done = subprocess.run(
        [sys.executable, "-m", "gpu_kit", *flags, "vllm_engines"],
        env={**os.environ, "PYTHONPATH": f"{os.environ['PYTHONPATH']}:{ROOT}:{ROOT}/tests"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout
    assert "bit for bit" in done.stdout
