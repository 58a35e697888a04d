"""Keys follow the LoRA adapter that the workers have loaded, whatever its files say now."""

import pytest
from vllm.lora.request import _TensorLoRARequest

from rig_workers import ADAPTER_CONFIG, adapter, adapter_tensors

pytestmark = pytest.mark.every_version

PROMPT = range(1, 134)
OTHER = range(200, 333)


def load(rig, request):
    rig.model_executor.collective_rpc("add_lora", args=(request,))
    return request


def hits(rig, request, *prompts):
    return [rig.serve(ids, lora_request=request) for ids in prompts]


def test_equal_adapters_share_whatever_their_names(make_rig, folder):
    rig = make_rig(tp=2)
    assert rig.serve(PROMPT) == 0
    assert hits(rig, adapter(1, folder / "first", 1), PROMPT) == [0]
    assert hits(rig, adapter(2, folder / "other", 2), PROMPT, PROMPT) == [0, 128]
    assert hits(make_rig(tp=2), adapter(3, folder / "copy", 1, "renamed"), PROMPT) == [128]


def test_files_that_are_overwritten_before_the_first_request(make_rig, folder):
    rig = make_rig()
    load(rig, adapter(1, folder / "a", 1))
    assert hits(rig, adapter(1, folder / "a", 2), PROMPT) == [0]
    assert hits(make_rig(), adapter(1, folder / "a"), PROMPT) == [0]
    assert hits(make_rig(), adapter(1, folder / "b", 1), PROMPT) == [128]


@pytest.mark.parametrize("how", ["by a call", "by a request", "under a new id"])
def test_an_adapter_that_is_loaded_again_uses_the_store_again(make_rig, folder, how):
    rig = make_rig()
    assert hits(rig, adapter(1, folder / "a", 1), PROMPT) == [0]
    number = 2 if how == "under a new id" else 1
    again = adapter(number, folder / "a", 2, load_inplace=True)
    if how != "by a request":
        load(rig, again)
        again = adapter(number, folder / "a")
    assert hits(rig, again, PROMPT, PROMPT) == [0, 128]
    assert [hits(make_rig(), adapter(1, folder / "b", own), PROMPT) for own in (1, 2)] == [
        [128]
    ] * 2


def test_an_adapter_that_is_evicted_while_its_request_waits(make_rig, folder):
    rig = make_rig(max_num_seqs=1)
    assert hits(rig, adapter(1, folder / "a", 1), PROMPT) == [0]
    for number in (2, 3):
        rig.add(OTHER, lora_request=adapter(number, folder / str(number), 10 + number))
    assert hits(rig, adapter(1, folder / "a", 2), PROMPT, PROMPT) == [0, 128]


def test_an_adapter_that_is_evicted_by_another_of_its_own_step(make_rig, folder):
    rig, wishes = make_rig(), {"skip_load": True}
    for number in (1, 2):
        load(rig, adapter(number, folder / str(number), number))
    rig.add(OTHER, wishes=wishes, lora_request=adapter(3, folder / "3", 3))
    rig.serve(PROMPT, wishes=wishes, lora_request=adapter(1, folder / "1", 9))
    assert hits(make_rig(), adapter(1, folder / "old", 1), PROMPT) == [0]


@pytest.mark.parametrize("skip_load", [True, False])
def test_files_that_are_overwritten_while_a_request_waits(make_rig, folder, skip_load):
    rig, first = make_rig(), adapter(1, folder / "a", 1)
    if not skip_load:
        hits(make_rig(), first, PROMPT)
    served = rig.add(PROMPT, lora_request=first, wishes={"skip_load": skip_load})
    rig.side.track(served.request).keys.result(60)
    adapter(1, folder / "a", 2)
    rig.run()
    assert served.reused == 0
    assert hits(make_rig(), adapter(1, folder / "b", 1), PROMPT) == [0 if skip_load else 128]


def test_kv_of_the_old_adapter_is_not_saved_for_the_new_one(make_rig, folder):
    rig, request = make_rig(enable_prefix_caching=True), adapter(1, folder / "a", 1)
    running = rig.add(PROMPT, 60, lora_request=request)
    rig.run(until=lambda: running.computed > 135)
    load(rig, adapter(1, folder / "a", 2, load_inplace=True))
    # vLLM's own cache goes by the adapter's name and path.
    longer = [*PROMPT, *OTHER]
    rig.add(longer, lora_request=request).links = running.links[:128]
    assert hits(rig, request, OTHER) == [0]
    # What vLLM has cached since then is of the new adapter.
    next_turn = [*OTHER, *PROMPT]
    assert hits(rig, request, next_turn) == [128]
    assert hits(make_rig(), request, longer, next_turn) == [0, 256]


def test_an_adapter_that_a_trainer_loads_from_tensors(make_rig, folder):
    def send(rank, value):
        rank.lora_manager.add_adapter(
            _TensorLoRARequest(
                "adapter",
                1,
                str(folder / "absent"),
                load_inplace=True,
                _lora_tensors=adapter_tensors(value),
                _peft_config=ADAPTER_CONFIG,
            )
        )

    rig, request = make_rig(), adapter(1, folder / "absent")
    for value, hit in ((1, 0), (2, 0), (1, 128)):
        rig.model_executor.collective_rpc(send, args=(value,))
        assert hits(rig, request, PROMPT) == [hit]


@pytest.mark.parametrize(
    "tensor",
    [lambda cache: cache.slots, lambda cache: cache.get_adapter(1).loras["layer.v_proj"].lora_a],
    ids=["its slot", "its copy on the host"],
)
def test_an_adapter_that_is_edited_in_memory_skips_the_store(make_rig, folder, store, tensor):
    rig, request = make_rig(), adapter(1, folder / "a", 1)
    assert hits(rig, request, PROMPT) == [0]
    rig.model_executor.collective_rpc(lambda rank: tensor(rank.adapters).add_(1))
    assert [*hits(rig, request, PROMPT, OTHER), store.stats()["puts"]] == [0, 0, 8]
    load(rig, adapter(1, folder / "a", load_inplace=True))
    assert hits(rig, request, PROMPT) == [128]
