"""A rank's side: moves the blocks that the scheduler names, on threads of its own.

Nothing here imports vLLM, so that it can be tested on a GPU host that has only PyTorch.
"""

import contextlib
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import tiffin
from tiffin import kv
from tiffin._adapter.client import ReconnectingClient
from tiffin._errands import PrefixScope
from tiffin.vllm._counts import Counts
from tiffin.vllm._document_pages import OwnDocuments
from tiffin.vllm._geometry import OwnCache
from tiffin.vllm._log import warn
from tiffin.vllm._messages import DocumentMove, Load, Orders, Rank, Reports, Setup
from tiffin.vllm._settings import Settings

_LOAD_THREADS = 8

_Move = Callable[[tiffin.Store], kv.Moved]


@dataclass
class LoadResults:
    """The ids of requests whose loads have ended. A failed one is in both sets."""

    finished: set[str] = field(default_factory=set)
    failed: set[str] = field(default_factory=set)


class _Outcome(NamedTuple):
    moved: kv.Moved | None  # None after an error.
    seconds: float

    @property
    def ok(self) -> bool:
        return self.moved is not None and not self.moved.failed_pages


@dataclass
class _Loading:
    order: Load
    outcome: Future[_Outcome]
    layers: kv.LayerProgress | None
    announced: bool = False  # vLLM has been told that it may run the request.


class Worker:
    """For the thread that runs the model, whose current stream every transfer is ordered after.

    A step calls `before_step` before its forward pass, `start_loads` at any time after that, and
    `start_save` once it has enqueued its last write to the cache.
    """

    def __init__(self, settings: Settings, rank: Rank, client: ReconnectingClient) -> None:
        self.counts = Counts()
        self._rank = rank
        self._settings = settings
        self._client = client
        self._by_layer = False
        self._loaders = ThreadPoolExecutor(_LOAD_THREADS, "tiffin-load")
        # One save at a time, so that each finds what the one before it stored.
        self._saver = ThreadPoolExecutor(1, "tiffin-save")
        self._cache: OwnCache | None = None
        self._documents: OwnDocuments | None = None
        self._setup: Setup | None = None
        self._to_load: kv.Pages | None = None
        self._to_save: kv.Pages | None = None
        self._unstarted: list[tuple[Load, _Move, kv.LayerProgress | None]] = []
        self._loads: list[_Loading] = []
        self._saves: list[tuple[list[int], Future[_Outcome]]] = []
        self._ends: list[tuple[int, Rank, bool]] = []
        self._invalid_pages: set[int] = set()

    def register(self, cache: OwnCache) -> None:
        """Raises `tiffin.Error` if the cache's device cannot be used."""
        if cache.parts:
            alone = kv.Layout("vllm", [part.group for part in cache.parts])
            pages = kv.Pages(alone, cache.tensors)
            nothing = kv.Plan.for_save(kv.Prompt(alone, []), [None] * len(cache.parts))
            # On a GPU the mark checks the back end, and the empty save makes the client begin to
            # register the node's memory with CUDA before the first request needs it.
            save = partial(_save, nothing, pages, after=pages.mark())
            self._saver.submit(self._move, "", save, time.monotonic())
        self._cache, self._documents = cache, None
        self._by_layer = self._settings.layerwise and cache.waits_for_layers
        if self._settings.layerwise and not self._by_layer:
            warn(
                "layerwise",
                "`layerwise` is ignored, because not all of this model's layers are vLLM's "
                "standard attention layers; remove the setting to have full CUDA graphs",
            )
        self._make_pages()

    def register_documents(self, documents: OwnDocuments) -> None:
        self._documents = documents

    def before_step(self, orders: Orders) -> None:
        if orders.setup is not None:
            self._setup = orders.setup
            self._make_pages()
        if orders.drain_saves:
            wait([outcome for _, outcome in self._saves])
        # An earlier step, such as its draft model, may still be writing to the blocks that a load
        # has been given. This step's forward pass does not touch them, so a load is ordered here
        # and can run beside it.
        self._unstarted += map(self._prepare_load, orders.loads)

    def start_loads(self, orders: Orders) -> None:
        unstarted, self._unstarted = self._unstarted, []
        for order, load, layers in unstarted:
            self._loads.append(_Loading(order, self._submit(self._loaders, orders, load), layers))

    def start_save(self, orders: Orders) -> None:
        for job, move in orders.document_saves.items():
            self._save_documents(orders, job, move)
        if (pages := self._to_save) is None:
            jobs = (*orders.save_jobs, *orders.scoped_saves)
            self._ends += [(job, self._rank, True) for job in jobs]
            return
        if orders.save is not None:
            save = _ordered(pages, partial(_save, orders.save, pages))
            self._saves.append((orders.save_jobs, self._submit(self._saver, orders, save)))
        for job, (plan, prefixes) in orders.scoped_saves.items():
            save = _ordered(pages, partial(_save_in_scope, prefixes, plan, pages))
            self._saves.append(([job], self._submit(self._saver, orders, save)))

    def wait_for_layer(self, name: str) -> None:
        for load in self._loads:
            if load.announced and load.layers is not None and self._cache is not None:
                load.layers.wait_for(self._cache.layer_numbers[name])

    def take_results(self) -> LoadResults:
        results = LoadResults()
        self._loads = [load for load in self._loads if not self._settle(load, results)]
        while self._saves and self._saves[0][1].done():
            jobs, future = self._saves.pop(0)
            outcome = future.result()
            self._ends += [(job, self._rank, outcome.ok) for job in jobs]
            self._count(outcome, "saved_bytes", "save_seconds", "save_failures")
        return results

    def take_invalid_pages(self) -> set[int]:
        pages, self._invalid_pages = self._invalid_pages, set()
        return pages

    def take_reports(self) -> Reports | None:
        ends, self._ends = self._ends, []
        return Reports(ends) if ends else None

    def drain(self) -> None:
        """Return once nothing reads or writes the pages. Each transfer ends by its deadline."""
        wait([load.outcome for load in self._loads] + [outcome for _, outcome in self._saves])

    def close(self) -> None:
        self._loaders.shutdown()
        self._saver.shutdown()
        self._cache = self._documents = self._to_load = self._to_save = None

    def _prepare_load(self, order: Load) -> tuple[Load, _Move, kv.LayerProgress | None]:
        pages, documents = self._to_load, self._documents
        if order.plan is None and order.documents is None:
            return order, _failing("vLLM did not give a load the blocks that it needs"), None
        if pages is None:
            return order, lambda store: kv.Moved([], 0), None
        if order.plan is not None:
            layers = kv.LayerProgress() if self._by_layer else None
            load = _ordered(pages, partial(self._load, order.plan, pages, layers))
            if (prefixes := order.prefixes) is None:
                return order, load, layers
            return order, lambda store: load(store.namespace(prefixes.namespace)), layers
        if documents is None or order.documents is None:
            return order, _failing("this rank cannot load documents"), None
        return order, _ordered(pages, partial(documents.load, order.documents)), None

    def _save_documents(self, orders: Orders, job: int, move: DocumentMove) -> None:
        formats = {} if self._setup is None else self._setup.document_formats
        alike = [rank for rank, own in formats.items() if own == formats.get(self._rank)]
        is_saver = alike[:1] == [self._rank]
        if not is_saver or self._documents is None:
            self._ends.append((job, self._rank, not is_saver))
            return
        save = _ordered(self._documents.pages, partial(self._documents.save, move))
        self._saves.append(([job], self._submit(self._saver, orders, save)))

    def _make_pages(self) -> None:
        if self._cache is not None and self._setup is not None:
            self._to_load = self._cache.pages(self._setup, self._rank, to_save=False)
            self._to_save = self._cache.pages(self._setup, self._rank, to_save=True)

    def _load(
        self,
        plan: kv.Plan,
        pages: kv.Pages,
        layers: kv.LayerProgress | None,
        store: tiffin.Store,
        after: object,
    ) -> kv.Moved:
        moved = kv.Cache(store).load_plan(plan, pages, leased=True, by_layer=layers, after=after)
        if self._settings.gpu_direct and (failure := store.gpu_direct_failure()) is not None:
            warn(
                "gpu_direct",
                "`gpu_direct` does not work, so disks are read through memory: %s",
                failure,
            )
        return moved

    def _submit(self, pool: ThreadPoolExecutor, orders: Orders, move: _Move) -> Future[_Outcome]:
        return pool.submit(self._move, orders.namespace, move, time.monotonic())

    def _move(self, namespace: str, move: _Move, queued: float) -> _Outcome:
        started, moved = time.monotonic(), None
        if started - queued < self._settings.timeout:
            with contextlib.suppress(tiffin.Error), self._client.store(namespace) as store:
                moved = move(store)
                if (failure := store.gpu_stats().registration_failure) is not None:
                    warn("registration", "part of the store is copied more slowly: %s", failure)
        return _Outcome(moved, time.monotonic() - started)

    def _settle(self, load: _Loading, results: LoadResults) -> bool:
        """Report what is new about a load. True once it has ended."""
        order, ended = load.order, load.outcome.done()
        assured = load.layers is not None and load.layers.is_assured
        if not load.announced and (ended or assured):
            load.announced = True
            results.finished.add(order.request_id)
        if not ended:
            return False
        outcome = load.outcome.result()
        if assured and load.layers is not None:
            load.layers.wait_for(2**32 - 1)  # Raises if the GPU failed, which no engine survives.
        elif not outcome.ok and order.fails_by_block and order.plan is not None:
            self._invalid_pages.update(
                outcome.moved.failed_pages if outcome.moved else order.plan.pages
            )
        elif not outcome.ok:
            results.failed.add(order.request_id)
        if order.job is not None:
            self._ends.append((order.job, self._rank, outcome.ok))
        self._count(outcome, "loaded_bytes", "load_seconds", "load_failures")
        return True

    def _count(self, outcome: _Outcome, size: str, seconds: str, failures: str) -> None:
        copied = 0 if outcome.moved is None else outcome.moved.copied_bytes
        self.counts.add(**{size: copied, seconds: outcome.seconds, failures: int(not outcome.ok)})


def _save(plan: kv.Plan, pages: kv.Pages, store: tiffin.Store, after: object) -> kv.Moved:
    return kv.Cache(store).save_plan(plan, pages, after=after)


def _save_in_scope(
    prefixes: PrefixScope, plan: kv.Plan, pages: kv.Pages, store: tiffin.Store, after: object
) -> kv.Moved:
    with prefixes.saving(store) as may_save:
        if not may_save:
            return kv.Moved([], 0)
        return _save(plan, pages, store.namespace(prefixes.namespace), after)


def _ordered(
    pages: kv.Pages | kv.DocumentPages, move: Callable[[tiffin.Store, object], kv.Moved]
) -> _Move:
    """Make a transfer wait for the work that the current stream has been given up to now."""
    try:
        after = pages.mark()
    except tiffin.Error as error:
        return _failing(str(error))
    return lambda store: move(store, after)


def _failing(reason: str) -> _Move:
    def fail(store: tiffin.Store) -> kv.Moved:
        raise tiffin.InvalidArgument(reason)

    return fail
