"""Tests the connector's settings, and what it loads and saves when nothing fails."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
from vllm.model_executor.layers.attention import Attention
from vllm.v1.kv_cache_interface import SparseCacheRole

import tiffin
from clusters import Cluster
from harness import KV, full, sliding
from processes import eventually
from stored import kv_objects, kv_put_bytes
from tiffin import kv
from tiffin.vllm import TiffinConnector
from tiffin.vllm._settings import read_settings

PROMPT = range(1, 134)


@pytest.mark.parametrize("caching", [False, True])
def test_nothing_is_saved_twice(make_harness, store, caching):
    harness = make_harness(enable_prefix_caching=caching, max_num_batched_tokens=100)
    for _ in range(6):
        harness.add(PROMPT, 30)
    harness.run()
    assert kv_put_bytes(store) == 10 * 2 * 16 * 64
    assert harness.serve([*PROMPT, *[7] * 30]) == 160


def test_the_engines_own_hit_is_extended(make_harness, store):
    make_harness().serve(PROMPT)
    harness = make_harness(enable_prefix_caching=True)
    assert [harness.serve(PROMPT[:50]), harness.serve(PROMPT)] == [48, 128]
    assert store.stats()["hits"] == 2 * 8


def test_engines_on_other_nodes_and_with_no_node_share_a_prefix(make_harness, folder):
    (folder / "token").write_text("a token")
    with Cluster(folder) as cluster:
        cluster.start(2, "--token-file", folder / "token")
        first, second = ({"address": node.address} for node in cluster.nodes)
        remote = {
            "address": f"tcp://{cluster.nodes[1].listen}",
            "token_file": str(folder / "token"),
        }
        hits = [make_harness(settings=way).serve(PROMPT) for way in (first, second, remote)]
        assert hits == [0, 128, 128]
        assert eventually(lambda: cluster.counts("leases") == [0, 0])


def test_requests_and_settings_can_opt_out(make_harness, store):
    harness = make_harness(settings={"save_generated": False})
    harness.serve(PROMPT, transfer_params={"skip_save": True})
    assert harness.serve(PROMPT, 40, transfer_params={"tiffin_tokens": "many"}) == 0
    assert kv_objects(store) == 2 * 8
    assert [harness.serve(PROMPT, transfer_params={"skip_load": True}), harness.serve(PROMPT)] == [
        0,
        128,
    ]


@pytest.mark.every_version
@pytest.mark.parametrize("layerwise", [False, True])
def test_many_requests_in_a_small_pool(make_harness, store, layerwise):
    harness = make_harness(
        full(),
        sliding(),
        blocks=36,
        max_num_batched_tokens=64,
        enable_prefix_caching=True,
        settings={"layerwise": layerwise},
    )
    served = [
        harness.add([number % 5, *PROMPT[: 40 + 7 * (number % 7)]], 60) for number in range(16)
    ]
    harness.run()
    assert sum(one.request.num_preemptions for one in served) > 0
    assert (store.stats()["hits"] > 0, harness.free_blocks) == (True, 35)


class OwnAttention(Attention):
    """A model's own attention layer, which may run its kernel without calling the connector."""


@pytest.mark.every_version
@pytest.mark.parametrize(
    ("layer_class", "spec", "by_layer"),
    [
        (Attention, KV, True),
        (OwnAttention, KV, False),
        (torch.nn.Module, KV, False),
        (Attention, replace(KV, cache_role=SparseCacheRole.INDEXER), False),
    ],
)
def test_only_layers_that_wait_for_their_pages_are_loaded_by_layer(
    make_harness, layer_class, spec, by_layer
):
    harness = make_harness(full(a=spec), settings={"layerwise": True}, layer_class=layer_class)
    harness.serve(PROMPT)
    with mock.patch.object(
        kv.Cache, "load_plan", autospec=True, side_effect=kv.Cache.load_plan
    ) as load:
        assert harness.serve(PROMPT) == 128
    assert (load.call_args.kwargs["by_layer"] is not None) == by_layer


def test_layerwise_loading_costs_full_graphs():
    asks = TiffinConnector.requires_piecewise_for_cudagraph
    assert (asks({}), asks({"layerwise": True})) == (False, True)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"adress": "x"}, "did you mean 'address'"),
        ({"timeout": -1}, "timeout is -1"),
        ({"timeout": "soon"}, "timeout is 'soon'"),
        ({"layerwise": "yes"}, "true or false"),
        ({"memory": "lots"}, "lots"),
        ({"disk": "/cache"}, "disk and disk_size together"),
        ({"namespace": "n" * 100}, "too long"),
    ],
)
def test_a_bad_setting_names_its_cause(given, cause):
    with pytest.raises(tiffin.InvalidArgument, match=cause):
        read_settings(given)


def test_paths_may_start_with_a_tilde(monkeypatch):
    monkeypatch.setenv("HOME", "/home/ada")
    settings = read_settings({"address": "~/socket", "disk": "~/cache", "disk_size": "1GiB"})
    assert (settings.address, settings.disk) == ("/home/ada/socket", "/home/ada/cache")
