"""Tests which shapes of engine share KV, through vLLM's real scheduler.

The harness checks every byte that a step reads against its layer, head and tokens.
"""

import itertools
import shutil
import subprocess
from dataclasses import replace
from unittest import mock

import pytest
import torch
import vllm
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.linear import RowParallelLinear
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.v1.kv_cache_interface import KVQuantMode
from vllm.v1.kv_cache_layout import KVCacheLayout

from document_harness import write_rows
from harness import KV, LATENT, Harness, Rank, chunked, full, recurrent, sliding, uninitialised
from processes import PROGRAM, eventually
from stored import kv_objects, kv_put_bytes
from tiffin.vllm import _identity
from tiffin.vllm._internals.config import describe_engine

PROMPT = range(1, 134)
LONGER = range(1, 262)
FOUR_HEADS = replace(KV, num_kv_heads=4)
FP8 = replace(KV, dtype=torch.uint8, kv_quant_mode=KVQuantMode.FP8_PER_TENSOR)
SHAPES = [
    {},
    {"tp": 2, "layout": "LBHNC", "back_end": "FLASHINFER"},
    {"tp": 8, "block": 32, "back_end": "FLASH_ATTN", "settings": {"layerwise": True}},
    {"stages": ["ab", "cst"], "block": 64, "kernel_block": 32},
    {"tp": 2, "stages": ["a", "bcs", "t"], "layout": "LHBNC", "settings": {"layerwise": True}},
]


@pytest.fixture
def logged():
    with mock.patch.object(_identity, "log") as log:
        yield lambda: log.info.call_args.args[0] % log.info.call_args.args[1:]


def namespace_of(harness):
    return harness.scheduler_connector._identity.namespace


@pytest.mark.every_version
def test_every_pair_of_shapes_shares(make_harness):
    groups = (full(a=FOUR_HEADS, b=FOUR_HEADS), chunked(), sliding())
    engines = [make_harness(*groups, **shape) for shape in SHAPES]
    for number, saver in enumerate(engines):
        ids = [number, *PROMPT]
        assert saver.serve(ids) == 0
        assert [loader.serve(ids, 2) for loader in engines] == [128] * len(engines)


def test_every_page_layout_loads_every_other(make_harness):
    engines = [make_harness(full(), sliding(), layout=layout.name) for layout in KVCacheLayout]
    for number, saver in enumerate(engines):
        hits = [engine.serve([number, *PROMPT[:40]]) for engine in (saver, *engines)]
        assert hits == [0] + [32] * len(engines)


def test_a_hit_ends_with_the_loading_engines_last_whole_block(make_harness):
    make_harness(full(), sliding()).serve(PROMPT[:120])
    hits = [
        make_harness(full(), sliding(), block=block, role="kv_consumer").serve(PROMPT)
        for block in (16, 32, 48, 128)
    ]
    assert hits == [112, 96, 96, 0]


def test_a_conversation_alternates_between_pipeline_sizes(make_harness, store):
    groups = (full(), sliding())
    whole, staged = make_harness(*groups), make_harness(*groups, stages=["a", "bs", "t"], tp=2)
    turns = zip(itertools.cycle((whole, staged)), (70, 100, 133, 261, 261))
    assert [engine.serve(LONGER[:stop]) for engine, stop in turns] == [0, 64, 96, 128, 256]
    assert kv_put_bytes(store) == 256 * 4 * 64


@pytest.mark.parametrize(
    ("spec", "row_bytes"), [(KV, 64), (LATENT, 1152), (FP8, 32)], ids=["heads", "latent", "fp8"]
)
def test_what_several_ranks_hold_is_stored_once_by_all_of_them(
    make_harness, store, spec, row_bytes
):
    harness = make_harness(full(a=spec), tp=8)
    counters = [rank.connector._worker.counters for rank in harness.ranks]
    with mock.patch.object(type(counters[0]), "add", autospec=True) as add:
        harness.serve(PROMPT)
    saved = [
        sum(call.kwargs.get("saved_bytes", 0) for call in add.call_args_list if call.args[0] is own)
        for own in counters
    ]
    assert (saved, kv_put_bytes(store)) == ([16 * row_bytes] * 8, 128 * row_bytes)
    assert harness.serve(PROMPT) == 128


def test_ranks_count_as_equal_only_if_their_projection_says_so(make_harness, store):
    class WithoutProjections(Rank):
        def _make_model(self, *arguments):
            super()._make_model(*arguments)
            del self.model["a"]["qkv_proj"]

    with mock.patch.object(Harness, "_make_rank", WithoutProjections):
        assert [make_harness(full(a=KV), tp=tp).serve(PROMPT) for tp in (1, 2, 4)] == [0, 128, 0]
    assert kv_objects(store) == 8 * (2 + 4)


class OwnAttention(Attention):
    pass


@pytest.mark.parametrize(
    ("groups", "options", "reason"),
    [
        ([full(a=FP8, b=FP8)], {}, "quantised"),
        ([full(), recurrent()], {"enable_prefix_caching": True}, "recurrent state"),
        ([full()], {"back_end": "UNKNOWN"}, "UNKNOWN has its own page format"),
        ([full()], {"layer_class": OwnAttention}, "layers of its own"),
        ([full()], {"kernel_block": 8}, "no multiple of 16"),
    ],
    ids=["quantised", "recurrent", "back end", "layer", "small blocks"],
)
def test_kv_of_unsure_meaning_is_shared_only_with_the_same_shape(
    make_harness, logged, groups, options, reason
):
    def hit(**shape):
        return make_harness(*groups, **options, **shape).serve(PROMPT)

    assert [hit(), hit()] == [0, 128]
    assert "need the same tensor-parallel size, pipeline" in logged()
    assert reason in logged()
    shapes = ({"tp": 2}, {"stages": ["a", "bm"]}, {"layout": "LBHNC"}, {"block": 32})
    assert [hit(**shape) for shape in shapes] == [0] * len(shapes)
    with mock.patch.object(vllm, "__version__", "0.35.9"):
        assert hit() == 0


@pytest.mark.parametrize(("order", "hit"), [(1, 128), (-1, 0)], ids=["standard", "swapped"])
def test_an_unknown_back_end_shares_with_itself_if_it_writes_standard_rows(
    make_harness, logged, order, hit
):
    class Probed(Rank):
        def _make_model(self, *arguments):
            super()._make_model(*arguments)
            for name, tensor in self.tensors.items():
                layer = self.model[name]["attn"]
                layer.kv_cache, layer.head_size = tensor, KV.head_size
                layer.impl.do_kv_cache_update = write

    def write(layer, key, value, cache, slots):
        write_rows(cache, slots, torch.cat([key, value][::order], -1))

    def serve(**shape):
        return make_harness(settings={"revision": "patched"}, **shape).serve(PROMPT)

    with mock.patch.object(Harness, "_make_rank", Probed):
        assert [serve(), serve(back_end="ONE"), serve(back_end="OTHER")] == [0, 0, 0]
        assert serve(back_end="ONE", tp=2, layout="LBHNC") == hit
    assert ("same attention back end, because" in logged()) == bool(hit)


def test_versions_share_only_releases_and_compared_model_code(make_harness, logged):
    class Uncompared(Harness):
        def _make_executor(self):
            kind = type("Layer", (torch.nn.Module,), {"__module__": "vllm.models.other.model"})
            self.ranks[0].model["other"] = kind()
            return super()._make_executor()

    def hit(version, kind=Harness):
        with mock.patch.object(vllm, "__version__", version):
            return make_harness(kind=kind).serve(PROMPT)

    assert [hit("0.35.0"), hit("0.36.1+cu130")] == [0, 128]
    assert "block size, attention back end or vLLM version" in logged()
    assert hit("0.36.1.dev5+g1234abc") == 0
    assert [hit(version, Uncompared) for version in ("0.35.0", "0.36.0", "0.36.0")] == [0, 0, 128]
    assert "need the same vLLM version" in logged()


def test_the_same_files_do_not_hide_other_weights_or_constants_in_memory(make_harness):
    def hit(tp=1, first_weight=1.0, epsilon=0.5, angle=0.0, other=None):
        class Loaded(Rank):
            def _make_model(self, *arguments):
                super()._make_model(*arguments)
                rank, matrix = self.worker_ranks.tensor_rank, torch.arange(16.0).view(4, 4)
                matrix[0, 0], block = first_weight, self.model["a"]
                shard = matrix.chunk(tp, 1)[rank]
                block["o_proj"] = uninitialised(RowParallelLinear, weight=shard, tp_rank=rank)
                for name, kind in ("mlp", RowParallelLinear), ("embed", VocabParallelEmbedding):
                    change = len(name) * (other == name)
                    shard = (torch.arange(16.0).view(4, 4) + change).chunk(tp)[rank]
                    self.model[name] = uninitialised(kind, weight=shard, tp_rank=rank)
                self.model["norm"] = torch.nn.RMSNorm(4).requires_grad_(False)
                self.model["norm"].weight += other == "norm"
                block.variance_epsilon = epsilon
                block.register_buffer("cos_sin_cache", torch.full((4,), angle), persistent=False)

        with mock.patch.object(Harness, "_make_rank", Loaded):
            return make_harness(tp=tp).serve(PROMPT)

    assert [hit(), hit(tp=2)] == [0, 128]
    assert [hit(first_weight=2.0), hit(epsilon=0.25), hit(angle=1.0)] == [0, 0, 0]
    assert [hit(other=name) for name in ("mlp", "embed", "norm")] == [0, 0, 0]


def test_only_files_or_a_weights_id_let_numbers_of_ranks_share(make_harness, llama, folder, logged):
    def hits(**options):
        return [make_harness(tp=tp, **options).serve(PROMPT) for tp in (1, 2)]

    named = {"revision": "a patch"}
    assert hits(settings=named) == [0, 128]
    other = shutil.copytree(llama[1], folder / "other")
    with (other / "model.safetensors").open("ab") as weights:
        weights.write(b" ")
    assert hits(settings=named, model=str(other)) == [0, 128]
    assert hits(settings=named, load_format="dummy") == [0, 0]
    assert "pipeline-parallel size, because the load format is dummy" in logged()
    assert hits(settings={"weights_id": "seed 1"}, load_format="dummy") == [0, 128]

    harness = make_harness()
    harness.config.model_config.quantization = "fp8"
    assert "quantised while" in describe_engine(harness.config, harness.cache_config).files_refusal


def test_the_command_says_why_two_engines_share_nothing(make_harness, node, llama, logged):
    def namespaces(*arguments):
        command = [PROGRAM, "namespaces", "--socket", node.address, *arguments]
        return subprocess.run(command, capture_output=True, text=True, check=False)

    plain = namespace_of(make_harness(tp=2))
    assert f"in the namespace {plain}." in logged()
    edited = namespace_of(make_harness(hf_overrides={"rms_norm_eps": 0.25}))
    quantised = namespace_of(make_harness(full(a=FP8, b=FP8), settings={"namespace": "other"}))
    rows = [line.split() for line in namespaces().stdout.splitlines()]
    assert {row[0] for row in rows if llama[1] in row} >= {plain, edited}

    _, *differences = namespaces("--diff", plain, edited).stdout.split("\n\n")
    assert {text.split("\n")[0].rpartition(".")[2] for text in differences} == {"rms_norm_eps"}
    assert "A: 1e-06\n  B: 0.25" in differences[0]
    shown = namespaces("--diff", plain, quantised).stdout
    assert "A: canonical\n  B: as laid out, because the KV cache is quantised" in shown
    assert "setting namespace\n  A: vllm\n  B: other" in shown
    absent = namespaces("--diff", plain, "absent")
    assert (absent.returncode, "'absent' has no description" in absent.stderr) == (1, True)


def test_the_description_returns_after_the_node_restarts(make_harness, node, store):
    with mock.patch.object(_identity, "_DESCRIBE_SECONDS", 0):
        harness = make_harness()
        node.kill()
        node.start()
        assert eventually(lambda: harness.step() or store.stats()["objects"] == 1)
