"""Tests that keys follow the weights and the code that an engine computes with."""

import functools
import shutil
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from huggingface_hub.hf_api import ResolvedRevision
from vllm.model_executor.layers.attention import Attention
from vllm.v1.request import RequestStatus

from harness import LATENT, Harness, Rank, full
from stored import kv_objects
from tiffin.vllm import _files
from tiffin.vllm._internals.config import describe_engine
from tiffin.vllm._tensor_digests import checksum

PROMPT = range(1, 134)
OTHER = range(200, 333)


@pytest.fixture
def warnings():
    with mock.patch("tiffin.vllm._identity.log") as log:
        yield lambda: [call.args[1] for call in log.warning.call_args_list]


def write(rank, value=1):
    rank.model.weight.data[777] = value


def update(harness, value=1):
    harness.model_executor.collective_rpc(write, args=(value,))


class InProcess(Harness):
    def _make_executor(self):
        executor = super()._make_executor()
        executor.driver_worker = self.ranks[0]
        return executor


def test_a_checksum_covers_shapes_and_any_strides():
    grid = torch.arange(16.0).view(4, 4)
    tensors = [grid, grid.T, grid.view(2, 8), grid[:, ::2], grid[:1, 0], grid[0, 1], grid[:0]]
    assert len({checksum([("a", tensor)]) for tensor in tensors}) == len(tensors)
    assert checksum([("a", grid)]) == checksum([("a", grid.clone())]) != checksum([("b", grid)])


@pytest.mark.every_version
@pytest.mark.parametrize("resets", [True, False])
def test_an_update_of_one_number_on_one_rank(make_harness, resets):
    updated, original, same = (make_harness(tp=2, enable_prefix_caching=resets) for _ in range(3))
    assert updated.serve(PROMPT) == 0
    for harness in (updated, same):
        harness.model_executor.collective_rpc(
            lambda rank: write(rank, rank.worker_ranks.tensor_rank)
        )
    assert not resets or updated.scheduler.reset_prefix_cache()
    assert [updated.serve(PROMPT), updated.serve(OTHER)] == [0, 0]
    assert [original.serve(PROMPT), original.serve(OTHER)] == [128, 0]
    assert [same.serve(PROMPT), same.serve(OTHER)] == [128, 128]
    update(updated, 0)
    assert updated.scheduler.reset_prefix_cache()
    assert updated.serve(PROMPT) == 128


def test_a_latent_is_shared_between_numbers_of_ranks_until_an_update(make_harness):
    one, two = (make_harness(full(a=LATENT), tp=ranks) for ranks in (1, 2))
    assert [one.serve(PROMPT), two.serve(PROMPT)] == [0, 128]
    update(two)
    assert [two.serve(PROMPT), two.serve(OTHER), one.serve(OTHER)] == [0, 0, 0]


def test_a_write_without_an_rpc_is_detected_at_a_reset(make_harness):
    harness = make_harness()
    harness.serve(PROMPT)
    write(harness.ranks[0])
    assert harness.scheduler.reset_prefix_cache()
    assert [harness.serve(PROMPT), harness.serve(PROMPT)] == [0, 128]


@pytest.mark.parametrize("kind", [InProcess, Harness])
def test_a_write_by_code_with_access_to_the_model_needs_no_reset(make_harness, kind):
    harness = make_harness(kind=kind)
    if kind is Harness:
        harness.model_executor.collective_rpc(lambda rank: None)
    harness.serve(PROMPT)
    write(harness.ranks[0])
    assert [harness.serve(PROMPT), harness.serve(PROMPT)] == [0, 128]


@pytest.mark.parametrize(
    ("kind", "frozen", "passes"), [(Harness, False, 0), (InProcess, False, 2), (InProcess, True, 0)]
)
def test_how_often_the_weights_are_checksummed(make_harness, kind, frozen, passes):
    harness = make_harness(kind=kind, settings={"frozen_weights": frozen})
    with mock.patch("tiffin.vllm._internals.weights.checksum", wraps=checksum) as read:
        for _ in range(2):
            harness.add(OTHER, 5)
            harness.serve(PROMPT, 5)
        assert read.call_count == passes
        for _ in range(3):
            harness.model_executor.collective_rpc("reload_weights", args=(1,))
        assert (harness.serve(PROMPT), read.call_count) == (0, passes + 1)


@pytest.mark.every_version
def test_a_request_that_runs_across_an_update_is_not_saved(make_harness, store):
    harness = make_harness()
    served = harness.add(PROMPT, 60)
    harness.run(until=lambda: served.computed > 135 and kv_objects(store) == 16)
    update(harness)
    harness.run()
    assert kv_objects(store) == 16
    assert [harness.serve(PROMPT), harness.serve(PROMPT)] == [0, 128]


def test_a_save_that_waits_for_a_step_does_not_go_to_the_new_weights(make_harness):
    harness = make_harness()
    with mock.patch.object(type(harness.scheduler_connector._client), "circuit_open", True):
        served = harness.add(PROMPT, 30, transfer_params={"skip_load": True})
        harness.run(until=lambda: served.computed > 135)
    harness.scheduler.finish_requests(served.request.request_id, RequestStatus.FINISHED_ABORTED)
    update(harness)
    harness.serve(OTHER)
    assert harness.serve(PROMPT) == 0


def test_a_hit_that_was_found_before_an_update_is_not_loaded(make_harness):
    harness = make_harness(blocks=14)
    harness.serve(PROMPT)
    harness.add(OTHER, 30)
    waiting = harness.add(PROMPT)
    harness.run(until=lambda: harness.scheduler_connector.match(waiting.request, 0) == 128)
    update(harness)
    harness.run()
    assert waiting.reused == 0


@pytest.mark.every_version
def test_kv_built_on_vllms_stale_cache_is_not_saved(make_harness):
    harness, fresh = make_harness(enable_prefix_caching=True), make_harness()
    before = harness.add(PROMPT)
    harness.run()
    update(harness)
    update(fresh)
    longer = [*PROMPT, *OTHER]
    harness.add(longer).token_digests = before.token_digests[:128]
    assert harness.serve(OTHER) == 0
    assert [fresh.serve(longer, transfer_params={"skip_save": True}), fresh.serve(OTHER)] == [
        0,
        128,
    ]
    assert harness.scheduler.reset_prefix_cache()
    assert [harness.serve(PROMPT), harness.serve(longer), fresh.serve(longer)] == [0, 128, 256]


def test_nothing_is_read_while_the_engine_sleeps_or_an_update_is_open(
    make_harness, store, warnings
):
    harness = make_harness()
    with mock.patch("tiffin.vllm._internals.weights.checksum") as read:
        harness.model_executor.collective_rpc("sleep", kwargs={"level": 2})
        harness.step()
        with mock.patch.object(Rank, "has_incomplete_weight_update", return_value=True):
            assert [harness.serve(PROMPT), kv_objects(store), read.called] == [0, 0, False]
    assert warnings() == ["the store is not used while a weight update is not complete"]
    harness.model_executor.collective_rpc("reload_weights", args=(0,))
    assert [make_harness().serve(PROMPT), harness.serve(PROMPT)] == [0, 128]


class Steered(torch.nn.Module):
    pass


@functools.wraps(Attention.forward)
def patched(*arguments):
    pass


def added_layer(model):
    model["extra"] = Steered()
    return lambda: model.pop("extra")


def patching(target, name):
    patch = mock.patch.object(target, name, patched, create=True)
    patch.start()
    return patch.stop


PATCHES = {
    "a hook on model.a": lambda model: model["a"].register_forward_hook(patched).remove,
    "a hook on model is": lambda model: model.register_forward_pre_hook(patched).remove,
    "all modules": lambda _: torch.nn.modules.module.register_module_forward_hook(patched).remove,
    "model.a.forward": lambda model: patching(model["a"], "forward"),
    "model.a.activation": lambda model: patching(model["a"], "activation"),
    "Attention.forward": lambda model: patching(Attention, "forward"),
    "class Steered": added_layer,
}


def test_hooks_and_patches_bypass_the_store_and_warn_once(make_harness, store, warnings):
    harness = make_harness(
        kind=InProcess, settings={"revision": "only what was there at the start"}
    )
    harness.serve(PROMPT)
    for number, (reason, patch) in enumerate(PATCHES.items(), 1):
        undo = patch(harness.ranks[0].model)
        try:
            assert [harness.serve(PROMPT), harness.serve(OTHER), kv_objects(store)] == [0, 0, 16]
        finally:
            undo()
        assert (len(warnings()), reason in warnings()[-1]) == (number, True)
        assert harness.serve(PROMPT) == 128


def test_a_revision_names_the_patches_that_an_engine_starts_with(make_harness):
    with mock.patch.object(Attention, "forward", patched):
        assert [make_harness().serve(PROMPT) for _ in range(2)] == [0, 0]
        assert [make_harness(settings={"revision": "a"}).serve(PROMPT) for _ in range(2)] == [
            0,
            128,
        ]
    assert make_harness(settings={"revision": "a"}).serve(PROMPT) == 0


def test_keys_cover_constants_and_rope_caches_but_not_scratch_buffers(make_harness):
    harness = make_harness(kind=InProcess)
    layer = harness.ranks[0].model["a"]
    layer.impl = SimpleNamespace(scale=1.0)
    for name in ("cos_sin_cache", "hidden_states"):
        layer.register_buffer(name, torch.zeros(4), persistent=False)
    harness.serve(PROMPT)
    layer.hidden_states[0] = 1
    assert harness.serve(PROMPT) == 128
    layer.cos_sin_cache[0] = 1
    assert harness.serve(PROMPT) == 0
    layer.impl.scale = 2.0
    assert harness.serve(PROMPT) == 0


class Packed(Harness):
    """A kernel has packed one layer's weights, so only the files identify them."""

    def _make_executor(self):
        self.ranks[0].model["packed"] = layer = torch.nn.Module()
        layer.quant_method = SimpleNamespace()
        layer.weight = torch.nn.Parameter(torch.empty(0))
        return super()._make_executor()


def test_unreadable_weights_are_identified_by_their_files(make_harness, llama, folder, warnings):
    class Overwritten(Packed):
        def _configure(self, config):
            file = folder / "copy" / "model.safetensors"
            with file.open("ab") as weights:
                weights.write(b" ")
            config.instance_id = str(file.stat().st_ctime_ns - 1)

    first = make_harness(kind=Packed)
    first.serve(PROMPT)
    copy = str(shutil.copytree(llama[1], folder / "copy"))
    assert make_harness(kind=Packed, model=copy).serve(PROMPT) == 128
    late = make_harness(kind=Overwritten, model=copy)
    assert [late.serve(OTHER), late.serve(OTHER)] == [0, 0]
    assert "newer than the engine" in warnings()[-1]
    assert make_harness(kind=Packed, model=copy).serve(PROMPT) == 0
    named = {"load_format": "dummy", "settings": {"revision": "seed 1"}}
    assert [make_harness(kind=Packed, **named).serve(PROMPT) for _ in range(2)] == [0, 128]

    first.model_executor.collective_rpc(lambda rank: None)
    assert [first.serve(PROMPT), first.serve(PROMPT)] == [0, 128]
    assert "shares KV with no other" in warnings()[-1]


@pytest.mark.every_version
def test_a_hub_model_is_identified_by_the_commit_that_was_loaded(make_harness, folder):
    loaded, later, repository = "a" * 40, "b" * 40, folder / "models--some--model"
    for commit in (loaded, later):
        (repository / "snapshots" / commit).mkdir(parents=True)
        (repository / "snapshots" / commit / "config.json").write_text("{}")
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(later)
    harness = make_harness()
    harness.config.load_config.download_dir, model = str(folder), harness.config.model_config
    model.model = "some/model"
    for revision, files in ((ResolvedRevision(loaded, "main"), f"commit {loaded}"), ("main", None)):
        model.revision = revision
        (source,) = describe_engine(harness.config, harness.cache_config).sources
        assert _files.model_files(source) == files


@pytest.mark.parametrize(
    ("series", "is_seen", "shared"), [("", False, 0), ("run 1", False, 128), ("", True, 128)]
)
def test_a_reset_of_the_connector_drops_the_blocks(make_harness, store, series, is_seen, shared):
    harnesses = [
        make_harness(settings={"update_series": series}, enable_prefix_caching=True)
        for _ in range(2)
    ]
    harnesses[0].serve(PROMPT)
    for harness in harnesses:
        update(harness, int(is_seen))
        harness.hidden_change = "updated"
        assert harness.scheduler.reset_prefix_cache(reset_connector=True)
    assert kv_objects(store) == 0
    assert [harness.serve(PROMPT) for harness in harnesses] == [0, shared]
    # An engine that starts from the files still has the old weights.
    assert make_harness(settings={"update_series": series}).serve(PROMPT) == 0


@pytest.mark.parametrize("pool_too", [True, False])
def test_kv_that_survives_a_reset_in_the_engine_is_not_saved(make_harness, store, pool_too):
    harness = make_harness(enable_prefix_caching=True)
    served = harness.add(PROMPT, 60)
    harness.run(until=lambda: served.computed > 140 and kv_objects(store) == 16)
    if pool_too:
        assert not harness.scheduler.reset_prefix_cache(reset_connector=True)
    else:
        assert harness.scheduler.reset_connector_cache()
    harness.run()
    assert (harness.serve(PROMPT), kv_objects(store)) == (128, 0)
    assert harness.scheduler.reset_prefix_cache()
    assert (harness.serve(PROMPT), kv_objects(store)) == (0, 16)
