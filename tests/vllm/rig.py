"""vLLM's real scheduler and the connector's workers, over CPU tensors and without a model.

It runs what the engine cannot on a CPU. A token's KV is a digest of all that should decide it, and
each step checks all the KV that it would read.
"""

import hashlib
import itertools
import time
from dataclasses import dataclass, field
from unittest import mock

import torch
from vllm import SamplingParams
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.engine.arg_utils import EngineArgs
from vllm.utils.hashing import sha256
from vllm.v1 import kv_cache_interface as caches
from vllm.v1.core import kv_cache_utils as hashing
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.kv_cache_layout import KVCacheLayout
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

from engines import transfer_config
from tiffin.vllm import TiffinConnector
from tiffin.vllm._geometry import Position

BLOCK = 16
KV = caches.AttentionSpec(BLOCK, num_kv_heads=2, head_size=8, dtype=torch.bfloat16)
_ONE_COPY = {"num_kv_heads": 1, "max_tp_shards": 1}
LATENT = caches.MLAAttentionSpec(BLOCK, head_size=576, dtype=torch.bfloat16, **_ONE_COPY)
INDEXER = caches.MLAAttentionSpec(BLOCK, head_size=132, dtype=torch.uint8, **_ONE_COPY)
STATE = caches.MambaSpec(BLOCK, shapes=((4, 6), (5,)), dtypes=(torch.bfloat16, torch.float32))


def group(manager, specs, dcp_sharded=False, **params):
    config = caches.ManagerConfig(manager, manager.Params(**params))
    return caches.KVCacheGroup(specs, config, BLOCK, dcp_sharded)


def full(**specs):
    return group(managers.FullAttentionManager, specs or {"a": KV, "b": KV}, dcp_sharded=True)


def sliding(window=40):
    return group(managers.SlidingWindowManager, {"s": KV, "t": KV}, sliding_window=window)


def chunked():
    return group(managers.ChunkedLocalAttentionManager, {"c": KV}, attention_chunk_size=48)


def recurrent(caching=True):
    return group(managers.MambaManager, {"m": STATE}, enable_prefix_caching=caching)


@dataclass
class Served:
    request: Request
    meaning: str  # All but its tokens that decides its KV.
    computed: int = 0  # Tokens that steps ran.
    handoff: dict | None = None
    links: list = field(default_factory=list)

    @property
    def reused(self):
        return self.request.num_tokens - 1 - self.computed


class Rank:
    def __init__(self, config, cache_config, position, layout):
        self.position = position
        self.tensors = {}
        for own in cache_config.kv_cache_groups:
            for spec in own.distinct_specs:
                names = [name for name, other in own.kv_cache_specs.items() if other == spec]
                counts = (cache_config.num_blocks, len(names))
                layer_stride, block_stride, *_ = caches.compute_layout_strides(
                    spec, *counts, layout
                )
                raw = torch.zeros(counts[0] * counts[1] * spec.page_size_bytes, dtype=torch.int8)
                placed = caches.KVCacheTensor(len(raw), names, layer_stride, block_stride)
                views = caches.create_kv_cache_views(raw, spec, counts[0], layout, placed)
                self.tensors |= zip(names, views, strict=True)
        self._make_model(config, cache_config)
        with mock.patch("tiffin.vllm._connector.own_position", return_value=position):
            self.connector = TiffinConnector(config, KVConnectorRole.WORKER, cache_config)
        self.connector.register_kv_caches(self.tensors)
        self.bytes = {
            name: tensor.view(torch.uint8).numpy() for name, tensor in self.tensors.items()
        }

    def _make_model(self, config, cache_config):
        """Only documents need one."""

    def after_forward(self):
        self.connector.start_load_kv(None)
        self.connector.wait_for_save()
        results = self.connector.get_transfer_results(set())
        return KVConnectorOutput(
            finished_recving=results.finished_recving,
            failed_recving=results.failed_recving,
            invalid_block_ids=self.connector.get_block_ids_with_load_errors(),
            kv_connector_worker_meta=self.connector.build_connector_worker_meta(),
            kv_connector_stats=self.connector.get_kv_connector_stats(),
        )


class Rig:
    _make_rank = Rank

    def __init__(
        self,
        model,
        settings,
        groups,
        *,
        tp=1,
        dcp=1,
        blocks=64,
        layout="LBNHC",
        lookahead=0,
        role="kv_both",
        **options,
    ):
        self.config = config = EngineArgs(
            model=model,
            skip_tokenizer_init=True,
            dtype="float32",
            enforce_eager=True,
            max_model_len=512,
            block_size=BLOCK,
            async_scheduling=False,
            kv_transfer_config=KVTransferConfig(
                **{
                    **transfer_config(**{"timeout": 60, "lookup_timeout": 60, **settings}),
                    "kv_role": role,
                }
            ),
            **{
                "enable_prefix_caching": False,
                "max_num_batched_tokens": 512,
                "max_num_seqs": 4,
                **options,
            },
        ).create_engine_config()
        config.parallel_config.tensor_parallel_size = tp
        config.parallel_config.decode_context_parallel_size = dcp
        config.cache_config.num_gpu_blocks = blocks
        config.num_hash_lookahead_tokens = lookahead
        self.cache_config = cache_config = caches.KVCacheConfig(blocks, [], groups)
        block_size, hash_size = hashing.resolve_kv_cache_block_sizes(cache_config, config)
        cache_config.hash_block_size = hash_size
        cache_config.cache_hit_alignment_tokens = block_size
        hashing.init_none_hash(sha256)
        self._hasher = hashing.get_request_block_hasher(hash_size, sha256, lookahead)
        self.scheduler = Scheduler(
            config, cache_config, StructuredOutputManager(config), block_size, hash_size
        )
        self.ranks = [
            self._make_rank(
                config, cache_config, Position(0, rank, rank % dcp), KVCacheLayout[layout]
            )
            for rank in range(tp)
        ]
        self.scheduler.connector.set_xfer_handshake_metadata_pp_aware(
            {
                (0, number): rank.connector.get_handshake_metadata()
                for number, rank in enumerate(self.ranks)
            }
        )
        self._aggregator = KVOutputAggregator(tp)
        self._names = map(str, itertools.count())
        self.weights = "original"
        self.served = {}
        self.orders = []
        self.invalid_blocks = set()

    def request(self, ids, new_tokens=1, wishes=None, **fields):
        sampling = SamplingParams(
            max_tokens=new_tokens, ignore_eos=True, extra_args={"kv_transfer_params": wishes}
        )
        return Request(
            next(self._names),
            ids and list(ids),
            sampling,
            None,
            block_hasher=self._hasher,
            **fields,
        )

    def add(self, ids, new_tokens=1, meaning="", **fields):
        request = self.request(ids, new_tokens, **fields)
        self.served[request.request_id] = Served(request, meaning + self.weights)
        self.scheduler.add_request(request)
        # A real step outlasts the hashing, but ours take no time, and only a lookup waits for it.
        side = self.scheduler.connector._scheduler
        if side is not None and not side.may_load(request):
            side.track(request).keys.result(60)
        return self.served[request.request_id]

    def serve(self, ids, new_tokens=1, **options):
        """Returns the tokens that no step had to run."""
        served = self.add(ids, new_tokens, **options)
        self.run()
        return served.reused

    def run(self, until=None):
        deadline = time.monotonic() + 60
        while not until() if until else self.scheduler.has_requests():
            assert time.monotonic() < deadline
            self.step()

    def step(self):
        step = self.scheduler.schedule()
        self.orders.append(step.kv_connector_metadata)
        names = list(step.num_scheduled_tokens)
        outputs = []
        for rank in self.ranks:
            rank.connector.handle_preemptions(step.kv_connector_metadata)
            rank.connector.bind_connector_metadata(step.kv_connector_metadata)
            for name, count in step.num_scheduled_tokens.items():
                self._forward(rank, self.served[name], count)
            sampled = [[] if self.served[name].request.is_prefill_chunk else [7] for name in names]
            outputs.append(
                ModelRunnerOutput(
                    req_ids=names,
                    sampled_token_ids=sampled,
                    kv_connector_output=rank.after_forward(),
                )
            )
        for name, count in step.num_scheduled_tokens.items():
            self.served[name].computed += count
        output = self._aggregator.aggregate(outputs)
        self.invalid_blocks |= output.kv_connector_output.invalid_block_ids
        for batch in self.scheduler.update_from_output(step, output).values():
            for news in batch.outputs:
                self.served[news.request_id].handoff = news.kv_transfer_params
        if not names:
            time.sleep(0.001)

    @property
    def free_blocks(self):
        return self.scheduler.kv_cache_manager.block_pool.get_num_free_blocks()

    def close(self):
        for rank in self.ranks:
            rank.connector.shutdown()
        self.scheduler.shutdown()

    def _forward(self, rank, served, count):
        request = served.request
        stop = request.num_computed_tokens
        for token in request.all_token_ids[len(served.links) :]:
            before = served.links[-1] if served.links else served.meaning.encode()
            served.links.append(hashlib.sha256(before + str(token).encode()).digest())
        tables = self.scheduler.kv_cache_manager.get_block_ids(request.request_id)
        for own, table in zip(self.cache_config.kv_cache_groups, tables, strict=True):
            read, written = _positions(own, stop - count, stop)
            ways = (
                self.config.parallel_config.decode_context_parallel_size if own.dcp_sharded else 1
            )
            for name, spec in own.kv_cache_specs.items():
                rank.connector.wait_for_layer_load(name)
                heads = 0 if getattr(spec, "max_tp_shards", None) else rank.position.tensor_rank
                for at in (*read, *written):
                    if at % ways != rank.position.context_rank % ways:
                        continue
                    slot = at % (BLOCK * ways) // ways % spec.num_states
                    cell = rank.bytes[name][table[at // (BLOCK * ways)], :, slot]
                    value = hashlib.shake_128(served.links[at] + f"{name} {heads}".encode()).digest(
                        cell.size
                    )
                    if at >= stop - count:
                        cell.flat = memoryview(value)
                    assert cell.tobytes() == value, f"wrong KV in layer {name} at token {at}"


def _positions(own, start, stop):
    """The tokens whose KV a step reads, and those whose KV it writes."""
    params = own.manager_config.params
    if own.manager_cls is managers.MambaManager:
        return range(max(0, start - 1), start), [stop - 1]
    first = max(0, start + 1 - getattr(params, "sliding_window", stop))
    if own.manager_cls is managers.ChunkedLocalAttentionManager:
        first = start - start % params.attention_chunk_size
    return range(first, start), range(start, stop)
