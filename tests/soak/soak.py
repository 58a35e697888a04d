"""Runs real nodes and clients through kills and disk faults, and checks bytes and leaks."""

import argparse
import collections
import contextlib
import random
import shutil
import tempfile
import time
from pathlib import Path

from baseline import excess, measure
from client import TALLIES
from sites import Site

# The number of nodes, and of those that are never killed.
SITES = {"steady": (1, 1), "lone": (1, 0), "cluster": (3, 1)}
RESOURCES = ("files", "sockets", "private_bytes")
WORK = ("evictions", "promotions", "compacted_bytes", "disk_errors")


class Soak(contextlib.ExitStack):
    def __init__(self, folder, seed=0, pace=100, sites=tuple(SITES)):
        super().__init__()
        self.random = random.Random(seed)
        self.sites = [Site(folder / name, self.random, pace, *SITES[name]) for name in sites]
        self.faults = collections.Counter()
        self.deck = []

    def __enter__(self):
        with contextlib.ExitStack() as started:
            for site in self.sites:
                started.enter_context(site).start()
            self.workers = [worker for site in self.sites for worker in site.workers]
            self.rest()
            self.baseline = self.latest = self.measure()
            self.push(started.pop_all())
        return self

    def load(self, seconds, longest_fault):
        """Faults come in shuffled rounds of all of them. A longest_fault of 0 means none."""
        self.ask_to_rest(False)
        end = time.monotonic() + seconds
        while time.monotonic() < end and longest_fault:
            if not self.deck:
                self.deck = [fault for site in self.sites for fault in site.faults()]
                self.random.shuffle(self.deck)
            fault = self.deck.pop()
            with fault():
                time.sleep(self.random.uniform(0, longest_fault))
            self.faults[fault.__name__] += 1
            self.watch(self.random.uniform(0, longest_fault))
        self.watch(end - time.monotonic())

    def checkpoint(self, patience=60):
        self.rest()
        for site in self.sites:
            site.empty()
        self.wait_until_none(self.leaks, patience)

    def leaks(self):
        self.latest = self.measure()
        return [
            f"{node}: {leak}"
            for node, now in self.latest.items()
            for leak in excess(now, self.baseline[node])
        ]

    def measure(self):
        return {
            f"{site.folder.name}-{number}": measure(node.process.pid, site.stores[number].stats())
            for site in self.sites
            for number, node in enumerate(site.nodes)
        }

    def tallies(self):
        rows = (worker.desk.tallies for worker in self.workers)
        return dict(zip(TALLIES, map(sum, zip(*rows, strict=True)), strict=True))

    def ask_to_rest(self, resting):
        for worker in self.workers:
            worker.desk.asked_to_rest.value = resting

    def rest(self):
        def busy():
            working = (worker for worker in self.workers if not worker.desk.resting.value)
            return [f"a client of {worker.address} hangs" for worker in working]

        self.ask_to_rest(True)
        self.wait_until_none(busy, 60)

    def watch(self, seconds):
        end = time.monotonic() + seconds
        while True:
            for site in self.sites:
                site.check_that_all_run()
            if time.monotonic() >= end:
                return
            time.sleep(0.05)

    def wait_until_none(self, find_problems, patience):
        end = time.monotonic() + patience
        while problems := find_problems():
            assert time.monotonic() < end, "; ".join(problems)
            self.watch(0.05)


def report(soak, minutes):
    counts = {**soak.tallies(), **soak.faults}
    print(f"{minutes:.1f} min:", ", ".join(f"{name} {n:,}" for name, n in counts.items()))
    for node, now in soak.latest.items():
        figures = [f"{name} {now[name]:,} ({soak.baseline[node][name]:,})" for name in RESOURCES]
        figures += [f"{name} {now[name]:,}" for name in WORK]
        print(f"  {node}:", ", ".join(figures), flush=True)


def positive(text):
    if not float(text) > 0:
        raise ValueError
    return float(text)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--minutes", type=positive, default=30, help="of load")
    parser.add_argument("--seed", type=int, default=0, help="of the calls and the faults")
    parser.add_argument("--pace", type=positive, default=200, help="calls a second, per client")
    parser.add_argument("--sites", nargs="+", choices=SITES, default=list(SITES), help="to run")
    options = parser.parse_args()

    folder = Path(tempfile.mkdtemp(prefix="tiffin-soak-"))
    print(f"Seed {options.seed}. If it fails, the disks and the nodes' logs stay in {folder}.")
    rounds = max(1, round(options.minutes / 3))
    seconds = options.minutes * 60 / rounds
    with Soak(folder, options.seed, options.pace, dict.fromkeys(options.sites)) as soak:
        for number in range(1, rounds + 1):
            soak.load(seconds, longest_fault=min(6, seconds / 20))
            soak.checkpoint()
            report(soak, number * seconds / 60)
        for worker in soak.workers:
            verified = worker.desk.tallies[TALLIES.index("values_verified")]
            assert verified, f"a client of {worker.address} has read nothing"
    shutil.rmtree(folder)
    print("No wrong byte, and all is back at its baseline (in brackets).")


if __name__ == "__main__":
    main()
