"""Tests that real engines of different shapes share KV, byte for byte."""

import copy

import numpy as np
import pytest

from engines import PREVIOUS_VLLM, engine, scale_embedding
from processes import eventually
from stitching import greedy, prompt
from stored import kv_objects

pytestmark = pytest.mark.timeout(900)

_SMALL_CACHE = {"num_gpu_blocks_override": 64, "max_model_len": 256}
_HEADS, _GROUPS, _WINDOW = 2, 2, 64


def check_loads(tested, reference, ids, saved):
    """`saved` has the KV that other engines computed. Returns the tested engine's KV."""
    tokens = next(iter(saved.values())).shape[1]
    expected = greedy(reference, ids, 2)
    skips_the_store = {"skip_load": True, "skip_save": True}
    assert tested.generate([ids], 2, **skips_the_store) == [(expected, 0)]
    assert tested.generate([ids], 2) == [(expected, tokens)]
    held = tested.call("latest_kv", len(ids))
    assert held.keys() == saved.keys()
    for name, kind in zip(sorted(saved), reference.config.layer_types, strict=True):
        loaded = slice(tokens - _WINDOW if kind == "sliding_attention" else 0, tokens)
        assert saved[name][:, loaded].any(-1).all()
        assert np.array_equal(held[name][:, loaded], saved[name][:, loaded]), name
    return held


def check_an_update_on_the_first_rank(tested, reference, ids):
    token, updated = min(ids), copy.deepcopy(reference)
    scale_embedding(updated, token, -2)
    tested.call("rpc", scale_embedding, args=(token, -2))
    assert tested.generate([ids], 1) == [(greedy(updated, ids, 1), 0)]


def test_a_prefix_passes_between_ranks_back_ends_layouts_block_sizes_and_versions(
    node, store, gemma
):
    reference, path = gemma
    ids, settings = prompt(165), {"address": node.address, "timeout": 60, "lookup_timeout": 60}

    def started(environment=None, **options):
        return engine(path, settings, environment, **_SMALL_CACHE, **options)

    # Triton's interpreter is slow, so it gets the shortest prompt.
    previous = {**PREVIOUS_VLLM, "VLLM_KV_CACHE_LAYOUT": "LBHNC"}
    with started(previous, attention_backend="TRITON_ATTN") as first:
        assert first.call("version").startswith("0.35.")
        assert first.generate([ids[:100]], 1) == [(greedy(reference, ids[:100], 1), 0)]
        assert eventually(lambda: kv_objects(store) == _HEADS * _GROUPS * 6)
        saved = first.call("latest_kv", 96)

    stages = {"VLLM_PP_LAYER_PARTITION": "1,3"}
    options = {"pipeline_parallel_size": 2, "block_size": 32}
    with started(stages, attention_backend="FLEX_ATTENTION", **options) as second:
        held = check_loads(second, reference, ids[:133], saved)
        # The sliding layers are in both stages, and the full ones only in the second.
        assert eventually(lambda: kv_objects(store) == _HEADS * (_GROUPS * 6 + 3 * 2))
        saved = {name: np.hstack([saved[name], held[name][:, 96:128]]) for name in saved}
        check_an_update_on_the_first_rank(second, reference, ids[:40])

    with started(
        attention_backend="FLEX_ATTENTION", tensor_parallel_size=2, block_size=64
    ) as third:
        check_loads(third, reference, ids, saved)
        check_an_update_on_the_first_rank(third, reference, ids[:70])
