"""Run Tiffin's GPU checks and benchmarks. Exits with 1 if a check or a part fails."""

import argparse
import contextlib
import dataclasses
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from gpu_kit.report import PartResult, table

# The parts in their order, with their time limits in seconds.
TIME_LIMITS = {
    "host": 30,
    "tensors": 20,
    "first_token": 95,
    "transfers": 55,
    "network": 25,
    "registration": 35,
    "capture": 20,
    "restart": 25,
    "disk": 20,
    "vllm_worker": 20,
    "small_models": 35,
    "sanitizer": 25,
    "large_arena": 55,
}
_PYTHON_PATH = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
_GRACE_SECONDS = 1
_MAX_LOG_CHARACTERS = 20_000


def _wait(process: subprocess.Popen[bytes], limit: float) -> str | None:
    """Return why the part failed, if it did. Ends the nodes that it has left running."""
    try:
        status = process.wait(limit)
        return f"it ended with status {status}" if status != 0 else None
    except subprocess.TimeoutExpired:
        process.terminate()
        time.sleep(_GRACE_SECONDS)
        return f"it was stopped at its time limit of {limit:g} s"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def _run_part(name: str, given: argparse.Namespace) -> PartResult:
    started = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="tiffin-kit-", dir=given.scratch) as folder:
        results, log = Path(folder, "results"), Path(folder, "log")
        results.touch()
        command = [sys.executable, "-u", "-m", "gpu_kit.part", name, given.program]
        with log.open("wb") as output:
            process = subprocess.Popen(
                [*command, folder, results, given.fake_cuda],
                cwd=folder,
                env={**os.environ, "PYTHONPATH": _PYTHON_PATH},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        error = _wait(process, TIME_LIMITS[name] * given.time_scale)
        rows = [json.loads(line) for line in results.read_text().splitlines()]
        said = log.read_text(errors="replace")[-_MAX_LOG_CHARACTERS:]
    return PartResult(name, time.monotonic() - started, rows, error, said)


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="run", description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"only these, of: {', '.join(TIME_LIMITS)}")
    add("--json", type=Path, default=Path("gpu-kit.json"), help="where to write the results")
    add("--scratch", type=Path, help="a folder on the drive to measure, with 12 GiB free")
    add("--time-scale", type=float, default=1.0, help="multiplies every time limit")
    add("--fake-cuda", default="", metavar="MODULE", help="rehearse on this fake runtime")
    add("--program", default=str(Path(sys.executable).with_name("tiffin")), help="the command")
    given = parser.parse_args()
    # The parts run in folders of their own.
    given.program = str(Path(given.program).absolute())
    given.fake_cuda = given.fake_cuda and str(Path(given.fake_cuda).absolute())
    given.scratch = given.scratch and given.scratch.absolute()
    if unknown := [name for name in given.parts if name not in TIME_LIMITS]:
        parser.error(f"there is no part '{unknown[0]}'; choose from {', '.join(TIME_LIMITS)}")
    if given.scratch is not None and not given.scratch.is_dir():
        parser.error(f"'{given.scratch}' is no folder; create it, or give another --scratch")
    try:
        given.json.touch()
    except OSError as error:
        parser.error(f"cannot write '{given.json}': {error.strerror}; give another --json")
    return given


def main() -> int:
    given = _parse_arguments()
    is_rehearsal = bool(given.fake_cuda)
    if is_rehearsal:
        print("This is a rehearsal on a fake runtime. Its figures say nothing about a GPU.")
    results = []
    for name in given.parts or TIME_LIMITS:
        results.append(_run_part(name, given))
        print(table(results[-1], judge_targets=not is_rehearsal), flush=True)
        parts = [{**dataclasses.asdict(result), "passed": result.passed} for result in results]
        given.json.write_text(json.dumps({"rehearsal": is_rehearsal, "parts": parts}, indent=1))
    failed = [result.name for result in results if not result.passed]
    print(f"Failed: {', '.join(failed)}." if failed else "All parts passed.", end=" ")
    print(f"It took {sum(result.seconds for result in results):.0f} s; see {given.json}.")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
