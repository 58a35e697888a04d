"""A rank's side: moves the blocks that the scheduler names, on threads of its own."""

import contextlib
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults

import tiffin
from tiffin import kv
from tiffin.vllm._document_pages import OwnDocuments
from tiffin.vllm._geometry import OwnCache, Position, is_dense
from tiffin.vllm._link import Link
from tiffin.vllm._log import warn
from tiffin.vllm._messages import DocumentMove, Load, Orders, RankCache, Reports, Setup
from tiffin.vllm._metrics import Counts
from tiffin.vllm._settings import Settings

_LOAD_THREADS = 8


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
    """For the thread that runs the model. Only `drain` and `wait_for_layer` wait."""

    def __init__(
        self, config: Any, cache_config: Any, settings: Settings, position: Position
    ) -> None:
        self.counts = Counts()
        self.description = RankCache(refusal="vLLM has not registered its KV cache")
        self._describe = partial(OwnCache, config, cache_config, position=position)
        self._describe_documents = partial(OwnDocuments, config, cache_config, position=position)
        self._rank = (position.stage, position.tensor_rank)
        self._settings = settings
        self._by_layer = settings.layerwise and is_dense(cache_config)
        if settings.layerwise and not self._by_layer:
            warn("layerwise", "`layerwise` is ignored: not all of this model's cache is attention")
        self._link = Link(settings)
        self._loaders = ThreadPoolExecutor(_LOAD_THREADS, "tiffin-load")
        # One save at a time, so that each finds what the one before it stored.
        self._saver = ThreadPoolExecutor(1, "tiffin-save")
        self._cache: OwnCache | None = None
        self._documents: OwnDocuments | None = None
        self._setup: Setup | None = None
        self._to_load: kv.Pages | None = None
        self._to_save: kv.Pages | None = None
        self._long_ago: object = None
        self._loads: list[_Loading] = []
        self._saves: list[tuple[list[int], Future[_Outcome]]] = []
        self._ends: list[tuple[int, tuple[int, int], bool]] = []
        self._invalid_pages: set[int] = set()

    def register(self, tensors: Mapping[str, torch.Tensor]) -> None:
        try:
            cache = self._describe(tensors)
            if cache.parts:
                # On a GPU this checks the back end, and the empty save pins the node's memory.
                alone = kv.Layout("vllm", [part.group for part in cache.parts])
                pages = kv.Pages(alone, cache.tensors)
                nothing = kv.Plan.for_save(kv.Prompt(alone, []), [None] * len(cache.parts))
                self._saver.submit(self._move, "", self._saving(nothing, pages), time.monotonic())
        except tiffin.Error as error:
            self.description = RankCache(refusal=str(error))
            return
        self._cache, self.description = cache, RankCache(cache.parts)
        if cache.parts:
            self._register_documents(tensors)
        self._make_pages()

    def before_step(self, orders: Orders) -> None:
        if orders.setup is not None:
            self._setup = orders.setup
            self._make_pages()
        if orders.drain_saves:
            wait([outcome for _, outcome in self._saves])

    def start_loads(self, orders: Orders) -> None:
        for order in orders.loads:
            layers = kv.LayerProgress() if self._by_layer and order.documents is None else None
            load = partial(self._load, order.plan, layers)
            if order.documents is not None:
                load = partial(self._load_documents, order.documents)
            self._loads.append(_Loading(order, self._submit(self._loaders, orders, load), layers))

    def start_save(self, orders: Orders) -> None:
        for job, move in orders.document_saves.items():
            self._save_documents(orders, job, move)
        if orders.save is None:
            return
        if self._to_save is None:
            self._ends += [(job, self._rank, True) for job in orders.save_jobs]
            return
        outcome = self._submit(self._saver, orders, self._saving(orders.save, self._to_save))
        self._saves.append((orders.save_jobs, outcome))

    def wait_for_layer(self, name: str) -> None:
        for load in self._loads:
            if load.announced and load.layers is not None and self._cache is not None:
                load.layers.wait_for(self._cache.layer_numbers[name])

    def take_results(self) -> KVConnectorTransferResults:
        results = KVConnectorTransferResults()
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
        self._link.close()
        self._cache = self._documents = self._to_load = self._to_save = None

    def _register_documents(self, tensors: Mapping[str, torch.Tensor]) -> None:
        self._documents = None
        try:
            if not self._settings.documents:
                raise tiffin.InvalidArgument("the connector's setting `documents` is false")
            self._documents = self._describe_documents(tensors)
        except tiffin.Error as error:
            self.description.document_refusal = str(error)
            return
        self.description.document_format = self._documents.pages.format
        self.description.rotates = self._documents.rotates

    def _load_documents(self, move: DocumentMove, store: tiffin.Store) -> kv.Moved:
        if self._documents is not None:
            return self._documents.load(move, self._long_ago, store)
        if self._to_load is not None:
            raise tiffin.InvalidArgument(self.description.document_refusal)
        return kv.Moved([], 0)

    def _save_documents(self, orders: Orders, job: int, move: DocumentMove) -> None:
        formats = {} if self._setup is None else self._setup.document_formats
        alike = [rank for rank, own in formats.items() if own == formats.get(self._rank)]
        is_saver = alike[:1] == [self._rank]
        if not is_saver or self._documents is None:
            self._ends.append((job, self._rank, not is_saver))
            return
        save = partial(self._documents.save, move, self._documents.pages.mark())
        self._saves.append(([job], self._submit(self._saver, orders, save)))

    def _make_pages(self) -> None:
        if self._cache is not None and self._setup is not None:
            self._to_load = self._cache.pages(self._setup, self._rank, to_save=False)
            self._to_save = self._cache.pages(self._setup, self._rank, to_save=True)
            # vLLM gives a load only pages that no step in flight uses, so it need not wait.
            self._long_ago = self._to_load and self._to_load.mark()

    def _saving(self, plan: kv.Plan, pages: kv.Pages) -> Callable[[tiffin.Store], kv.Moved]:
        """Reads the pages only after the work that the GPU has been given up to now."""
        after = pages.mark()
        return lambda store: kv.Cache(store).save_plan(plan, pages, after=after)

    def _load(
        self, plan: kv.Plan | None, layers: kv.LayerProgress | None, store: tiffin.Store
    ) -> kv.Moved:
        if plan is None:
            raise tiffin.InvalidArgument("vLLM did not give a load the blocks that it needs")
        if self._to_load is None:
            return kv.Moved([], 0)
        moved = kv.Cache(store).load_plan(
            plan, self._to_load, leased=True, by_layer=layers, after=self._long_ago
        )
        if self._settings.gpu_direct and (failure := store.gpu_direct_failure()) is not None:
            warn(
                "gpu_direct",
                "`gpu_direct` does not work, so disks are read through memory: %s",
                failure,
            )
        return moved

    def _submit(
        self, pool: ThreadPoolExecutor, orders: Orders, move: Callable[[tiffin.Store], kv.Moved]
    ) -> Future[_Outcome]:
        return pool.submit(self._move, orders.namespace, move, time.monotonic())

    def _move(
        self, namespace: str, move: Callable[[tiffin.Store], kv.Moved], queued: float
    ) -> _Outcome:
        started, moved = time.monotonic(), None
        if started - queued < self._settings.timeout:
            with contextlib.suppress(tiffin.Error), self._link.store(namespace) as store:
                moved = move(store)
        return _Outcome(moved, time.monotonic() - started)

    def _settle(self, load: _Loading, results: KVConnectorTransferResults) -> bool:
        """Report what is new about a load. True once it has ended."""
        order, ended = load.order, load.outcome.done()
        assured = load.layers is not None and load.layers.is_assured
        if not load.announced and (ended or assured):
            load.announced = True
            results.finished_recving.add(order.request_id)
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
            results.failed_recving.add(order.request_id)
        if order.job is not None:
            self._ends.append((order.job, self._rank, outcome.ok))
        self._count(outcome, "loaded_bytes", "load_seconds", "load_failures")
        return True

    def _count(self, outcome: _Outcome, size: str, seconds: str, failures: str) -> None:
        copied = 0 if outcome.moved is None else outcome.moved.copied_bytes
        self.counts.add(**{size: copied, seconds: outcome.seconds, failures: int(not outcome.ok)})
