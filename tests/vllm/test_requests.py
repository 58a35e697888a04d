"""What is loaded, saved and announced when all goes well."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
from vllm.model_executor.layers.attention import Attention
from vllm.v1.kv_cache_interface import SparseCacheRole

import tiffin
from clusters import Cluster
from processes import eventually
from rig import KV, full, sliding
from tiffin import kv
from tiffin.vllm import TiffinConnector
from tiffin.vllm._settings import read_settings

PROMPT = range(1, 134)


@pytest.mark.parametrize("caching", [False, True])
def test_nothing_is_saved_twice(make_rig, store, caching):
    rig = make_rig(enable_prefix_caching=caching, max_num_batched_tokens=100)
    for _ in range(6):
        rig.add(PROMPT, 30)
    rig.run()
    assert store.stats()["put_bytes"] == 10 * 2 * 16 * 64
    assert rig.serve([*PROMPT, *[7] * 30]) == 160


def test_the_engines_own_hit_is_extended(make_rig, store):
    make_rig().serve(PROMPT)
    rig = make_rig(enable_prefix_caching=True)
    assert [rig.serve(PROMPT[:50]), rig.serve(PROMPT)] == [48, 128]
    assert store.stats()["hits"] == 8


def test_engines_on_other_nodes_and_with_no_node_share_a_prefix(make_rig, folder):
    (folder / "token").write_text("a token")
    with Cluster(folder) as cluster:
        cluster.start(2, "--token-file", folder / "token")
        first, second = ({"address": node.address} for node in cluster.nodes)
        remote = {
            "address": f"tcp://{cluster.nodes[1].listen}",
            "token_file": str(folder / "token"),
        }
        hits = [make_rig(settings=way).serve(PROMPT) for way in (first, second, remote)]
        assert hits == [0, 128, 128]
        assert eventually(lambda: cluster.counts("leases") == [0, 0])


def test_requests_and_settings_can_opt_out(make_rig, store):
    rig = make_rig(settings={"save_generated": False})
    rig.serve(PROMPT, wishes={"skip_save": True})
    assert rig.serve(PROMPT, 40, wishes={"tiffin_tokens": "many"}) == 0
    assert store.stats()["objects"] == 8
    assert [rig.serve(PROMPT, wishes={"skip_load": True}), rig.serve(PROMPT)] == [0, 128]


@pytest.mark.every_version
@pytest.mark.parametrize("layerwise", [False, True])
def test_many_requests_in_a_small_pool(make_rig, store, layerwise):
    rig = make_rig(
        full(),
        sliding(),
        blocks=36,
        max_num_batched_tokens=64,
        enable_prefix_caching=True,
        settings={"layerwise": layerwise},
    )
    served = [rig.add([number % 5, *PROMPT[: 40 + 7 * (number % 7)]], 60) for number in range(16)]
    rig.run()
    assert sum(one.request.num_preemptions for one in served) > 0
    assert (store.stats()["hits"] > 0, rig.free_blocks) == (True, 35)


class OwnAttention(Attention):
    """A model's own layer, which may call its kernel without telling the connector."""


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
    make_rig, layer_class, spec, by_layer
):
    rig = make_rig(full(a=spec), settings={"layerwise": True}, layer_class=layer_class)
    rig.serve(PROMPT)
    with mock.patch.object(
        kv.Cache, "load_plan", autospec=True, side_effect=kv.Cache.load_plan
    ) as load:
        assert rig.serve(PROMPT) == 128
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
