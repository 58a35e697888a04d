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
    "cores": 120,
}
# These run only when they are named.
OPTIONAL_TIME_LIMITS = {"vllm_engines": 420}
_ALL_PARTS = TIME_LIMITS | OPTIONAL_TIME_LIMITS
# The last part gets only what the others have left of this, so that a run ends within 8 minutes.
TOTAL_SECONDS = 475
_PYTHON_PATH = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
_GRACE_SECONDS = 1
_MAX_LOG_CHARACTERS = 20_000


def _wait(process: subprocess.Popen[bytes], limit: float) -> str | None:
    """Wait for a part, kill any nodes that it left running, and return its failure or None."""
    try:
        status = process.wait(limit)
        return f"it ended with status {status}" if status != 0 else None
    except subprocess.TimeoutExpired:
        process.terminate()
        time.sleep(_GRACE_SECONDS)
        return f"it was stopped at its time limit of {limit:.3g} s"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def time_limit(name: str, scale: float, used_seconds: float) -> float:
    if name in OPTIONAL_TIME_LIMITS:
        return OPTIONAL_TIME_LIMITS[name] * scale
    return max(0, min(TIME_LIMITS[name] * scale, TOTAL_SECONDS * scale - used_seconds))


def _run_part(name: str, arguments: argparse.Namespace, limit: float) -> PartResult:
    started = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="tiffin-kit-", dir=arguments.scratch) as folder:
        results, log = Path(folder, "results"), Path(folder, "log")
        results.touch()
        command = [sys.executable, "-u", "-m", "gpu_kit.part", name, arguments.program]
        with log.open("wb") as output:
            process = subprocess.Popen(
                [*command, folder, results, arguments.fake_cuda],
                cwd=folder,
                env={**os.environ, "PYTHONPATH": _PYTHON_PATH},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        error = _wait(process, limit)
        rows = [json.loads(line) for line in results.read_text().splitlines()]
        log_text = log.read_text(errors="replace")[-_MAX_LOG_CHARACTERS:]
    return PartResult(name, time.monotonic() - started, rows, error, log_text)


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="run", description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"only these, of: {', '.join(_ALL_PARTS)}")
    add("--json", type=Path, default=Path("gpu-kit.json"), help="where to write the results")
    add("--scratch", type=Path, help="a folder on the drive to measure, with 12 GiB free")
    add("--time-scale", type=float, default=1.0, help="multiplies every time limit")
    add("--fake-cuda", default="", metavar="MODULE", help="run on this fake CUDA runtime")
    add(
        "--program", default=str(Path(sys.executable).with_name("tiffin")), help="the tiffin binary"
    )
    arguments = parser.parse_args()
    # The parts run in folders of their own.
    arguments.program = str(Path(arguments.program).absolute())
    arguments.fake_cuda = arguments.fake_cuda and str(Path(arguments.fake_cuda).absolute())
    arguments.scratch = arguments.scratch and arguments.scratch.absolute()
    if unknown := [name for name in arguments.parts if name not in _ALL_PARTS]:
        parser.error(f"there is no part '{unknown[0]}'; choose from {', '.join(_ALL_PARTS)}")
    if arguments.scratch is not None and not arguments.scratch.is_dir():
        parser.error(f"'{arguments.scratch}' is not a folder; create it, or give another --scratch")
    try:
        arguments.json.touch()
    except OSError as error:
        parser.error(f"cannot write '{arguments.json}': {error.strerror}; give another --json")
    return arguments


def main() -> int:
    arguments = _parse_arguments()
    is_fake = bool(arguments.fake_cuda)
    if is_fake:
        print("This run uses a fake CUDA runtime, so its figures do not describe a GPU.")
    results: list[PartResult] = []
    for name in arguments.parts or TIME_LIMITS:
        limit = time_limit(name, arguments.time_scale, sum(each.seconds for each in results))
        results.append(_run_part(name, arguments, limit))
        print(table(results[-1], judge_targets=not is_fake), flush=True)
        parts = [{**dataclasses.asdict(result), "passed": result.passed} for result in results]
        arguments.json.write_text(json.dumps({"rehearsal": is_fake, "parts": parts}, indent=1))
    failed = [result.name for result in results if not result.passed]
    print(f"Failed: {', '.join(failed)}." if failed else "All parts passed.", end=" ")
    print(f"It took {sum(result.seconds for result in results):.0f} s; see {arguments.json}.")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
