"""vLLM's connector interface. The scheduler has one instance, and so does each worker."""

from collections.abc import Mapping
from typing import Any

import torch
from vllm.distributed import parallel_state
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorRole,
    KVConnectorTransferResults,
    SupportsHMA,
)
from vllm.v1.metrics.cache_hit_source import CacheHitSource

from tiffin.errors import InvalidArgument
from tiffin.vllm import _geometry
from tiffin.vllm._link import Link
from tiffin.vllm._log import log
from tiffin.vllm._messages import Orders, Rank, RankCache, Reports
from tiffin.vllm._metrics import Counts, PrometheusCounters
from tiffin.vllm._reporter import Reporter
from tiffin.vllm._scheduler import BlockIds, Scheduler
from tiffin.vllm._settings import read_settings
from tiffin.vllm._weights import model_revision
from tiffin.vllm._worker import Worker


def _position() -> _geometry.Position:
    return _geometry.Position(
        parallel_state.get_pp_group().rank_in_group,
        parallel_state.get_tp_group().rank_in_group,
        parallel_state.get_dcp_group().rank_in_group,
    )


class TiffinConnector(KVConnectorBase_V1, SupportsHMA):
    """Loads prompts' KV from a Tiffin store, and saves what the engine computes.

    Bad settings stop the engine's start. Whatever else goes wrong costs only recomputation.
    """

    _cache_hit_source = CacheHitSource.HOST
    requires_kv_delivery = False
    supports_transfer_polling = True

    def __init__(self, vllm_config: Any, role: KVConnectorRole, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        transfer = vllm_config.kv_transfer_config
        self._settings = read_settings(transfer.kv_connector_extra_config)
        # None until the workers have described their caches, or if those cannot be served.
        self._scheduler: Scheduler | None = None
        self._has_met_workers = False
        # In the second case: why, and the means to tell the requests that ask for a report.
        self._unserved: tuple[str, Link, Reporter] | None = None
        if role == KVConnectorRole.WORKER:
            self._worker = Worker(vllm_config, kv_cache_config, self._settings, _position())
        elif transfer.kv_load_failure_policy != "recompute":
            # The scheduler reads it after it has made its connector.
            transfer.kv_load_failure_policy = "recompute"
            log.info("Tiffin: kv_load_failure_policy is set to recompute")

    @classmethod
    def requires_piecewise_for_cudagraph(cls, extra_config: dict[str, Any]) -> bool:
        return read_settings(extra_config).layerwise

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Counts:
        counts = Counts()
        counts.add(**data or {})
        return counts

    @classmethod
    def build_prom_metrics(
        cls, vllm_config: Any, metric_types: Any, labelnames: list[str], per_engine_labelvalues: Any
    ) -> PrometheusCounters:
        return PrometheusCounters(vllm_config, metric_types, labelnames, per_engine_labelvalues)

    def get_kv_connector_stats(self) -> Counts | None:
        side = self._worker if self.role == KVConnectorRole.WORKER else self._scheduler
        return None if side is None else side.counts.take()

    def shutdown(self) -> None:
        side = self._worker if self.role == KVConnectorRole.WORKER else self._scheduler
        if side is not None:
            side.close()
        if self._unserved is not None:
            _, link, reporter = self._unserved
            reporter.close()
            link.close()

    # A worker's side.

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        self._worker.register(kv_caches)

    def unregister_kv_caches(self) -> None:
        self._worker.drain()

    def get_handshake_metadata(self) -> RankCache:
        return self._worker.description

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
        return self._worker.take_results()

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
        config = self._vllm_config
        try:
            if not all(isinstance(cache, RankCache) for cache in metadata.values()):
                raise InvalidArgument("another connector's handshake came first; list Tiffin first")
            setup = _geometry.joined(metadata, model_revision(config, self._settings))
        except InvalidArgument as error:
            log.error("Tiffin: this engine runs without the store: %s", error)
            link = Link(self._settings)
            self._unserved = (str(error), link, Reporter(link))
            return
        self._scheduler = Scheduler(
            config, self._kv_cache_config, self._kv_cache_manager, self._settings, setup
        )

    def on_new_request(self, request: Any) -> None:
        if self._scheduler is not None:
            self._scheduler.track(request)
        elif self._unserved is not None:
            reason, _, reporter = self._unserved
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
        # A save holds the blocks that it reads, so the request itself can go at once.
        return False, None if self._scheduler is None else self._scheduler.finish(
            request, block_ids
        )

    def take_events(self) -> list[Any]:
        return [] if self._scheduler is None else self._scheduler.take_events()

    def has_pending_push_work(self) -> bool:
        return self._scheduler is not None and self._scheduler.has_work

    def has_pending_block_frees(self) -> bool:
        return self._scheduler is not None and self._scheduler.will_free_blocks

    def reset_cache(self) -> bool:
        if self._scheduler is not None:
            self._scheduler.reset()
        return True
