"""Runs every kernel under compute-sanitizer, and from PTX as a GPU of another kind would.

`tiffin doctor` runs the test that each GPU must pass, which launches all of them.
"""

import os
import shutil
import subprocess

from gpu_kit.rig import Rig

_PASSED = "copied a test there and back"


def _doctor(rig: Rig, *prefix: str, **variables: str) -> str:
    command = [*prefix, rig.program, "doctor", "--socket", "socket", "--memory", "16MiB"]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    print(done.stdout, done.stderr)
    return done.stdout


def run(rig: Rig) -> None:
    rig.check("the kernels pass from PTX", _PASSED in _doctor(rig, CUDA_FORCE_PTX_JIT="1"))
    sanitizer = shutil.which("compute-sanitizer") if rig.is_real else None
    if sanitizer is None:
        rig.note("compute-sanitizer", "not run: it needs a GPU, and must be on the PATH")
        return
    said = _doctor(rig, sanitizer, "--tool", "memcheck")
    rig.check("they pass under memcheck", _PASSED in said and "ERROR SUMMARY: 0 errors" in said)
