"""`python -m benchmarks.peers` prints the table of `tiffin bench` with a column for each peer."""

import argparse
import contextlib
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import tiffin
from benchmarks.peers import servers
from tiffin.bench import command
from tiffin.bench.compare.processes import ClientGroup
from tiffin.bench.compare.results import SPEED, TIFFIN, Experiment, Row, Target
from tiffin.bench.compare.rounds import SystemFactory
from tiffin.bench.compare.systems import BenchConfig, Peers
from tiffin.bench.compare.transfers import (
    MIB_1,
    SERVER_COPIES,
    SystemFactories,
    transfer_experiment,
)


@dataclass(frozen=True)
class InstalledPeers(Peers):
    """Each field is the virtual environment that has the peer, or None to leave the peer out."""

    mooncake: Path | None
    lmcache: Path | None
    redis: Path | None

    def local(self, size: int, clients: int) -> dict[str, SystemFactory[ClientGroup]]:
        factories: dict[str, SystemFactory[ClientGroup]] = {}
        if self.mooncake:
            factories["Mooncake"] = partial(
                servers.mooncake, self.mooncake, size, clients, "shared"
            )
        if self.lmcache:
            server = partial(servers.lmcache_server, self.lmcache, size, clients)
            factories["LMCache: the client copies"] = partial(server, "engine_driven")
            factories[SERVER_COPIES] = partial(server, "lmcache_driven")
        if self.redis:
            factories["Redis"] = partial(servers.redis, self.redis, clients, native=True)
        return factories

    def disk(self, folder: Path) -> dict[str, SystemFactory[ClientGroup]]:
        if not self.lmcache:
            return {}
        return {"LMCache": partial(servers.lmcache_files, self.lmcache, folder)}

    def remote(self, size: int) -> dict[str, SystemFactory[ClientGroup]]:
        if not self.mooncake:
            return {}
        return {"Mooncake": partial(servers.mooncake, self.mooncake, size, 1, "tcp")}

    def single_calls(self, size: int) -> dict[str, SystemFactory[ClientGroup]]:
        factories: dict[str, SystemFactory[ClientGroup]] = {}
        if self.mooncake:
            factories["Mooncake"] = partial(servers.mooncake, self.mooncake, size, 1, "own")
        if self.redis:
            factories["Redis"] = partial(servers.redis, self.redis, 1, native=False)
        return factories

    def extra_experiments(self, config: BenchConfig) -> list[Experiment]:
        """Compare the drop-in with Mooncake's fastest case, where the caller owns the memory."""
        size = config.working_set
        factories: SystemFactories = {
            TIFFIN: partial(servers.mooncake, Path(sys.prefix), size, 1, "own")
        }
        if self.mooncake:
            factories["Mooncake"] = partial(servers.mooncake, self.mooncake, size, 1, "own")
        targets = [Target(("Mooncake",))]
        rows = [Row(f"drop-in {verb}, 1 MiB, own pool", SPEED, targets) for verb in ("put", "get")]
        return [transfer_experiment(config, factories, size, {MIB_1: rows})]


def _environment(text: str) -> Path:
    if not Path(text, "bin/python3").exists():
        raise argparse.ArgumentTypeError(f"{text} has no bin/python3; give a virtual environment")
    return Path(text).absolute()


def main() -> int:
    parser = command.table_parser("python -m benchmarks.peers", __doc__)
    for peer, package in (("mooncake", "Mooncake"), ("lmcache", "LMCache"), ("redis", "redis-py")):
        parser.add_argument(
            f"--{peer}",
            type=_environment,
            metavar="VENV",
            help=f"an environment that has {package}",
        )
    arguments = command.parse(parser)
    if arguments.mooncake:
        # This must precede any thread, and applies to all systems alike. If the host refuses it,
        # Mooncake's cells report that.
        with contextlib.suppress(tiffin.Unavailable):
            servers.isolate_network()
    peers = InstalledPeers(arguments.mooncake, arguments.lmcache, arguments.redis)
    return command.run(partial(command.print_table, arguments, peers))


if __name__ == "__main__":
    sys.exit(main())
