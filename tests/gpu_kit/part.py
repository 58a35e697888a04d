"""Runs one part, in the process that the kit starts for it."""

import faulthandler
import importlib
import signal
import sys
from pathlib import Path

from gpu_kit.rig import Rig

if __name__ == "__main__":
    name, program, folder, results, fake_module = sys.argv[1:]
    # At the time limit, the log then shows where each thread was.
    faulthandler.enable()
    faulthandler.register(signal.SIGTERM, chain=True)
    rig = Rig(program, Path(folder), Path(results), fake_module or None)
    importlib.import_module(f"gpu_kit.parts.{name}").run(rig)
    if rig.fake:
        rig.check("no call that a driver would refuse", rig.fake.controls.violations == 0)
