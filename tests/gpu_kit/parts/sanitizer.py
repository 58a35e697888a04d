"""Runs every kernel under compute-sanitizer, and from PTX as a GPU of another kind would.

`tiffin doctor` runs the test that each GPU must pass, which launches every kernel.
"""

import os
import shutil
import subprocess

from gpu_kit.harness import Harness

_PASSED = "copied a test there and back"


def _doctor(harness: Harness, *prefix: str, **variables: str) -> str:
    command = [*prefix, harness.program, "doctor", "--socket", "socket", "--memory", "16MiB"]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    print(done.stdout, done.stderr)
    return done.stdout


def run(harness: Harness) -> None:
    harness.check("the kernels pass from PTX", _PASSED in _doctor(harness, CUDA_FORCE_PTX_JIT="1"))
    sanitizer = shutil.which("compute-sanitizer") if harness.is_real else None
    if sanitizer is None:
        harness.info("compute-sanitizer", "not run: it needs a GPU, and must be on the PATH")
        return
    log_text = _doctor(harness, sanitizer, "--tool", "memcheck")
    harness.check(
        "they pass under memcheck", _PASSED in log_text and "ERROR SUMMARY: 0 errors" in log_text
    )
