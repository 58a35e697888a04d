"""A harness that runs vLLM's real scheduler and GPU connector glue on CPU tensors, with no model.

It covers configurations that a real engine cannot run on a CPU. Scheduling is asynchronous, as on a
GPU. A token's KV is a digest of everything that should determine it, and each step verifies all the
KV that it would read.
"""

import copy
import hashlib
import itertools
import time
from collections import deque
from dataclasses import astuple, dataclass, field, replace
from functools import partial
from unittest import mock

import torch
import vllm
from vllm import SamplingParams
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer import kv_transfer_state
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.linear import QKVParallelLinear
from vllm.utils.hashing import sha256
from vllm.v1 import kv_cache_interface as caches
from vllm.v1.attention.backends.triton_attn import TritonAttentionImpl
from vllm.v1.core import kv_cache_utils as hashing
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.kv_cache_layout import KVCacheLayout
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.worker.gpu.kv_connector import ActiveKVConnector

from engines import transfer_config
from harness_workers import Executor, adapter_manager
from tiffin.vllm._cache_layout import WorkerRanks

IS_0_35 = vllm.__version__.startswith("0.35.")
BLOCK = 16
SAMPLED = 7  # The id of every generated token.
KV = caches.AttentionSpec(BLOCK, num_kv_heads=2, head_size=8, dtype=torch.bfloat16)
_ONE_COPY = {"num_kv_heads": 1, "max_tp_shards": 1}
LATENT = caches.MLAAttentionSpec(BLOCK, head_size=576, dtype=torch.bfloat16, **_ONE_COPY)
INDEXER = caches.MLAAttentionSpec(BLOCK, head_size=132, dtype=torch.uint8, **_ONE_COPY)
STATE = caches.MambaSpec(BLOCK, shapes=((4, 6), (5,)), dtypes=(torch.bfloat16, torch.float32))


def group(manager, specs, dcp_sharded=False, **params):
    config = caches.ManagerConfig(manager, manager.Params(**params))
    return caches.KVCacheGroup(specs, config, BLOCK, dcp_sharded)


def with_block_size(cache_group, tokens):
    specs = cache_group.kv_cache_specs
    resized = {name: replace(spec, block_size=tokens) for name, spec in specs.items()}
    return replace(cache_group, kv_cache_specs=resized, block_size=tokens)


def on_rank(cache_group, ranks, names):
    """A group's specs count the whole model's heads. This gives one rank's share of `names`."""
    return replace(
        cache_group,
        kv_cache_specs={
            name: replace(spec, num_kv_heads=max(1, spec.num_kv_heads // ranks))
            if isinstance(spec, caches.AttentionSpec)
            else spec
            for name, spec in cache_group.kv_cache_specs.items()
            if name in names
        },
    )


def uninitialised(module_class, **attributes):
    module = module_class.__new__(module_class)
    torch.nn.Module.__init__(module)
    vars(module).update(attributes)
    return module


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
    identity: str  # Everything that determines the KV, except the tokens and the weights.
    computed: int = 0  # The tokens that steps have run.
    handoff: dict | None = None
    token_digests: list = field(default_factory=list)

    @property
    def reused(self):
        return self.request.num_tokens - 1 - self.computed


@dataclass
class RankOptions:
    layout: KVCacheLayout
    kernel_block: int | None
    layer_class: type
    back_end: str
    model_heads: dict  # The KV heads of each attention layer, on all ranks together.


class Rank:
    """Acts as both a vLLM worker and its model runner."""

    def __init__(self, config, cache_config, worker_ranks, options):
        self.cache_config, self.options, layout = cache_config, options, options.layout
        self.worker_ranks, self.vllm_config, self.model_runner = worker_ranks, config, self
        self.model = torch.nn.ModuleDict()
        self.model.weight = torch.nn.Parameter(torch.zeros(1000))
        self.lora_manager = adapter_manager(config)
        self.adapters = self.lora_manager._adapter_manager
        self.tensors = {}
        for cache_group in cache_config.kv_cache_groups:
            for spec in dict.fromkeys(cache_group.kv_cache_specs.values()):
                names = [
                    name for name, other in cache_group.kv_cache_specs.items() if other == spec
                ]
                counts = (cache_config.num_blocks, len(names))
                layer_stride, block_stride, *_ = caches.compute_layout_strides(
                    spec, *counts, layout
                )
                raw = torch.zeros(counts[0] * counts[1] * spec.page_size_bytes, dtype=torch.int8)
                placed = caches.KVCacheTensor(len(raw), names, layer_stride, block_stride)
                views = caches.create_kv_cache_views(
                    raw, spec, counts[0], layout, placed, options.kernel_block
                )
                self.tensors |= zip(names, views, strict=True)
        self._make_model(config, cache_config)
        with mock.patch("tiffin.vllm._connector.current_worker_ranks", return_value=worker_ranks):
            self.connector = KVConnectorFactory.create_connector(
                config, KVConnectorRole.WORKER, cache_config
            )
        given = (self.tensors,) if IS_0_35 else (cache_config, self.tensors, None)
        with mock.patch.object(kv_transfer_state, "_KV_CONNECTOR_AGENT", self.connector):
            self._runner = ActiveKVConnector(config, *given)
        self.bytes = {
            name: tensor.view(torch.uint8).numpy() for name, tensor in self.tensors.items()
        }

    def _make_model(self, config, cache_config):
        """The connector looks only at the layers' classes and heads, unless documents are on."""
        ranks = config.parallel_config.tensor_parallel_size
        for name in sorted(self.tensors):
            layer = uninitialised(
                self.options.layer_class,
                attn_backend=mock.Mock(get_name=lambda: self.options.back_end),
                impl=TritonAttentionImpl.__new__(TritonAttentionImpl),
            )
            config.compilation_config.static_forward_context[name] = layer
            self.model[name] = torch.nn.ModuleDict({"attn": layer})
            if heads := self.options.model_heads.get(name):
                self.model[name]["qkv_proj"] = uninitialised(
                    QKVParallelLinear,
                    tp_size=ranks,
                    total_num_kv_heads=heads,
                    num_kv_heads=max(1, heads // ranks),
                )

    def heads_of(self, name):
        """The numbers in the whole model of the heads that this rank holds."""
        ranks, own = (
            self.vllm_config.parallel_config.tensor_parallel_size,
            self.tensors[name].shape[1],
        )
        first = self.worker_ranks.tensor_rank * self.options.model_heads.get(name, ranks) // ranks
        return range(first, first + own)

    def get_model(self):
        return self.model

    def get_draft_model(self):
        return None

    def has_incomplete_weight_update(self):
        return False

    def sleep(self, level):
        self.model.weight.data.fill_(-1)

    def reload_weights(self, value):
        self.model.weight.data.fill_(value)

    def add_lora(self, request):
        self.lora_manager.add_adapter(request)

    def reset_encoder_cache(self):
        pass

    def execute(self, step, forward, sampled, has_drafter):
        """Calls the connector as the model runner does.

        Returns a function that gives the output.
        """
        runner = self._runner
        if runner.next_poll_time() is not None:
            runner.poll()
        if not IS_0_35:
            runner.handle_preemptions(step)
        if not sampled:
            # Copy it, since it may be vLLM's shared empty output, which the aggregator modifies.
            output = copy.copy(runner.no_forward(step))
            return lambda: output
        runner.pre_forward(step)
        forward()
        runner.finish_forward()
        take_results = runner.transfer_results_taker()
        output = ModelRunnerOutput(req_ids=list(sampled), sampled_token_ids=list(sampled.values()))
        output.kv_connector_output = runner.post_forward(step.finished_req_ids, has_drafter)
        if has_drafter:
            runner.finalize_step()

        def finished_output():
            if take_results is not None:
                take_results(output)
            return output

        return finished_output


class Harness:
    _make_rank = Rank

    def __init__(
        self,
        model,
        settings,
        groups,
        *,
        tp=1,
        stages=None,
        dcp=1,
        block=BLOCK,
        kernel_block=None,
        blocks=64,
        layout="LBNHC",
        lookahead=0,
        role="kv_both",
        layer_class=Attention,
        back_end="TRITON_ATTN",
        enclose=lambda transfer: transfer,
        **options,
    ):
        """`stages` has the layers' names for each pipeline stage.

        `enclose` may wrap the connector's configuration in another connector's.
        """
        specs = {name: spec for one in groups for name, spec in one.kv_cache_specs.items()}
        stages = stages or [specs]
        groups = [with_block_size(one, block) for one in groups]
        transfer = transfer_config(**{"timeout": 60, "lookup_timeout": 60, **settings})
        self.config = config = EngineArgs(
            model=model,
            skip_tokenizer_init=True,
            dtype="float32",
            enforce_eager=True,
            max_model_len=512,
            block_size=block,
            async_scheduling=True,
            kv_transfer_config=KVTransferConfig(**enclose({**transfer, "kv_role": role})),
            **{
                "enable_prefix_caching": False,
                "max_num_batched_tokens": 512,
                "max_num_seqs": 4,
                **options,
            },
        ).create_engine_config()
        config.parallel_config.tensor_parallel_size = tp
        config.parallel_config.pipeline_parallel_size = len(stages)
        config.parallel_config.decode_context_parallel_size = dcp
        config.cache_config.num_gpu_blocks = blocks
        config.num_hash_lookahead_tokens = lookahead
        self._configure(config)
        self.cache_config = cache_config = caches.KVCacheConfig(
            blocks, [], [on_rank(one, tp, specs) for one in groups]
        )
        if not IS_0_35:
            cache_config.needs_kv_cache_zeroing = cache_config.has_mamba_layers
        block_size, hash_size = hashing.resolve_kv_cache_block_sizes(cache_config, config)
        cache_config.hash_block_size = hash_size
        cache_config.cache_hit_alignment_tokens = block_size
        hashing.init_none_hash(sha256)
        self._hasher = hashing.get_request_block_hasher(hash_size, sha256, lookahead)
        self.scheduler = AsyncScheduler(
            config, cache_config, StructuredOutputManager(config), block_size, hash_size
        )
        heads = {name: one.num_kv_heads for name, one in specs.items() if hasattr(one, "head_size")}
        rank_options = RankOptions(
            KVCacheLayout[layout], kernel_block, layer_class, back_end, heads
        )
        self.ranks = []
        for (stage, names), rank in itertools.product(enumerate(stages), range(tp)):
            own = copy.copy(cache_config)
            own.kv_cache_groups = [on_rank(one, tp, names) for one in groups]
            worker_ranks = WorkerRanks(stage, rank, rank % dcp)
            self.ranks.append(self._make_rank(config, own, worker_ranks, rank_options))
        self.model_executor = self._make_executor()
        self.scheduler.connector.set_xfer_handshake_metadata_pp_aware(
            {
                astuple(rank.worker_ranks)[:2]: rank.connector.get_handshake_metadata()
                for rank in self.ranks
            }
        )
        if self.scheduler_connector is not None:
            # Tests count objects, so the description must not arrive at some later time.
            self.scheduler_connector._identity._thread.submit(int).result()
        self._aggregator = KVOutputAggregator(len(self.ranks))
        self._in_flight = deque()
        self._names = map(str, itertools.count())
        self.hidden_change = ""  # Changes the KV in a way that the connector cannot detect.
        self.served = {}
        self.sent_metadata = []
        self.invalid_blocks = set()

    def _configure(self, config):
        """A subclass may change the configuration here, before anything reads it."""

    def _make_executor(self):
        return Executor(self.ranks)

    def _weights_of(self, request):
        """The ranks' current weights and adapter for this request, as text."""
        lora = request.lora_request
        models = sum(rank.model.weight.sum().item() for rank in self.ranks)
        adapter = lora and self.ranks[0].adapters.value_of(lora.lora_int_id)
        return f"{models} {adapter} {self.hidden_change}"

    @property
    def scheduler_connector(self):
        """The scheduler's side of the connector, or None if the engine runs without the store."""
        connector = self.scheduler.connector
        children = getattr(connector, "sub_connectors", [connector])
        return next(child._scheduler for child in children if hasattr(child, "_scheduler"))

    def request(self, ids, new_tokens=1, transfer_params=None, **fields):
        sampling = SamplingParams(
            max_tokens=new_tokens,
            ignore_eos=True,
            extra_args={"kv_transfer_params": transfer_params},
        )
        return Request(
            next(self._names),
            ids and list(ids),
            sampling,
            None,
            block_hasher=self._hasher,
            **fields,
        )

    def add(self, ids, new_tokens=1, identity="", **fields):
        request = self.request(ids, new_tokens, **fields)
        self.served[request.request_id] = Served(request, identity)
        self.scheduler.add_request(request)
        # Wait for the keys: these steps are too short to hide hashing, and only a lookup waits.
        scheduler_connector = self.scheduler_connector
        if scheduler_connector is not None and not scheduler_connector.may_load(request):
            scheduler_connector.track(request).keys.result(60)
        return self.served[request.request_id]

    def serve(self, ids, new_tokens=1, **options):
        """Run a request to its end, and return the number of tokens that it reused."""
        served = self.add(ids, new_tokens, **options)
        self.run()
        return served.reused

    def run(self, until=None):
        deadline = time.monotonic() + 60
        while not until() if until else self.scheduler.has_requests() or self._in_flight:
            assert time.monotonic() < deadline
            self.step()

    def step(self):
        """Like vLLM's engine, this keeps one step in flight while there is more to do."""
        if self.scheduler.has_requests() or not self._in_flight:
            self._start_step()
        if len(self._in_flight) == 2 or not self.scheduler.has_requests():
            self._finish_step()

    def _start_step(self):
        step = self.scheduler.schedule()
        self.sent_metadata.append(step.kv_connector_metadata)
        work = [(self.served[name], count) for name, count in step.num_scheduled_tokens.items()]
        sampled = {
            served.request.request_id: [] if served.request.is_prefill_chunk else [SAMPLED]
            for served, _ in work
        }

        def forward(rank):
            for served, _ in work:
                if served.request.lora_request is not None:
                    rank.add_lora(served.request.lora_request)
            for served, count in work:
                self._forward(rank, served, count)

        has_drafter = self.config.num_hash_lookahead_tokens > 0
        outputs = [
            rank.execute(step, partial(forward, rank), sampled, has_drafter) for rank in self.ranks
        ]
        self._in_flight.append((step, outputs))
        for served, count in work:
            served.computed += count
        if not work:
            time.sleep(0.001)

    def _finish_step(self):
        step, outputs = self._in_flight.popleft()
        output = self._aggregator.aggregate([finished() for finished in outputs])
        if output.kv_connector_output is not None:
            self.invalid_blocks |= output.kv_connector_output.invalid_block_ids
        for batch in self.scheduler.update_from_output(step, output).values():
            for request_output in batch.outputs:
                self.served[request_output.request_id].handoff = request_output.kv_transfer_params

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
        weights = self._weights_of(request)
        for token in tokens_run(request)[len(served.token_digests) :]:
            before = served.token_digests[-1] if served.token_digests else served.identity.encode()
            served.token_digests.append(
                hashlib.sha256(before + f"{token} {weights}".encode()).digest()
            )
        tables = self.scheduler.kv_cache_manager.get_block_ids(request.request_id)
        for cache_group, table in zip(rank.cache_config.kv_cache_groups, tables, strict=True):
            read, written = _positions(cache_group, stop - count, stop)
            dcp_size = (
                self.config.parallel_config.decode_context_parallel_size
                if cache_group.dcp_sharded
                else 1
            )
            for name, spec in cache_group.kv_cache_specs.items():
                rank.connector.wait_for_layer_load(name)
                cache, heads = rank.bytes[name], rank.heads_of(name)
                span = cache_group.block_size * dcp_size
                for at in (*read, *written):
                    if at % dcp_size != rank.worker_ranks.context_rank % dcp_size:
                        continue
                    slot = (
                        table[at // span] * spec.num_states
                        + at % span // dcp_size % spec.num_states
                    )
                    cell = cache[slot // cache.shape[2], :, slot % cache.shape[2]]
                    value = b"".join(
                        hashlib.shake_128(
                            served.token_digests[at] + f"{name} {head}".encode()
                        ).digest(cell.shape[1])
                        for head in heads
                    )
                    if at >= stop - count:
                        cell.flat = memoryview(value)
                    assert cell.tobytes() == value, f"wrong KV in layer {name} at token {at}"


def tokens_run(request):
    """The request's tokens up to the step's end, including any that are still in flight."""
    stop = request.num_computed_tokens
    return [*request.all_token_ids[:stop], *[SAMPLED] * (stop - request.num_tokens)]


def _positions(cache_group, start, stop):
    """The tokens whose KV a step reads, and those whose KV it writes."""
    params = cache_group.manager_config.params
    if cache_group.manager_cls is managers.MambaManager:
        return range(max(0, start - 1), start), [stop - 1]
    first = max(0, start + 1 - getattr(params, "sliding_window", stop))
    if cache_group.manager_cls is managers.ChunkedLocalAttentionManager:
        first = start - start % params.attention_chunk_size
    return range(first, start), range(start, stop)
