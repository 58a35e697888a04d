"""Runs real nodes and clients through kills and disk faults, and checks bytes and leaks."""

import argparse
import collections
import contextlib
import random
import shutil
import tempfile
import time
from pathlib import Path

from baseline import exceeded_bounds, measure
from client import COUNTERS
from deployments import Deployment

# For each deployment: the number of nodes, and how many of them are never killed.
DEPLOYMENTS = {"steady": (1, 1), "lone": (1, 0), "cluster": (3, 1)}
RESOURCES = ("files", "sockets", "private_bytes")
ACTIVITY = ("evictions", "promotions", "compacted_bytes", "disk_errors")


class Soak(contextlib.ExitStack):
    def __init__(self, folder, seed=0, rate=100, deployments=tuple(DEPLOYMENTS)):
        super().__init__()
        self.random = random.Random(seed)
        self.deployments = [
            Deployment(folder / name, self.random, rate, *DEPLOYMENTS[name]) for name in deployments
        ]
        self.faults = collections.Counter()
        self.fault_queue = []

    def __enter__(self):
        with contextlib.ExitStack() as started:
            for deployment in self.deployments:
                started.enter_context(deployment).start()
            self.workers = [
                worker for deployment in self.deployments for worker in deployment.workers
            ]
            self.pause_clients()
            self.baseline = self.latest = self.measure()
            self.push(started.pop_all())
        return self

    def load(self, seconds, longest_fault):
        """Runs the clients, and injects all faults in shuffled rounds unless longest_fault is 0."""
        self.request_pause(False)
        end = time.monotonic() + seconds
        while time.monotonic() < end and longest_fault:
            if not self.fault_queue:
                self.fault_queue = [
                    fault for deployment in self.deployments for fault in deployment.faults()
                ]
                self.random.shuffle(self.fault_queue)
            fault = self.fault_queue.pop()
            with fault():
                time.sleep(self.random.uniform(0, longest_fault))
            self.faults[fault.__name__] += 1
            self.watch(self.random.uniform(0, longest_fault))
        self.watch(end - time.monotonic())

    def checkpoint(self, timeout=60):
        self.pause_clients()
        for deployment in self.deployments:
            deployment.empty()
        self.wait_until_none(self.leaks, timeout)

    def leaks(self):
        self.latest = self.measure()
        return [
            f"{node}: {leak}"
            for node, now in self.latest.items()
            for leak in exceeded_bounds(now, self.baseline[node])
        ]

    def measure(self):
        return {
            f"{deployment.folder.name}-{number}": measure(
                node.process.pid, deployment.stores[number].stats()
            )
            for deployment in self.deployments
            for number, node in enumerate(deployment.nodes)
        }

    def counters(self):
        rows = (worker.state.counters for worker in self.workers)
        return dict(zip(COUNTERS, map(sum, zip(*rows, strict=True)), strict=True))

    def request_pause(self, paused):
        for worker in self.workers:
            worker.state.pause_requested.value = paused

    def pause_clients(self):
        def busy():
            working = (worker for worker in self.workers if not worker.state.paused.value)
            return [f"a client of {worker.address} hangs" for worker in working]

        self.request_pause(True)
        self.wait_until_none(busy, 60)

    def watch(self, seconds):
        end = time.monotonic() + seconds
        while True:
            for deployment in self.deployments:
                deployment.check_processes()
            if time.monotonic() >= end:
                return
            time.sleep(0.05)

    def wait_until_none(self, find_problems, timeout):
        end = time.monotonic() + timeout
        while problems := find_problems():
            assert time.monotonic() < end, "; ".join(problems)
            self.watch(0.05)


def report(soak, minutes):
    counts = {**soak.counters(), **soak.faults}
    print(f"{minutes:.1f} min:", ", ".join(f"{name} {n:,}" for name, n in counts.items()))
    for node, now in soak.latest.items():
        figures = [f"{name} {now[name]:,} ({soak.baseline[node][name]:,})" for name in RESOURCES]
        figures += [f"{name} {now[name]:,}" for name in ACTIVITY]
        print(f"  {node}:", ", ".join(figures), flush=True)


def positive(text):
    if not float(text) > 0:
        raise ValueError
    return float(text)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--minutes", type=positive, default=30, help="how long to run the load")
    parser.add_argument("--seed", type=int, default=0, help="seeds the calls and the faults")
    parser.add_argument("--pace", type=positive, default=200, help="calls a second, per client")
    parser.add_argument(
        "--sites",
        nargs="+",
        choices=DEPLOYMENTS,
        default=list(DEPLOYMENTS),
        help="deployments to run",
    )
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
            verified = worker.state.counters[COUNTERS.index("values_verified")]
            assert verified, f"a client of {worker.address} has read nothing"
    shutil.rmtree(folder)
    print(
        "Every byte read was correct, and all resources are back at their baseline (in brackets)."
    )


if __name__ == "__main__":
    main()
