"""The command line of `tiffin bench`."""

import argparse
import json
import shutil
import signal
import sys
from dataclasses import asdict
from pathlib import Path

import tiffin
from tiffin._options import size_in_bytes
from tiffin.bench import admission, cluster, disk, metadata, tls
from tiffin.bench.compare import comparison
from tiffin.bench.compare.systems import Bench
from tiffin.bench.figures import Figure, describe_machine, table

_PARTS = (
    "metadata",
    "admission",
    "disk",
    "cluster",
    "tls",
    "samples",
    "model",
    "rotation",
    "quality",
    "gpu",
    "vllm",
)
_REQUEST_BYTES = 64 << 20


def _environment(text: str) -> Path:
    if not Path(text, "bin/python3").exists():
        raise argparse.ArgumentTypeError(f"{text} has no bin/python3; give a virtual environment")
    return Path(text).absolute()


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="tiffin bench",
        description="Runs Tiffin, its peers and the hardware's limits on the same work, with "
        "servers of its own.",
    )
    option = parser.add_argument
    option("--rows", action="append", default=[], metavar="TEXT", help="only rows that have this")
    for peer, package in (("mooncake", "Mooncake"), ("lmcache", "LMCache"), ("redis", "redis-py")):
        option(
            f"--{peer}", type=_environment, metavar="VENV", help=f"has {package}; adds that peer"
        )
    option("--results", type=Path, metavar="FILE", help="JSON to update with the rows' samples")
    option("--page", type=Path, metavar="FILE", help="Markdown whose table and plot to update")
    option("--only", choices=_PARTS, action="append", help="run this part, and not the table")
    option("--disk", default=".", help="a folder on the drive to measure (.)")
    option("--working-set", default="512MiB", help="what a pass moves (512MiB)")
    option("--rounds", type=int, default=5, help="the median of this many (5)")
    option("--objects", type=int, default=1_000_000, help="in a well-filled node (1000000)")
    option("--questions", type=int, default=100, help="for quality, in a set (100)")
    option("--plot", help="for quality: an SVG file to write, with Matplotlib")
    option("--json", action="store_true", help="print JSON")
    option("--program", default=shutil.which("tiffin"), help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if not 1 <= arguments.rounds <= 1000 or not 1000 <= arguments.objects <= 10**7:
        parser.error("give --rounds from 1 to 1000, and --objects from 1000 to 10000000")
    if not 1 <= arguments.questions <= 1000:
        parser.error("give --questions from 1 to 1000")
    if arguments.only and (arguments.rows or arguments.results or arguments.page):
        parser.error("--rows, --results and --page are for the table; leave out --only")
    if not Path(arguments.disk).is_dir():
        parser.error(f"--disk {arguments.disk} is no folder; make it first")
    if arguments.program is None:
        parser.error("the tiffin command is not on the PATH; run this as `tiffin bench`")
    return arguments


def _working_set(arguments: argparse.Namespace) -> int:
    size = size_in_bytes(arguments.working_set, "--working-set")
    if size < _REQUEST_BYTES or size & (size - 1):
        raise tiffin.InvalidArgument("give a --working-set that is a power of two, from 64MiB")
    return size


def _compare(arguments: argparse.Namespace) -> bool:
    bench = Bench(
        program=str(Path(arguments.program).absolute()),
        working_set=_working_set(arguments),
        rounds=arguments.rounds,
        objects=arguments.objects,
        disk=Path(arguments.disk),
        rows=tuple(arguments.rows),
        mooncake=arguments.mooncake,
        lmcache=arguments.lmcache,
        redis=arguments.redis,
    )
    return comparison.run(bench, arguments.results, arguments.page, arguments.json)


def _measure(arguments: argparse.Namespace) -> list[Figure]:
    parts, working_set = arguments.only, _working_set(arguments)
    figures = []
    if "metadata" in parts:
        figures += metadata.measure(arguments.program, arguments.objects)
    if "admission" in parts:
        figures += admission.measure(arguments.rounds)
    if "disk" in parts:
        figures += disk.measure_amplification(arguments.program, arguments.disk, working_set)
        figures += disk.measure_start(arguments.program, arguments.disk, arguments.objects)
    if "cluster" in parts:
        figures += cluster.measure(arguments.program, working_set, arguments.rounds)
        figures += cluster.measure_loss(arguments.program, arguments.objects)
        figures += cluster.measure_placement()
    if "tls" in parts:
        figures += tls.measure(arguments.program, working_set, arguments.rounds)
    if "samples" in parts:
        from tiffin.bench import samples

        figures += samples.measure(arguments.program, arguments.rounds)
    if "model" in parts:
        from tiffin.bench import model

        figures += model.measure(arguments.program, arguments.rounds)
    if "quality" in parts:
        from tiffin.bench import quality

        figures += quality.measure(arguments.program, arguments.questions, arguments.plot)
    if "rotation" in parts:
        from tiffin.bench import rotation

        figures += rotation.measure(arguments.program, working_set, arguments.rounds)
    if "gpu" in parts:
        from tiffin.bench import gpu

        figures += gpu.measure(arguments.program, arguments.rounds)
    if "vllm" in parts:
        from tiffin.bench import engine

        figures += engine.measure(arguments.program, arguments.rounds)
    return figures


def main() -> int:
    arguments = _parse_arguments()
    # The servers are then stopped, as after Ctrl-C.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        if not arguments.only:
            return 0 if _compare(arguments) else 1
        figures = _measure(arguments)
    except (tiffin.Error, OSError, ModuleNotFoundError) as error:
        print(f"tiffin: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    if arguments.json:
        report = {"machine": describe_machine(), "figures": [asdict(row) for row in figures]}
        print(json.dumps(report, indent=2))
    else:
        print(f"{describe_machine()}\n\n{table(figures)}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
