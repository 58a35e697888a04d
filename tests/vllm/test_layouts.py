"""Tests every kind of KV cache through vLLM's real scheduler."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
from vllm.model_executor.layers.attention import PrefillPrefixLMAttention
from vllm.v1.core.single_type_kv_cache_manager import RSWAManager
from vllm.v1.kv_cache_interface import KVQuantMode

from harness import INDEXER, KV, LATENT, chunked, full, group, recurrent, sliding
from stored import kv_objects, kv_put_bytes
from tiffin.vllm._internals import page_contents

PROMPT = range(1, 134)


@pytest.mark.every_version
@pytest.mark.parametrize(
    ("groups", "is_shared"),
    [
        ([full()], True),
        ([full(a=LATENT)], True),
        ([full(a=replace(KV, dtype=torch.uint8, kv_quant_mode=KVQuantMode.NVFP4))], False),
        ([full(a=replace(KV, state_content_bytes=48))], False),
        ([full(), recurrent()], False),
    ],
    ids=["plain", "latent", "quantised", "packed", "recurrent"],
)
def test_only_plain_kv_is_shared_between_gpu_architectures(make_harness, groups, is_shared):
    def hit_on(*capability):
        with mock.patch.object(torch.cuda, "get_device_capability", return_value=capability):
            architecture = page_contents._architecture(torch.device("cuda"))
        with mock.patch.object(page_contents, "_architecture", return_value=architecture):
            return make_harness(*groups, enable_prefix_caching=True).serve(PROMPT)

    assert [hit_on(9, 0), hit_on(10, 0), hit_on(9, 0)] == [0, 128 * is_shared, 128]


@pytest.mark.every_version
def test_windows_and_chunks_load_only_their_last_blocks(make_harness, store):
    groups = (full(), sliding(), chunked())
    make_harness(*groups, max_num_batched_tokens=48).serve(PROMPT)
    assert make_harness(*groups).serve(PROMPT) == 128
    assert store.stats()["hits"] == 2 * (8 + 3 + 2)
    assert make_harness(*groups).serve([*PROMPT[:70], 0]) == 64


def test_a_latent_and_its_indexer_are_stored_once_for_all_ranks(make_harness, store):
    sparse = full(a=LATENT, b=LATENT, index=INDEXER)
    make_harness(sparse, tp=4).serve(PROMPT)
    assert (kv_objects(store), kv_put_bytes(store)) == (16, 128 * (2 * 576 * 2 + 132))
    assert make_harness(sparse, tp=4).serve(PROMPT) == 128
    assert make_harness(sparse).serve(PROMPT) == 128


@pytest.mark.every_version
def test_lockstep_groups_under_context_parallelism(make_harness, store):
    sparse = full(a=LATENT, index=INDEXER)
    first = make_harness(sparse, tp=4, dcp=2)
    pool = first.scheduler.kv_cache_manager.block_pool
    taken = pool.get_new_blocks(4)
    first.serve(PROMPT[:70])
    pool.free_blocks(taken)
    (save,) = (metadata.save for metadata in first.sent_metadata if metadata.save)
    assert sorted(save.pages) == [5, 5, 6, 6]
    assert {block.ref_cnt for block in pool.blocks[1:]} == {0}
    assert (first.free_blocks, kv_objects(store)) == (63, 2 * 2 * 2)
    assert make_harness(sparse, tp=4, dcp=2).serve(PROMPT) == 64
    assert make_harness(sparse, tp=4, dcp=4).serve(PROMPT) == 0


@pytest.mark.every_version
def test_recurrent_state_is_reused_where_vllm_took_a_snapshot(make_harness):
    def hybrid():
        return make_harness(full(), recurrent(), tp=2, enable_prefix_caching=True)

    assert hybrid().serve(PROMPT, 20) == 0
    assert hybrid().serve(PROMPT) == 128
    assert hybrid().serve([*PROMPT[:100], 0]) == 0


@pytest.mark.parametrize(
    ("unserved", "reason"),
    [
        (recurrent(caching=False), "turn that on"),
        (group(RSWAManager, {"r": KV}, rswa_window=512), "RSWAManager"),
    ],
)
def test_an_engine_with_an_unsupported_cache_runs_without_the_store(
    make_harness, store, unserved, reason
):
    with mock.patch("tiffin.vllm._connector.log") as log:
        harness = make_harness(full(), unserved)
    assert reason in str(log.error.call_args)
    assert [harness.serve(PROMPT[:15]) for _ in range(2)] == [0, 0]
    assert store.stats()["puts"] == 0


@pytest.mark.every_version
@pytest.mark.parametrize(
    "options",
    [
        {"layer_class": PrefillPrefixLMAttention},
        {"attention_config": {"use_non_causal": True}},
        {"hf_overrides": {"is_causal": False}},
    ],
    ids=["prefix LM", "by flag", "by the model's config"],
)
def test_a_non_causal_model_runs_without_the_store(make_harness, store, options):
    with mock.patch("tiffin.vllm._connector.log") as log:
        harness = make_harness(**options)
    assert "not causal" in str(log.error.call_args)
    assert [harness.serve(PROMPT), harness.serve(PROMPT), store.stats()["puts"]] == [0, 0, 0]


@pytest.mark.every_version
@pytest.mark.parametrize(("trained_length", "hit"), [(512, 128), (256, 0)])
def test_dynamic_rope_is_served_only_where_it_never_rescales(make_harness, trained_length, hit):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 10000.0}
    overrides = {"rope_parameters": rope, "max_position_embeddings": trained_length}
    harness = make_harness(hf_overrides=overrides, model_impl="transformers")
    assert [harness.serve(PROMPT), harness.serve(PROMPT)] == [0, hit]
