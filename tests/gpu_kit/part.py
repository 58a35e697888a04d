"""Runs one part, in the process that the kit starts for it."""

import faulthandler
import importlib
import signal
import sys
from pathlib import Path

from gpu_kit.harness import Harness

if __name__ == "__main__":
    name, program, folder, results, fake_module = sys.argv[1:]
    # At the time limit, the log then shows where each thread was.
    faulthandler.enable()
    faulthandler.register(signal.SIGTERM, chain=True)
    harness = Harness(program, Path(folder), Path(results), fake_module or None)
    importlib.import_module(f"gpu_kit.parts.{name}").run(harness)
    if harness.fake:
        harness.check("no call that a driver would refuse", harness.fake.controls.violations == 0)
