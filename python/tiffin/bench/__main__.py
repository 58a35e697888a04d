"""The command line of `tiffin bench`."""

import argparse
import json
import shutil
import sys
from dataclasses import asdict

import tiffin
from tiffin._options import size_in_bytes
from tiffin.bench import admission, bandwidth, cluster, disk, drop_in, latency, metadata
from tiffin.bench.figures import Figure, describe_machine, table

_PARTS = (
    "bandwidth",
    "latency",
    "metadata",
    "admission",
    "disk",
    "cluster",
    "samples",
    "model",
    "rotation",
    "quality",
    "mooncake",
    "gpu",
    "vllm",
)


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="tiffin bench",
        description="Starts nodes of its own, and measures them from this process.",
    )
    parser.add_argument("--only", choices=_PARTS, action="append", help="run only this part")
    parser.add_argument(
        "--all",
        action="store_true",
        help="also disk (fio), cluster (etcd), samples, model, rotation",
    )
    parser.add_argument("--mooncake", help="for that part: an environment with Mooncake's wheel")
    parser.add_argument("--disk", default=".", help="a folder on the drive to measure (.)")
    parser.add_argument("--working-set", default="1GiB", help="the node's memory (1GiB)")
    parser.add_argument("--rounds", type=int, default=7, help="the median of this many (7)")
    parser.add_argument("--objects", type=int, default=1_000_000, help="for metadata (1000000)")
    parser.add_argument("--questions", type=int, default=100, help="for quality, in a set (100)")
    parser.add_argument("--plot", help="for quality: an SVG file to write, with Matplotlib")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--program", default=shutil.which("tiffin"), help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if not 1 <= arguments.rounds <= 1000 or not 1000 <= arguments.objects <= 10**8:
        parser.error("give --rounds from 1 to 1000, and --objects from 1000 to 100000000")
    if not 1 <= arguments.questions <= 1000:
        parser.error("give --questions from 1 to 1000")
    if arguments.program is None:
        parser.error("the tiffin command is not on the PATH; run this as `tiffin bench`")
    return arguments


def _measure(arguments: argparse.Namespace) -> list[Figure]:
    parts = arguments.only or (_PARTS[:9] if arguments.all else _PARTS[:4])
    working_set = size_in_bytes(arguments.working_set, "--working-set")
    figures = []
    if "bandwidth" in parts:
        figures += bandwidth.measure(arguments.program, working_set, arguments.rounds)
    if "latency" in parts:
        figures += latency.measure(arguments.program, arguments.rounds)
    if "metadata" in parts:
        figures += metadata.measure(arguments.program, arguments.objects)
    if "admission" in parts:
        figures += admission.measure(arguments.program, arguments.rounds)
    if "disk" in parts:
        figures += disk.measure(arguments.program, arguments.disk, working_set, arguments.rounds)
        figures += disk.measure_start(arguments.program, arguments.disk, arguments.objects)
    if "cluster" in parts:
        figures += cluster.measure(arguments.program, working_set, arguments.rounds)
        figures += cluster.measure_loss(arguments.program, arguments.objects)
        figures += cluster.measure_placement()
    if "samples" in parts:
        from tiffin.bench import samples

        figures += samples.measure(arguments.program, arguments.rounds)
    if "mooncake" in parts:
        figures += drop_in.measure(
            arguments.program, arguments.mooncake, working_set, arguments.rounds
        )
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
    try:
        figures = _measure(arguments)
    except (tiffin.Error, OSError, ModuleNotFoundError) as error:
        print(f"tiffin: {error}", file=sys.stderr)
        return 1
    if arguments.json:
        report = {"machine": describe_machine(), "figures": [asdict(row) for row in figures]}
        print(json.dumps(report, indent=2))
    else:
        print(f"{describe_machine()}\n\n{table(figures)}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
