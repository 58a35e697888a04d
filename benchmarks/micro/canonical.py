"""Measures the canonical form for Llama-3-70B: copy speed, lookup time and index memory."""

import ctypes
import importlib
import os
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

import tiffin
from tiffin import kv
from tiffin.bench.compare.clients.work import address_of, allocate, libc
from tiffin.bench.compare.metadata import resident_bytes_outside_arena
from tiffin.bench.figures import Figure, require, summarise
from tiffin.bench.node import running_node

_LAYERS, _HEADS, _TOKENS = 80, 8, 16
_ROW_BYTES = 2 * 128 * 2  # One token's key and value in one head, in bfloat16.
_LONG_PROMPT = 131_072
_INDEXED_PROMPTS = 8


def _layout(stages: int = 1, row_bytes: int = _ROW_BYTES) -> kv.Layout:
    held = kv.Canonical(_TOKENS, [_LAYERS // stages] * stages)
    shape = (_TOKENS, row_bytes)
    group = kv.Group("kv", range(_LAYERS), "uint8", shape, _TOKENS, shards=_HEADS, canonical=held)
    return kv.Layout("benchmark", [group])


def _seconds(work: Callable[[], object], prepare: Callable[[], object]) -> float:
    prepare()
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


class _Rank:
    """One rank's cache, in which a prompt's pages are shuffled. `order` is HND or NHD."""

    def __init__(self, size: int, heads: int, order: str) -> None:
        self.page_bytes = heads * _TOKENS * _ROW_BYTES
        self.blocks = size // _LAYERS // self.page_bytes
        self.bytes = self.blocks * _LAYERS * self.page_bytes
        self.memory = allocate(self.bytes)
        self.array = np.frombuffer(self.memory, np.uint8)
        axes = (heads, _TOKENS) if order == "HND" else (_TOKENS, heads)
        layers = self.array.reshape(_LAYERS, self.blocks, *axes, _ROW_BYTES)
        self.pages = kv.Pages(
            _layout(), [list(layers if order == "HND" else layers.swapaxes(2, 3))]
        )
        self.table = np.random.default_rng(0).permutation(self.blocks)


class _BareCopy:
    """Copies a rank's bytes to or from one buffer, with no change of order within a page."""

    def __init__(self, rank: _Rank, pool: ThreadPoolExecutor, threads: int) -> None:
        self._rank, self._pool, self._threads = rank, pool, threads
        self._buffer = allocate(rank.bytes)
        library = ctypes.CDLL(importlib.import_module("tiffin._native").__file__)
        self._stream = library.tiffin_stream_runs
        self._stream.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)
        pages = (rank.table[:, None] + np.arange(_LAYERS) * rank.blocks).ravel()
        self._paged = address_of(rank.memory) + pages * rank.page_bytes
        self._flat = address_of(self._buffer) + np.arange(len(pages)) * rank.page_bytes

    def seconds(self, loads: bool, prepare: Callable[[], object]) -> float:
        """The faster of non-temporal stores page by page, and `memcpy` of the whole cache."""
        return min(
            _seconds(partial(self._on_all_threads, partial(copy, loads)), prepare)
            for copy in (self._stream_pages, self._memcpy)
        )

    def _on_all_threads(self, copy: Callable[[int], None]) -> None:
        others = self._pool.map(copy, range(1, self._threads))
        copy(0)
        list(others)

    def _stream_pages(self, loads: bool, thread: int) -> None:
        share = -(-len(self._paged) // self._threads)
        paged, flat = (runs[thread * share :][:share] for runs in (self._paged, self._flat))
        target, source = (paged, flat) if loads else (flat, paged)
        self._stream(target.ctypes.data, source.ctypes.data, len(target), self._rank.page_bytes)

    def _memcpy(self, loads: bool, thread: int) -> None:
        share = self._rank.bytes // self._threads
        cache, flat = (
            address_of(one) + thread * share for one in (self._rank.memory, self._buffer)
        )
        libc.memcpy(*((cache, flat) if loads else (flat, cache)), share)


def _copy_speeds(program: str, size: int, rounds: int, heads: int, order: str) -> list[Figure]:
    rank, threads = _Rank(size, heads, order), min(8, len(os.sched_getaffinity(0)))
    values = np.random.default_rng(0).integers(2**63, size=rank.bytes // 8).view(np.uint8)
    tokens, tables = np.arange(rank.blocks * _TOKENS), [rank.table]
    seconds: dict[str, list[float]] = defaultdict(list)
    with (
        ThreadPoolExecutor(threads) as pool,
        running_node(program, 2 * size) as node,
        tiffin.connect(node.address, 60, copy_threads=threads) as store,
    ):
        bare, cache = _BareCopy(rank, pool, threads), kv.Cache(store)

        def transfer(call: Callable[..., int]) -> None:
            moved = call(kv.Prompt(layout, tokens), rank.pages, tables)
            require(moved == len(tokens), f"only {moved} tokens were copied")

        layout = _layout()
        # Every copy follows the same write to the pages, so all find the CPU's cache alike.
        fill, clear = partial(np.copyto, rank.array, values), partial(rank.array.fill, 0)
        for _ in range(rounds + 1):
            store.invalidate()
            seconds["save"].append(_seconds(partial(transfer, cache.save), fill))
            seconds["bare save"].append(bare.seconds(False, fill))
            seconds["bare load"].append(bare.seconds(True, clear))
            seconds["load"].append(_seconds(partial(transfer, cache.load), clear))
            require(np.array_equal(rank.array, values), "the loaded pages differ")
    speeds = {
        name: [rank.bytes / 1e9 / one for one in taken[1:]] for name, taken in seconds.items()
    }
    shape = f"TP{_HEADS // heads}, {order}, {rank.page_bytes >> 10} KiB pages"
    return [
        summarise(f"{name}, {shape}", "GB/s", speeds[name], speeds[f"bare {name}"])
        for name in ("load", "save")
    ]


def _save_placeholders(store: tiffin.Store, stages: int, salt: str) -> None:
    """Store a long prompt's objects with rows of one byte. The index does not depend on sizes."""
    layout, blocks = _layout(stages, 1), _LONG_PROMPT // _TOKENS
    prompt = kv.Prompt(layout, np.arange(_LONG_PROMPT), salt=salt)
    layers = [np.zeros((1, _HEADS, _TOKENS, 1), np.uint8)] * (_LAYERS // stages)
    for stage in range(stages):
        pages = kv.Pages(layout, [layers], stage=stage)
        require(
            kv.Cache(store).save(prompt, pages, [[0] * blocks]) == _LONG_PROMPT, "a save failed"
        )


def _index(program: str, rounds: int, stages: int) -> list[Figure]:
    prompts = max(1, _INDEXED_PROMPTS // stages)
    placeholder_bytes = prompts * _LONG_PROMPT * _HEADS * _LAYERS
    objects = prompts * stages * _HEADS * _LONG_PROMPT // _TOKENS
    with (
        running_node(program, 2 * placeholder_bytes, "--max-objects", str(2 * objects)) as node,
        tiffin.connect(node.address, 60) as store,
    ):
        pid = store.stats()["pid"]
        before = resident_bytes_outside_arena(pid)
        for number in range(prompts):
            _save_placeholders(store, stages, str(number))
        require(store.stats()["objects"] == objects, "the node did not keep all objects")
        index_bytes = resident_bytes_outside_arena(pid) - before
        prompt, leases = kv.Prompt(_layout(1, 1), np.arange(_LONG_PROMPT), salt="0"), []
        for _ in range(rounds):
            started = time.perf_counter()
            with kv.Cache(store).lease(prompt) as lease:
                leases.append((time.perf_counter() - started) * 1e3)
                require(lease.tokens == _LONG_PROMPT, "the prompt was not found")
    share = 100 * index_bytes / (placeholder_bytes * _ROW_BYTES)
    return [
        summarise(f"index for each object, saved by PP{stages}", "B", [index_bytes / objects]),
        summarise(f"index over payload, saved by PP{stages}", "%", [share]),
        summarise(f"lease of 128K tokens, saved by PP{stages}", "ms", leases),
    ]


def measure(program: str, working_set: int, rounds: int) -> list[Figure]:
    figures = []
    for heads, order in ((_HEADS, "HND"), (_HEADS, "NHD"), (1, "NHD")):
        figures += _copy_speeds(program, working_set, rounds, heads, order)
    for stages in (1, 2, 8):
        figures += _index(program, rounds, stages)
    return figures
