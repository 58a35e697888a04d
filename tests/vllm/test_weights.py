"""Keys follow the weights and the code that an engine computes with."""

import functools
import shutil
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from huggingface_hub.hf_api import ResolvedRevision
from vllm.model_executor.layers.attention import Attention
from vllm.v1.request import RequestStatus

from rig import LATENT, Rank, Rig, full
from tiffin.vllm import _files
from tiffin.vllm._internals.config import describe_engine
from tiffin.vllm._tensors import checksum

PROMPT = range(1, 134)
OTHER = range(200, 333)


@pytest.fixture
def warnings():
    with mock.patch("tiffin.vllm._identity.log") as log:
        yield lambda: [call.args[1] for call in log.warning.call_args_list]


def write(rank, value=1):
    rank.model.weight.data[777] = value


def update(rig, value=1):
    rig.model_executor.collective_rpc(write, args=(value,))


class InProcess(Rig):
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
def test_an_update_of_one_number_on_one_rank(make_rig, resets):
    updated, original, same = (make_rig(tp=2, enable_prefix_caching=resets) for _ in range(3))
    assert updated.serve(PROMPT) == 0
    for rig in (updated, same):
        rig.model_executor.collective_rpc(lambda rank: write(rank, rank.position.tensor_rank))
    assert not resets or updated.scheduler.reset_prefix_cache()
    assert [updated.serve(PROMPT), updated.serve(OTHER)] == [0, 0]
    assert [original.serve(PROMPT), original.serve(OTHER)] == [128, 0]
    assert [same.serve(PROMPT), same.serve(OTHER)] == [128, 128]
    update(updated, 0)
    assert updated.scheduler.reset_prefix_cache()
    assert updated.serve(PROMPT) == 128


def test_a_latent_is_shared_between_numbers_of_ranks_until_an_update(make_rig):
    one, two = (make_rig(full(a=LATENT), tp=ranks) for ranks in (1, 2))
    assert [one.serve(PROMPT), two.serve(PROMPT)] == [0, 128]
    update(two)
    assert [two.serve(PROMPT), two.serve(OTHER), one.serve(OTHER)] == [0, 0, 0]


def test_a_write_through_no_call_is_seen_at_a_reset(make_rig):
    rig = make_rig()
    rig.serve(PROMPT)
    write(rig.ranks[0])
    assert rig.scheduler.reset_prefix_cache()
    assert [rig.serve(PROMPT), rig.serve(PROMPT)] == [0, 128]


@pytest.mark.parametrize("kind", [InProcess, Rig])
def test_whoever_can_reach_the_model_needs_no_reset(make_rig, kind):
    rig = make_rig(kind=kind)
    if kind is Rig:
        rig.model_executor.collective_rpc(lambda rank: None)
    rig.serve(PROMPT)
    write(rig.ranks[0])
    assert [rig.serve(PROMPT), rig.serve(PROMPT)] == [0, 128]


@pytest.mark.parametrize(
    ("kind", "frozen", "passes"), [(Rig, False, 0), (InProcess, False, 2), (InProcess, True, 0)]
)
def test_what_the_checks_cost(make_rig, kind, frozen, passes):
    rig = make_rig(kind=kind, settings={"frozen_weights": frozen})
    with mock.patch("tiffin.vllm._internals.weights.checksum", wraps=checksum) as read:
        for _ in range(2):
            rig.add(OTHER, 5)
            rig.serve(PROMPT, 5)
        assert read.call_count == passes
        for _ in range(3):
            rig.model_executor.collective_rpc("reload_weights", args=(1,))
        assert (rig.serve(PROMPT), read.call_count) == (0, passes + 1)


@pytest.mark.every_version
def test_a_request_that_runs_across_an_update_is_not_saved(make_rig, store):
    rig = make_rig()
    served = rig.add(PROMPT, 60)
    rig.run(until=lambda: served.computed > 135 and store.stats()["objects"] == 8)
    update(rig)
    rig.run()
    assert store.stats()["objects"] == 8
    assert [rig.serve(PROMPT), rig.serve(PROMPT)] == [0, 128]


def test_a_save_that_waits_for_a_step_does_not_go_to_the_new_weights(make_rig):
    rig = make_rig()
    with mock.patch.object(type(rig.side._client), "circuit_open", True):
        served = rig.add(PROMPT, 30, wishes={"skip_load": True})
        rig.run(until=lambda: served.computed > 135)
    rig.scheduler.finish_requests(served.request.request_id, RequestStatus.FINISHED_ABORTED)
    update(rig)
    rig.serve(OTHER)
    assert rig.serve(PROMPT) == 0


def test_a_hit_that_was_found_before_an_update_is_not_loaded(make_rig):
    rig = make_rig(blocks=14)
    rig.serve(PROMPT)
    rig.add(OTHER, 30)
    waiting = rig.add(PROMPT)
    rig.run(until=lambda: rig.side.match(waiting.request, 0) == 128)
    update(rig)
    rig.run()
    assert waiting.reused == 0


@pytest.mark.every_version
def test_what_builds_on_vllms_stale_cache_is_not_saved(make_rig):
    rig, fresh = make_rig(enable_prefix_caching=True), make_rig()
    before = rig.add(PROMPT)
    rig.run()
    update(rig)
    update(fresh)
    longer = [*PROMPT, *OTHER]
    rig.add(longer).links = before.links[:128]
    assert rig.serve(OTHER) == 0
    assert [fresh.serve(longer, wishes={"skip_save": True}), fresh.serve(OTHER)] == [0, 128]
    assert rig.scheduler.reset_prefix_cache()
    assert [rig.serve(PROMPT), rig.serve(longer), fresh.serve(longer)] == [0, 128, 256]


def test_nothing_is_read_while_the_engine_sleeps_or_an_update_is_open(make_rig, store, warnings):
    rig = make_rig()
    with mock.patch("tiffin.vllm._internals.weights.checksum") as read:
        rig.model_executor.collective_rpc("sleep", kwargs={"level": 2})
        rig.step()
        with mock.patch.object(Rank, "has_incomplete_weight_update", return_value=True):
            assert [rig.serve(PROMPT), store.stats()["puts"], read.called] == [0, 0, False]
    assert warnings() == ["the store is not used as long as a weight update is not complete"]
    rig.model_executor.collective_rpc("reload_weights", args=(0,))
    assert [make_rig().serve(PROMPT), rig.serve(PROMPT)] == [0, 128]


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


def test_hooks_and_patches_bypass_the_store_and_say_why_once(make_rig, store, warnings):
    rig = make_rig(kind=InProcess, settings={"revision": "only what was there at the start"})
    rig.serve(PROMPT)
    for number, (reason, patch) in enumerate(PATCHES.items(), 1):
        undo = patch(rig.ranks[0].model)
        try:
            assert [rig.serve(PROMPT), rig.serve(OTHER), store.stats()["puts"]] == [0, 0, 8]
        finally:
            undo()
        assert (len(warnings()), reason in warnings()[-1]) == (number, True)
        assert rig.serve(PROMPT) == 128


def test_a_revision_names_the_patches_that_an_engine_starts_with(make_rig):
    with mock.patch.object(Attention, "forward", patched):
        assert [make_rig().serve(PROMPT) for _ in range(2)] == [0, 0]
        assert [make_rig(settings={"revision": "a"}).serve(PROMPT) for _ in range(2)] == [0, 128]
    assert make_rig(settings={"revision": "a"}).serve(PROMPT) == 0


def test_constants_and_tables_count_but_work_space_does_not(make_rig):
    rig = make_rig(kind=InProcess)
    layer = rig.ranks[0].model["a"]
    layer.impl = SimpleNamespace(scale=1.0)
    for name in ("cos_sin_cache", "hidden_states"):
        layer.register_buffer(name, torch.zeros(4), persistent=False)
    rig.serve(PROMPT)
    layer.hidden_states[0] = 1
    assert rig.serve(PROMPT) == 128
    layer.cos_sin_cache[0] = 1
    assert rig.serve(PROMPT) == 0
    layer.impl.scale = 2.0
    assert rig.serve(PROMPT) == 0


class Packed(Rig):
    """Its kernel has taken a layer's weights, so only the files tell them apart."""

    def _make_executor(self):
        self.ranks[0].model["packed"] = layer = torch.nn.Module()
        layer.quant_method = SimpleNamespace()
        layer.weight = torch.nn.Parameter(torch.empty(0))
        return super()._make_executor()


def test_weights_that_cannot_be_read_are_known_by_their_files(make_rig, llama, folder, warnings):
    class Overwritten(Packed):
        def _configure(self, config):
            file = folder / "copy" / "model.safetensors"
            with file.open("ab") as weights:
                weights.write(b" ")
            config.instance_id = str(file.stat().st_ctime_ns - 1)

    first = make_rig(kind=Packed)
    first.serve(PROMPT)
    copy = str(shutil.copytree(llama[1], folder / "copy"))
    assert make_rig(kind=Packed, model=copy).serve(PROMPT) == 128
    late = make_rig(kind=Overwritten, model=copy)
    assert [late.serve(OTHER), late.serve(OTHER)] == [0, 0]
    assert "newer than the engine" in warnings()[-1]
    assert make_rig(kind=Packed, model=copy).serve(PROMPT) == 0
    named = {"load_format": "dummy", "settings": {"revision": "seed 1"}}
    assert [make_rig(kind=Packed, **named).serve(PROMPT) for _ in range(2)] == [0, 128]

    first.model_executor.collective_rpc(lambda rank: None)
    assert [first.serve(PROMPT), first.serve(PROMPT)] == [0, 128]
    assert "shares KV with no other" in warnings()[-1]


@pytest.mark.every_version
def test_a_hub_model_is_known_by_the_commit_that_was_loaded(make_rig, folder):
    loaded, later, repository = "a" * 40, "b" * 40, folder / "models--some--model"
    for commit in (loaded, later):
        (repository / "snapshots" / commit).mkdir(parents=True)
        (repository / "snapshots" / commit / "config.json").write_text("{}")
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(later)
    rig = make_rig()
    rig.config.load_config.download_dir, model = str(folder), rig.config.model_config
    model.model = "some/model"
    for revision, files in ((ResolvedRevision(loaded, "main"), f"commit {loaded}"), ("main", None)):
        model.revision = revision
        (source,) = describe_engine(rig.config, rig.cache_config).sources
        assert _files.model_files(source) == files


@pytest.mark.parametrize(
    ("series", "is_seen", "shared"), [("", False, 0), ("run 1", False, 128), ("", True, 128)]
)
def test_a_reset_of_the_connector_drops_the_blocks(make_rig, store, series, is_seen, shared):
    rigs = [
        make_rig(settings={"update_series": series}, enable_prefix_caching=True) for _ in range(2)
    ]
    rigs[0].serve(PROMPT)
    for rig in rigs:
        update(rig, int(is_seen))
        rig.unseen_change = "updated"
        assert rig.scheduler.reset_prefix_cache(reset_connector=True)
    assert store.stats()["objects"] == 0
    assert [rig.serve(PROMPT) for rig in rigs] == [0, shared]
    # An engine that starts from the files still has the old weights.
    assert make_rig(settings={"update_series": series}).serve(PROMPT) == 0


@pytest.mark.parametrize("pool_too", [True, False])
def test_what_an_engine_did_not_drop_in_a_reset_is_not_saved(make_rig, store, pool_too):
    rig = make_rig(enable_prefix_caching=True)
    served = rig.add(PROMPT, 60)
    rig.run(until=lambda: served.computed > 140 and store.stats()["objects"] == 8)
    if pool_too:
        assert not rig.scheduler.reset_prefix_cache(reset_connector=True)
    else:
        assert rig.scheduler.reset_connector_cache()
    rig.run()
    assert (rig.serve(PROMPT), store.stats()["objects"]) == (128, 0)
    assert rig.scheduler.reset_prefix_cache()
    assert (rig.serve(PROMPT), store.stats()["objects"]) == (0, 8)
