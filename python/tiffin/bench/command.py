"""Defines the flags and the error handling that `tiffin bench` shares with other benchmarks."""

import argparse
import shutil
import signal
import sys
from collections.abc import Callable
from pathlib import Path

import tiffin
from tiffin._options import size_in_bytes
from tiffin.bench.compare import comparison
from tiffin.bench.compare.systems import BenchConfig, Peers

_REQUEST_BYTES = 64 << 20


def common_parser(name: str, description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=name, description=description)
    option = parser.add_argument
    option("--disk", default=".", help="a folder on the drive to measure (.)")
    option("--working-set", default="512MiB", help="the bytes that one round moves (512MiB)")
    option("--rounds", type=int, default=5, help="report the median of this many rounds (5)")
    option("--objects", type=int, default=1_000_000, help="the objects in a full node (1000000)")
    option("--json", action="store_true", help="print JSON")
    program = shutil.which("tiffin", path=Path(sys.executable).parent) or shutil.which("tiffin")
    option("--program", default=program, help=argparse.SUPPRESS)
    return parser


def table_parser(name: str, description: str) -> argparse.ArgumentParser:
    parser = common_parser(name, description)
    option = parser.add_argument
    option("--rows", action="append", default=[], metavar="TEXT", help="only rows with this text")
    option("--results", type=Path, metavar="FILE", help="a JSON file to update with the samples")
    option("--page", type=Path, metavar="FILE", help="a Markdown file whose table to update")
    return parser


def parse(parser: argparse.ArgumentParser) -> argparse.Namespace:
    arguments = parser.parse_args()
    if not 1 <= arguments.rounds <= 1000 or not 1000 <= arguments.objects <= 10**7:
        parser.error("give --rounds from 1 to 1000, and --objects from 1000 to 10000000")
    if not Path(arguments.disk).is_dir():
        parser.error(f"--disk {arguments.disk} is not a folder; create it first")
    if arguments.program is None:
        parser.error("the tiffin command is not on the PATH; install the tiffin package")
    return arguments


def working_set(arguments: argparse.Namespace) -> int:
    size = size_in_bytes(arguments.working_set, "--working-set")
    if size < _REQUEST_BYTES or size & (size - 1):
        raise tiffin.InvalidArgument("give a --working-set that is a power of two, from 64MiB")
    return size


def print_table(arguments: argparse.Namespace, peers: Peers) -> bool:
    """Run the comparison and print its table. Return False if a system failed."""
    config = BenchConfig(
        program=str(Path(arguments.program).absolute()),
        working_set=working_set(arguments),
        rounds=arguments.rounds,
        objects=arguments.objects,
        disk=Path(arguments.disk),
        rows=tuple(arguments.rows),
        peers=peers,
    )
    return comparison.run(config, arguments.results, arguments.page, arguments.json)


def run(benchmark: Callable[[], bool]) -> int:
    """Run a benchmark that returns whether it succeeded, and return the exit status."""
    # An exception unwinds the stack, which stops the benchmark's servers.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        return 0 if benchmark() else 1
    except (tiffin.Error, OSError, ModuleNotFoundError) as error:
        print(f"tiffin: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
