"""Drives the vLLM connector's worker as vLLM's model runner does, but without vLLM."""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterator

import torch

from gpu_kit.harness import Harness
from tiffin import kv
from tiffin.vllm._cache_layout import CacheGroup, CacheLayer, WorkerCache
from tiffin.vllm._client import ConnectorClient
from tiffin.vllm._handshakes import merge_handshakes
from tiffin.vllm._messages import ConnectorMetadata, HandshakeMetadata, Load
from tiffin.vllm._settings import Settings
from tiffin.vllm._worker import Worker

_RANK = (0, 0)
_NAMESPACE = "kit"
_SIZES = {"L": 4, "B": 24, "H": 8, "N": 16, "C": 256}
_SAVED, _LOADED = [5, 2, 9, 3, 17, 11], [20, 0, 7, 8, 1, 14]
_prompt_numbers = itertools.count()
_UNTOUCHED = sorted(set(range(_SIZES["B"])) - set(_LOADED))


class _Engine:
    """One rank's cache and worker. `layout` orders the cache's axes in memory, as vLLM's does."""

    def __init__(self, harness: Harness, worker: Worker, layout: str) -> None:
        self._worker = worker
        sizes = [_SIZES[axis] for axis in layout[:-1]]
        # Bytes, as [layers, blocks, heads, tokens, content].
        self.memory = harness.random_bytes(*sizes, 2 * _SIZES["C"]).permute(
            *map(layout.index, "LBHNC")
        )
        layers = [
            CacheLayer(f"layer {number}", tensor, _SIZES["N"], "bfloat16", "keys and values")
            for number, tensor in enumerate(self.memory.view(torch.bfloat16))
        ]
        cache = WorkerCache(
            [CacheGroup(0, layers, _SIZES["N"])],
            [layer.name for layer in layers],
            waits_for_layers=True,
        )
        cache.tensors = [
            (harness.on_gpu(one), harness.on_gpu(other)) for one, other in cache.tensors
        ]
        worker.register(cache)
        setup = merge_handshakes({_RANK: HandshakeMetadata(cache.layers)}, {_RANK})
        self._layout = setup.layout
        self.step(ConnectorMetadata(_NAMESPACE, setup))

    def new_prompt(self) -> kv.Prompt:
        return kv.Prompt(self._layout, [next(_prompt_numbers)] * (len(_SAVED) * _SIZES["N"]))

    def step(self, orders: ConnectorMetadata, forward: Callable[[], object] = lambda: None) -> None:
        self._worker.before_step(orders)
        forward()
        self._worker.start_loads(orders)
        self._worker.start_save(orders)

    def save(self, prompt: kv.Prompt, forward: Callable[[], object] = lambda: None) -> bool:
        plan = kv.Plan.for_save(prompt, [_SAVED])
        self.step(ConnectorMetadata(_NAMESPACE, save_jobs=[0], save=plan), forward)
        return self.job_succeeds()

    def start_load(self, prompt: kv.Prompt, forward: Callable[[], object] = lambda: None) -> None:
        plan = kv.Plan.for_load(prompt, [_LOADED])
        self.step(ConnectorMetadata(_NAMESPACE, loads=[Load("request", 0, plan, True)]), forward)

    def job_succeeds(self) -> bool:
        """Poll, as the runner does between steps. Every transfer ends by its deadline."""
        while True:
            self._worker.take_results()
            if (reports := self._worker.take_worker_metadata()) is not None:
                return reports.ends == [(0, _RANK, True)]
            time.sleep(0.0004)


@contextlib.contextmanager
def _engine(harness: Harness, address: str, layout: str) -> Iterator[_Engine]:
    settings = Settings(address=address, timeout=20)
    with (
        contextlib.closing(ConnectorClient(settings)) as link,
        contextlib.closing(Worker(settings, _RANK, link)) as worker,
    ):
        yield _Engine(harness, worker, layout)


def _loads_back(harness: Harness, engine: _Engine, prompt: kv.Prompt, values: torch.Tensor) -> bool:
    """Whether a load gives the saved blocks of `values`, and leaves all other blocks alone."""
    harness.synchronize()
    expected = engine.memory.clone()
    expected[:, _LOADED] = values[:, _SAVED]
    engine.start_load(prompt)
    return engine.job_succeeds() and torch.equal(engine.memory, expected)


def _save_follows_side_stream(harness: Harness, engine: _Engine) -> bool:
    prompt, values = engine.new_prompt(), harness.random_bytes(*engine.memory.shape)

    def forward() -> None:
        harness.delay()
        engine.memory.copy_(values)

    with harness.side_stream():
        is_saved = engine.save(prompt, forward)
    return is_saved and _loads_back(harness, engine, prompt, values)


def _save_follows_graph(harness: Harness, engine: _Engine) -> bool:
    values = harness.random_bytes(*engine.memory.shape)

    def forward() -> None:
        harness.delay()
        engine.memory.copy_(values)

    replay, results = harness.capture(forward), []
    for _ in range(2):
        prompt = engine.new_prompt()
        values.copy_(harness.random_bytes(*values.shape))
        results.append(engine.save(prompt, replay) and _loads_back(harness, engine, prompt, values))
    return all(results)


def _load_follows_late_write(harness: Harness, engine: _Engine) -> bool:
    """The previous step's draft model still writes to the blocks that the load has been given."""
    prompt, values, stale = engine.new_prompt(), *harness.random_bytes(2, *engine.memory.shape)
    is_saved = engine.save(prompt, lambda: engine.memory.copy_(values))
    with harness.side_stream():
        harness.delay()
        engine.memory.copy_(stale)
        engine.start_load(prompt)
    is_loaded = engine.job_succeeds()
    harness.synchronize()
    return (
        is_saved
        and is_loaded
        and torch.equal(engine.memory[:, _LOADED], values[:, _SAVED])
        and torch.equal(engine.memory[:, _UNTOUCHED], stale[:, _UNTOUCHED])
    )


def _another_layout_loads(harness: Harness, engine: _Engine, address: str) -> bool:
    prompt = engine.new_prompt()
    with _engine(harness, address, "BLNHC") as other:
        return engine.save(prompt) and _loads_back(harness, other, prompt, engine.memory)


def _load_time_beside_forward(harness: Harness, engine: _Engine) -> float:
    """Return a load's duration as a fraction of its step's. It should not wait for the step."""
    prompt = engine.new_prompt()
    engine.save(prompt)
    with harness.side_stream():
        started = time.perf_counter()
        engine.start_load(prompt, harness.delay)
    engine.job_succeeds()
    loaded = time.perf_counter()
    harness.synchronize()
    return (loaded - started) / (time.perf_counter() - started)


def run(harness: Harness) -> None:
    checks = {
        "a save follows a side stream's write": _save_follows_side_stream,
        "a save follows a graph's replay": _save_follows_graph,
        "a load follows a late write on the compute stream": _load_follows_late_write,
    }
    with harness.node(256 << 20) as node:
        for layout in ("LBNHC", "LBHNC", "BLHNC", "LHBNC"):
            with _engine(harness, node.address, layout) as engine:
                for name, check in checks.items():
                    harness.check(f"{layout}: {name}", check(harness, engine))
                is_shared = _another_layout_loads(harness, engine, node.address)
                harness.check(f"{layout}: an engine with BLNHC loads its blocks", is_shared)
                share = _load_time_beside_forward(harness, engine)
                harness.figure(f"{layout}: a load's time over its own step's", share, at_most=0.5)
