"""vLLM's connector interface. The scheduler has one instance, and so does each worker."""

from collections.abc import Mapping
from typing import Any

import torch
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorRole,
    KVConnectorTransferResults,
    KVConnectorWorkerMetadata,
    SupportsHMA,
)
from vllm.v1.metrics.cache_hit_source import CacheHitSource

from tiffin.errors import Error, InvalidArgument
from tiffin.vllm import _geometry, _hosts
from tiffin.vllm._internals.cache import describe_cache, own_position
from tiffin.vllm._internals.callers import (
    calling_core,
    enclosing_transfer_config,
    is_called_by_a_pause,
)
from tiffin.vllm._internals.config import describe_engine
from tiffin.vllm._internals.documents import describe_documents
from tiffin.vllm._internals.events import EventMaker
from tiffin.vllm._internals.pool import BlockPool
from tiffin.vllm._internals.registry import register_by_name
from tiffin.vllm._internals.settings import settings_digest
from tiffin.vllm._internals.workers import Workers
from tiffin.vllm._link import Link
from tiffin.vllm._log import log
from tiffin.vllm._messages import Orders, Rank, RankCache, Reports, Setup
from tiffin.vllm._metrics import PrometheusCounters, Stats
from tiffin.vllm._params import handoff_params
from tiffin.vllm._reporter import Reporter
from tiffin.vllm._scheduler import BlockIds, Scheduler
from tiffin.vllm._settings import read_settings
from tiffin.vllm._worker import Worker

# The messages do not inherit from these, because the worker must be importable without vLLM.
KVConnectorHandshakeMetadata.register(RankCache)
KVConnectorMetadata.register(Orders)
KVConnectorWorkerMetadata.register(Reports)

_DOCUMENTS_ARE_OFF = 'documents are off; set "documents": true in kv_connector_extra_config'


class TiffinConnector(KVConnectorBase_V1, SupportsHMA):
    """Loads prompts' KV from a Tiffin store, and saves what the engine computes.

    Bad settings stop the engine's start. Whatever else goes wrong costs only recomputation.
    """

    _cache_hit_source = CacheHitSource.HOST
    has_unordered_loads = False
    requires_kv_delivery = False
    supports_transfer_polling = True

    def __init__(self, vllm_config: Any, role: KVConnectorRole, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        transfer = vllm_config.kv_transfer_config
        self._settings = read_settings(transfer.kv_connector_extra_config)
        self._engine = describe_engine(vllm_config, kv_cache_config)
        self._client = Link(self._settings)
        enclosing = enclosing_transfer_config()
        self._is_alone = enclosing is None
        # None until the workers have described their caches, or if those cannot be served.
        self._scheduler: Scheduler | None = None
        self._has_met_workers = False
        # In the second case: why, and the means to tell the requests that ask for a report.
        self._unserved: tuple[str, Reporter] | None = None
        if role == KVConnectorRole.WORKER:
            self._position = own_position()
            rank = (self._position.stage, self._position.tensor_rank)
            self._worker = Worker(self._settings, rank, self._client)
            self._description = RankCache(refusal="vLLM has not registered its KV cache")
        elif enclosing is None and transfer.kv_load_failure_policy != "recompute":
            # The scheduler reads it after it has made its connector.
            transfer.kv_load_failure_policy = "recompute"
            log.info("Tiffin: kv_load_failure_policy is set to recompute")
        elif enclosing is not None and enclosing.kv_load_failure_policy != "recompute":
            # It governs the other connectors too, so the choice is the operator's.
            log.warning(
                "Tiffin: a failed load will fail its request; to recompute instead, set the "
                "MultiConnector's kv_load_failure_policy to recompute"
            )

    @classmethod
    def requires_piecewise_for_cudagraph(cls, extra_config: dict[str, Any]) -> bool:
        return read_settings(extra_config).layerwise

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Stats:
        return Stats(dict(data or {}))

    @classmethod
    def build_prom_metrics(
        cls, vllm_config: Any, metric_types: Any, labelnames: list[str], per_engine_labelvalues: Any
    ) -> PrometheusCounters:
        return PrometheusCounters(vllm_config, metric_types, labelnames, per_engine_labelvalues)

    def get_kv_connector_stats(self) -> Stats | None:
        side = self._worker if self.role == KVConnectorRole.WORKER else self._scheduler
        amounts = None if side is None else side.counts.take()
        return self.build_kv_connector_stats(amounts) if amounts else None

    def shutdown(self) -> None:
        side = self._worker if self.role == KVConnectorRole.WORKER else self._scheduler
        if side is not None:
            side.close()
        if self._unserved is not None:
            self._unserved[1].close()
        self._client.close()

    # A worker's side.

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        given = (self._vllm_config, self._kv_cache_config, kv_caches, self._position)
        try:
            cache = describe_cache(*given)
            self._worker.register(cache)
        except Error as error:
            self._description = RankCache(refusal=str(error))
            return
        self._description = RankCache(cache.parts, document_refusal=_DOCUMENTS_ARE_OFF)
        if not self._settings.documents or not cache.parts:
            return
        try:
            documents = describe_documents(*given)
        except Error as error:
            self._description.document_refusal = str(error)
            return
        self._worker.register_documents(documents)
        self._description = RankCache(
            cache.parts, document_format=documents.pages.format, rotates=documents.rotates
        )

    def unregister_kv_caches(self) -> None:
        self._worker.drain()

    def get_handshake_metadata(self) -> RankCache:
        # vLLM asks again after each sleep, but the scheduler reads only the first answer.
        if not self._description.host:
            self._description.host = _hosts.this_host()
            if self._engine.may_span_hosts:
                self._description.marker = _hosts.put_marker(self._client)
        return self._description

    def handle_preemptions(self, kv_connector_metadata: Orders) -> None:
        self._worker.before_step(kv_connector_metadata)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        self._worker.start_loads(self._get_connector_metadata())

    def wait_for_layer_load(self, layer_name: str) -> None:
        self._worker.wait_for_layer(layer_name)

    def save_kv_layer(
        self, layer_name: str, kv_layer: Any, attn_metadata: Any, **kwargs: Any
    ) -> None:
        """A block holds all layers, so it is saved after the step."""

    def wait_for_save(self) -> None:
        self._worker.start_save(self._get_connector_metadata())

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        loads = self._worker.take_results()
        return KVConnectorTransferResults(
            finished_recving=loads.finished, failed_recving=loads.failed
        )

    def get_block_ids_with_load_errors(self) -> set[int]:
        return self._worker.take_invalid_pages()

    def build_connector_worker_meta(self) -> Reports | None:
        return self._worker.take_reports()

    # The scheduler's side.

    def set_xfer_handshake_metadata_pp_aware(self, metadata: Mapping[Rank, RankCache]) -> None:
        # It comes again after a sleep, which changes no cache's shape.
        if self._has_met_workers:
            return
        self._has_met_workers = True
        try:
            setup = self._setup_for(metadata)
            workers = Workers(calling_core(), self._settings)
        except InvalidArgument as error:
            log.error("Tiffin: this engine runs without the store: %s", error)
            self._unserved = (str(error), Reporter(self._client))
            return
        pool = BlockPool(self._kv_cache_manager, self._kv_cache_config)
        events = EventMaker(self._vllm_config, self._kv_cache_config, self._kv_cache_manager)
        self._scheduler = Scheduler(
            self._engine, pool, events, workers, self._settings, setup, self._client, self._is_alone
        )

    def on_new_request(self, request: Any) -> None:
        if self._scheduler is not None:
            self._scheduler.track(request)
        elif self._unserved is not None:
            reason, reporter = self._unserved
            reporter.decline(request, reason)

    def may_load_async(self, request: Any) -> bool:
        return self._scheduler is not None and self._scheduler.may_load(request)

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        tokens = (
            0 if self._scheduler is None else self._scheduler.match(request, num_computed_tokens)
        )
        # vLLM does not recover from a synchronous load that fails.
        return tokens, bool(tokens)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        if self._scheduler is not None:
            self._scheduler.admit(request, blocks, num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> Orders:
        return Orders() if self._scheduler is None else self._scheduler.orders_for(scheduler_output)

    def update_connector_output(self, connector_output: Any) -> None:
        reports = connector_output.kv_connector_worker_meta
        if self._scheduler is not None and reports is not None:
            self._scheduler.hear(reports)

    def request_finished(
        self, request: Any, block_ids: list[int]
    ) -> tuple[bool, dict[str, Any] | None]:
        return self.request_finished_all_groups(request, (block_ids,))

    def request_finished_all_groups(
        self, request: Any, block_ids: BlockIds
    ) -> tuple[bool, dict[str, Any] | None]:
        saved = None if self._scheduler is None else self._scheduler.finish(request, block_ids)
        # A save holds the blocks that it reads, so the request itself can go at once.
        return False, None if saved is None else handoff_params(saved, self._is_alone)

    def take_events(self) -> list[Any]:
        return [] if self._scheduler is None else self._scheduler.take_events()

    def has_pending_push_work(self) -> bool:
        return self._scheduler is not None and self._scheduler.has_work

    def has_pending_block_frees(self) -> bool:
        return self._scheduler is not None and self._scheduler.will_free_blocks

    def reset_cache(self) -> bool:
        if self._scheduler is not None:
            # A pause says nothing of the weights, and other engines go on using the blocks.
            self._scheduler.reset(invalidates=not is_called_by_a_pause())
        return True

    def _setup_for(self, ranks: Mapping[Rank, RankCache]) -> Setup:
        """Raises `InvalidArgument` for an engine that cannot be served, with the reason."""
        if not all(isinstance(cache, RankCache) for cache in ranks.values()):
            raise InvalidArgument(
                "the enclosing connector passed on another connector's handshake; use vLLM's own "
                "MultiConnector"
            )
        _hosts.check_one_store(ranks.values(), self._client)
        return _geometry.joined(ranks, self._engine.ranks, settings_digest(self._vllm_config))


register_by_name(TiffinConnector)
