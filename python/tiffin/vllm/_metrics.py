"""Exports the connector's counters to vLLM's log line and Prometheus metrics."""

from dataclasses import dataclass
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)

COUNTERS = {
    "lookups": "Lookups that were answered, or given up.",
    "lookup_failures": "Lookups that failed or were late, and counted as misses.",
    "hit_tokens": "Tokens that were to be loaded from the store.",
    "saved_prefill_seconds": "Estimated prefill time that loads have saved.",
    "refused_requests": "Requests that saved nothing, because their parameters were not valid.",
    "loaded_bytes": "Bytes copied from the store, over all ranks.",
    "load_seconds": "Time spent loading, over all ranks.",
    "load_failures": "Loads that a rank could not complete.",
    "saved_bytes": "Bytes copied to the store, over all ranks.",
    "save_seconds": "Time spent saving, over all ranks.",
    "save_failures": "Saves that a rank could not complete.",
}


@dataclass
class Stats(KVConnectorStats):
    def reset(self) -> None:
        self.data.clear()

    def aggregate(self, other: "Stats") -> "Stats":
        for name, amount in other.data.items():
            self.data[name] = self.data.get(name, 0) + amount
        return self

    def reduce(self) -> dict[str, float]:
        return {f"tiffin_{name}": round(amount, 3) for name, amount in self.data.items()}

    def is_empty(self) -> bool:
        return not self.data


class PrometheusCounters(KVConnectorPromMetrics):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._counters = {
            name: self._counter_cls(
                name=f"vllm:tiffin_{name}", documentation=meaning, labelnames=self._labelnames
            )
            for name, meaning in COUNTERS.items()
        }
        # Export every series from the start, at zero.
        for engine_idx in self.per_engine_labelvalues:
            self.observe(dict.fromkeys(COUNTERS, 0), engine_idx)

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        for name, amount in transfer_stats_data.items():
            self._counters[name].labels(*self.per_engine_labelvalues[engine_idx]).inc(amount)
