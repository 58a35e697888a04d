"""The first token of a long prompt: recomputed, with its KV on the GPU, and loaded from Tiffin.

The three cached cases each compute the prompt's last token and nothing else. The case with the KV
on the GPU has capacity for that token, so it copies nothing and no cache could be faster.
"""

import contextlib
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch

import tiffin
from benchmarks.micro.model import measure_check
from gpu_kit.drive import direct_read_speed
from gpu_kit.harness import Harness
from gpu_kit.models import (
    GREEDY,
    LLAMA_8B,
    TINY_LLAMA,
    cache_of,
    logged_warnings,
    random_llama,
    relative_error,
)
from gpu_kit.paged_cache import MIB
from tiffin import kv
from tiffin.bench.first_token import timed_generate
from tiffin.hf import CachedModel, Reuse
from tiffin.hf._layers import resumed, token_parts
from tiffin.hf._probe import cache_argument, empty_cache
from tiffin.hf._versions import Versions

_TARGET_RATIO = 1.15
# The norm of the logits' difference, over their norm. A prefill and a single token run in
# different kernels, which round differently in bfloat16.
_TOLERANCE = 0.1
_ROUNDS = 9
_SLOW_ROUNDS = 3
_DISK_SECONDS = 20  # No further round from disk starts after this long.

Kv = list[dict[str, torch.Tensor]]  # The keys and values of each layer.


@dataclass(frozen=True)
class _Answer:
    seconds: float  # Until the first token was on the host.
    logits: torch.Tensor
    has_same_kv: bool = True
    reuse: Reuse | None = None


class _Workload:
    """Holds one model and one prompt, and answers the prompt in each of the measured ways."""

    def __init__(self, harness: Harness) -> None:
        self.model = random_llama(LLAMA_8B if harness.is_real else TINY_LLAMA, harness.device)
        self.tokens = 32_768 if harness.is_real else 512
        self.prompt = torch.randint(self.model.config.vocab_size, (1, self.tokens)).to(
            harness.device
        )
        self.kv: Kv = []
        self._harness = harness
        self._settings = {**GREEDY, "attention_mask": torch.ones_like(self.prompt)}

    @property
    def kv_bytes(self) -> int:
        config = self.model.config
        heads = config.num_hidden_layers * config.num_key_value_heads
        return int(2 * heads * self.tokens * config.head_dim * self.model.dtype.itemsize)

    def store_prompt(self, cached: CachedModel) -> None:
        """Prefill and store the prompt, and keep its original KV on the GPU as the reference."""
        output = self._generate(cached)[0]
        self.kv = [token_parts(layer) for layer in cache_of(output).layers]

    def recomputed(self) -> _Answer:
        output, seconds = self._generate(self.model)
        return _Answer(seconds, output.logits[0])

    def from_gpu(self, held: Kv) -> _Answer:
        cache = empty_cache(self.model)
        for number, parts in enumerate(held):
            cache.layers[number] = resumed(cache.layers[number], dict(parts), self.tokens - 1)
        output, seconds = self._generate(self.model, **{cache_argument(self.model): cache})
        return _Answer(seconds, output.logits[0])

    def from_tiffin(self, cached: CachedModel) -> _Answer:
        output, seconds = self._generate(cached)
        has_same_kv = True
        for layer, expected in zip(cache_of(output).layers, self.kv, strict=True):
            for part, tensor in token_parts(layer).items():
                has_same_kv &= torch.equal(tensor[:, :, :-1], expected[part][:, :, :-1])
                # The next load may be given this memory, and must not find the right KV in it.
                tensor.fill_(torch.nan)
        return _Answer(seconds, output.logits[0], has_same_kv, cached.last)

    def _generate(self, model: Any, **arguments: Any) -> tuple[Any, float]:
        self._harness.synchronize()
        timed = timed_generate(model, input_ids=self.prompt, **self._settings, **arguments)
        return timed.output, timed.first_token_seconds


def _report_time(harness: Harness, name: str, answers: list[_Answer]) -> float:
    print(f"{name}, in ms:", *(f"{answer.seconds * 1e3:.1f}" for answer in answers))
    median = statistics.median(answer.seconds for answer in answers)
    harness.figure(f"first token, {name}", median * 1e3, "ms")
    return median


def _check_loads(
    harness: Harness, workload: _Workload, tier: str, answers: list[_Answer], on_gpu: _Answer
) -> None:
    reused = min(answer.reuse.reused_tokens if answer.reuse else 0 for answer in answers)
    harness.figure(f"tokens reused from {tier}", reused)
    harness.check(f"all tokens but the last come from {tier}", reused == workload.tokens - 1)
    harness.check(f"KV from {tier} is bit-identical", all(answer.has_same_kv for answer in answers))
    are_equal = all(torch.equal(answer.logits, on_gpu.logits) for answer in answers)
    harness.check(f"logits from {tier} equal those with the KV on the GPU", are_equal)


def _check_logits(
    harness: Harness, workload: _Workload, loaded: _Answer, recomputed: _Answer
) -> None:
    """Compare the logits with a recomputation, and show that wrong KV would fail the checks."""
    error = relative_error(loaded.logits, recomputed.logits)
    harness.figure("relative error of the logits against the recomputation", error)
    harness.check(f"that error is under {_TOLERANCE}", error < _TOLERANCE)

    wrong = [{"keys": entry["keys"], "values": entry["values"].clone()} for entry in workload.kv]
    middle = workload.tokens // 2
    for parts in wrong:
        parts["values"][:, :, middle : middle + 16] = parts["values"][:, :, :16]
    differs = not torch.equal(
        workload.from_gpu(wrong).logits, workload.from_gpu(workload.kv).logits
    )
    harness.check("one wrong block would change the logits", differs)

    wrong = [
        {"keys": entry["keys"], "values": entry["values"].roll(16, dims=2)} for entry in workload.kv
    ]
    error = relative_error(workload.from_gpu(wrong).logits, recomputed.logits)
    harness.figure("the same error with all values shifted by a block", error)
    harness.check(f"that error is over {_TOLERANCE}", error > _TOLERANCE)


def _pinned_bytes_per_second(harness: Harness, size: int) -> float:
    source = torch.zeros(size, dtype=torch.uint8, pin_memory=harness.is_real)
    target = torch.zeros(size, dtype=torch.uint8, device=harness.device)
    return size / harness.seconds(lambda: target.copy_(source, non_blocking=True), _ROUNDS)


def _measure_memory(
    harness: Harness, workload: _Workload, cached: CachedModel
) -> tuple[_Answer, _Answer]:
    """Return an answer with the KV on the GPU, and one from Tiffin's memory."""
    warm_up = [workload.from_tiffin(cached) for _ in range(3)]
    workload.from_gpu(workload.kv)
    print("warm-up, in ms:", *(f"{answer.seconds * 1e3:.0f}" for answer in warm_up))

    on_gpu, loaded = [], []
    for _ in range(_ROUNDS):
        on_gpu.append(workload.from_gpu(workload.kv))
        loaded.append(workload.from_tiffin(cached))
    speed = _pinned_bytes_per_second(harness, min(workload.kv_bytes, 1024 * MIB))
    best = _report_time(harness, "KV on the GPU", on_gpu) + workload.kv_bytes / speed
    ratio = _report_time(harness, "from memory", loaded) / best
    harness.figure("pinned copy to the GPU", speed / 1e9, "GB/s")
    harness.figure("KV on the GPU plus its bytes at that speed", best * 1e3, "ms")
    harness.figure("first token from memory, against that", ratio, "x", at_most=_TARGET_RATIO)
    is_repeatable = all(torch.equal(answer.logits, on_gpu[0].logits) for answer in on_gpu)
    harness.check("logits with the KV on the GPU are the same each time", is_repeatable)
    _check_loads(harness, workload, "memory", warm_up + loaded, on_gpu[0])
    return on_gpu[0], loaded[0]


@contextlib.contextmanager
def _recording(methods: dict[str, tuple[Any, str]]) -> Iterator[dict[str, tuple[float, float]]]:
    """Record the start and end of the first call of each method, given as (owner, name)."""
    times: dict[str, tuple[float, float]] = {}

    def recorded(label: str, method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **keywords: Any) -> Any:
            started = time.perf_counter()
            result = method(*arguments, **keywords)
            times.setdefault(label, (started, time.perf_counter()))
            return result

        return call

    with contextlib.ExitStack() as patches:
        for label, (owner, name) in methods.items():
            replacement = recorded(label, getattr(owner, name))
            patches.enter_context(mock.patch.object(owner, name, replacement))
        yield times


def _report_breakdown(harness: Harness, workload: _Workload, cached: CachedModel) -> None:
    methods = {
        "call": (CachedModel, "generate"),
        "match": (kv.Cache, "match"),
        "submit": (kv.Cache, "submit_load"),
        "weights": (Versions, "current"),
        "wait": (tiffin.Job, "result"),
        "forward": (CachedModel, "_run_model"),
    }
    samples = defaultdict(list)
    for _ in range(5):
        with _recording(methods) as times:
            workload.from_tiffin(cached)
        steps = {
            "arguments, keys and match": (times["call"][0], times["match"][1]),
            "allocating and describing pages": (times["match"][1], times["submit"][0]),
            "load": (times["submit"][0], times["wait"][1]),
            "checking the weights, during the load": times["weights"],
            "filling in the cache object": (times["wait"][1], times["forward"][0]),
            "forward": times["forward"],
            "after the first token": (times["forward"][1], times["call"][1]),
        }
        for step, (started, ended) in steps.items():
            samples[step].append(ended - started)
    for step, seconds in samples.items():
        harness.figure(f"from memory: {step}", statistics.median(seconds) * 1e3, "ms")
    speed = workload.kv_bytes / statistics.median(samples["load"])
    harness.figure("from memory: speed of the load", speed / 1e9, "GB/s")


def _measure_checked(harness: Harness, workload: _Workload, store: tiffin.Store) -> None:
    """Measure the cost of unfrozen weights, which every call must read."""
    checked, blocks = CachedModel(workload.model, store), store.blocks()
    keys = set(blocks.keys())
    answers = [workload.from_tiffin(checked) for _ in range(_ROUNDS)]
    _report_time(harness, "from memory, weights not frozen", answers)
    harness.check(
        "frozen weights share their KV", checked.last.reused_tokens == workload.tokens - 1
    )
    for figure in measure_check(workload.model, _ROUNDS):
        harness.figure(figure.name, figure.median, figure.unit)
    weight = workload.model.get_input_embeddings().weight.data
    original = weight[-1, -1].clone()
    weight[-1, -1] += 1
    checked.generate(workload.prompt[:, :32], max_new_tokens=1)
    harness.check("a write to one element gives a new key", checked.last.reused_tokens == 0)
    weight[-1, -1] = original
    # The measurement of the disk expects the store to hold the job's prompt alone.
    blocks.remove_many(list(set(blocks.keys()) - keys))


def _measure_disk(
    harness: Harness, workload: _Workload, cached: CachedModel, store: tiffin.Store, on_gpu: _Answer
) -> None:
    store.flush()
    disk_io = str(store.stats()["disk_io"])
    harness.info("the disk's I/O", disk_io)
    blocks, answers, all_were_read = store.blocks(), [], True
    read_before = int(store.stats()["disk_read_bytes"])
    keys, stop_at = blocks.keys(), time.monotonic() + _DISK_SECONDS
    while len(answers) < _SLOW_ROUNDS and time.monotonic() < stop_at:
        blocks.demote(keys)
        before = store.stats()["promotions"]
        answers.append(workload.from_tiffin(cached))
        all_were_read &= store.stats()["promotions"] - before >= len(keys) > 0
    seconds = _report_time(harness, "from disk", answers)
    harness.figure("the KV's bytes over that time", workload.kv_bytes / seconds / 1e9, "GB/s")
    read_bytes = (int(store.stats()["disk_read_bytes"]) - read_before) / len(answers)
    harness.figure("the drive's bytes over that time", read_bytes / seconds / 1e9, "GB/s")
    harness.check("every block was read from disk each time", all_were_read)
    _check_loads(harness, workload, "disk", answers, on_gpu)
    if "O_DIRECT" in disk_io:
        speed = direct_read_speed(harness.folder, max(workload.kv_bytes // 2, 16 * MIB))
        harness.figure("a plain read of that drive", speed / 1e9, "GB/s")


@contextlib.contextmanager
def _phase(name: str) -> Iterator[None]:
    started = time.monotonic()
    yield
    print(f"{name} took {time.monotonic() - started:.1f} s")


def run(harness: Harness) -> None:
    with _phase("making the model"):
        workload = _Workload(harness)
    harness.info("prompt", f"{workload.tokens} tokens, with {workload.kv_bytes / MIB:g} MiB of KV")
    with contextlib.ExitStack() as stack:
        warnings = stack.enter_context(logged_warnings())
        # A match reads ahead from disk into at most half of the memory.
        memory, disk = 2 * workload.kv_bytes + 256 * MIB, workload.kv_bytes * 5 // 4 + 256 * MIB
        with _phase("starting the node"):
            node = stack.enter_context(harness.node(memory, disk_bytes=disk))
        store = stack.enter_context(harness.connect(node.address))
        with _phase("hashing the weights"):
            cached = CachedModel(workload.model, store, frozen_weights=True)
        with _phase("the first prefill and its save"):
            workload.store_prompt(cached)
        harness.figure("first save", cached.last.save_seconds * 1e3, "ms")
        harness.check("the whole prompt is stored", cached.last.stored_tokens == workload.tokens)

        flushed = store.submit_flush()
        recomputed = [workload.recomputed() for _ in range(_SLOW_ROUNDS)]
        _report_time(harness, "recomputed", recomputed)
        with _phase("waiting for the disk"):
            if not flushed.wait(_DISK_SECONDS):
                harness.info("slow disk", "it was still writing during the loads from memory")

        on_gpu, loaded = _measure_memory(harness, workload, cached)
        _report_breakdown(harness, workload, cached)
        _measure_checked(harness, workload, store)
        _check_logits(harness, workload, loaded, recomputed[0])
        harness.check("no warning of a failure or a copy through the CPU", not warnings)
        with _phase("loading from disk"):
            _measure_disk(harness, workload, cached, store, on_gpu)
