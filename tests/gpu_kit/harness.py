"""Provides the harness that each part of the kit receives."""

import contextlib
import itertools
import json
import os
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch

import tiffin
from benchmarks.micro.gpu import await_registration
from gpu_kit.fake import FakeCuda
from tiffin.bench.node import NodeProcess, running_node


class Harness:
    """Gives a part access to the device, starts nodes, and records results.

    On the fake runtime, tensors are in host memory and the figures are meaningless.
    """

    def __init__(self, program: str, folder: Path, results: Path, fake_module: str | None) -> None:
        self.program = program
        self.folder = folder  # A scratch folder, which is removed when the part ends.
        self.fake = FakeCuda(fake_module) if fake_module else None
        self.is_real = self.fake is None
        self.device = "cuda" if self.is_real else "cpu"
        self._results = results
        self._disk_numbers = itertools.count()

    def check(self, name: str, passed: bool) -> None:
        """Record a check. A failed check fails the kit, but the part continues."""
        self._record({"name": name, "passed": bool(passed)})

    def figure(
        self,
        name: str,
        value: float,
        unit: str = "",
        *,
        at_least: float | None = None,
        at_most: float | None = None,
    ) -> None:
        """Record a measurement. A missed target is reported, but does not fail the kit."""
        self._record(
            {"name": name, "value": value, "unit": unit, "at_least": at_least, "at_most": at_most}
        )

    def info(self, name: str, text: str) -> None:
        self._record({"name": name, "text": text})

    def node(
        self, memory_bytes: int, *flags: str, disk_bytes: int = 0
    ) -> contextlib.AbstractContextManager[NodeProcess]:
        """Run `tiffin serve` in another process, with its arena faulted in."""
        if disk_bytes:
            disk = self.folder / f"disk-{next(self._disk_numbers)}"
            flags = (*flags, "--disk", str(disk), "--disk-size", str(disk_bytes))
        return running_node(self.program, memory_bytes, *flags)

    def on_gpu(self, tensor: torch.Tensor) -> Any:
        """Return a tensor of `device` in a form that Tiffin treats as GPU memory."""
        return self.fake.on_gpu(tensor) if self.fake else tensor

    @contextlib.contextmanager
    def connect(self, address: str, **settings: object) -> Iterator[tiffin.Store]:
        """Yield a client with the arena registered. `batch_size=N` sets TIFFIN_GPU_BATCH_SIZE."""
        variables = {f"TIFFIN_GPU_{name.upper()}": str(value) for name, value in settings.items()}
        with tiffin.connect(address, timeout=60) as store:
            with mock.patch.dict(os.environ, variables):
                self.start_registration(store)
            await_registration(store)
            yield store

    def start_registration(self, store: tiffin.Store) -> None:
        store.get_into("no such key", self.on_gpu(self.random_bytes(1)))

    def random_bytes(self, *shape: int) -> torch.Tensor:
        return torch.randint(256, shape, dtype=torch.uint8, device=self.device)

    def synchronize(self) -> None:
        if self.is_real:
            torch.cuda.synchronize()

    def delay(self) -> None:
        """Keep the current stream busy for about 0.1 s, so that its next work starts late."""
        if self.is_real:
            torch.cuda._sleep(200_000_000)

    @contextlib.contextmanager
    def side_stream(self, after_earlier_work: bool = True) -> Iterator[None]:
        """Make a new stream the current one."""
        if after_earlier_work:
            self.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()) if self.is_real else contextlib.nullcontext():
            yield

    def capture(self, work: Callable[[], object]) -> Callable[[], object]:
        """Capture `work` as a CUDA graph, and return the function that replays it."""
        if self.fake:
            return work
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            work()
        return graph.replay

    def seconds(self, work: Callable[[], object], rounds: int = 1) -> float:
        """Return the median duration of `work`, including the GPU work that it queues."""
        samples = []
        for _ in range(rounds):
            self.synchronize()
            started = time.perf_counter()
            work()
            self.synchronize()
            samples.append(time.perf_counter() - started)
        return statistics.median(samples)

    def _record(self, row: dict[str, object]) -> None:
        # A part may be killed at its time limit, so each row goes to the file at once.
        with self._results.open("a") as results:
            print(json.dumps(row), file=results)
