"""Loads and saves that are slow, fail or are given up. The rig checks every step's KV."""

import os
import signal
import tempfile
import threading
from unittest import mock

import pytest
from vllm.v1.request import RequestStatus

import tiffin
from processes import eventually
from rig import full, sliding

PROMPT = range(1, 134)


def is_loading(served):
    return lambda: served.request.status == RequestStatus.WAITING_FOR_REMOTE_KVS


def lose_block(rig, store, served, number, group=0, shard=0):
    side = rig.scheduler.connector._scheduler
    key = (
        side.track(served.request).current_keys().prompt(served.request).keys(group, shard)[number]
    )
    assert store.namespace(rig.orders[-1].namespace).blocks().remove(key, force=True)


def test_one_rank_loses_block_3_of_8(make_rig, store, hold):
    rig = make_rig(tp=2)
    assert rig.config.kv_transfer_config.kv_load_failure_policy == "recompute"
    rig.serve(PROMPT)
    gate, served = hold("load_plan"), rig.add(PROMPT, 5)
    rig.run(until=is_loading(served))
    (table,) = rig.scheduler.kv_cache_manager.get_block_ids(served.request.request_id)
    lose_block(rig, store, served, 2, shard=1)
    gate.set()
    rig.run()
    assert (rig.invalid_blocks, served.reused, rig.free_blocks) == ({table[2]}, 32, 63)
    assert rig.serve(PROMPT) == 128


@pytest.mark.parametrize("groups", [[full(), sliding()], [sliding()]], ids=["hybrid", "sliding"])
def test_with_a_window_the_whole_request_is_recomputed(make_rig, store, hold, groups):
    rig = make_rig(*groups, tp=2)
    rig.serve(PROMPT)
    gate, served = hold("load_plan"), rig.add(PROMPT, 5)
    rig.run(until=is_loading(served))
    lose_block(rig, store, served, 6, group=len(groups) - 1)
    gate.set()
    rig.run()
    assert (rig.invalid_blocks, served.reused, rig.free_blocks) == (set(), 0, 63)


def test_a_slow_rank_holds_up_its_request_alone(make_rig, hold):
    rig = make_rig(tp=2)
    rig.serve(PROMPT)
    first_call = threading.Lock()
    gate = hold("load_plan", only=lambda: first_call.acquire(blocking=False))
    slow, other = rig.add(PROMPT), rig.add(range(200, 250), 20)
    rig.run(until=other.request.is_finished)
    assert slow.computed == 0
    gate.set()
    rig.run()
    assert slow.reused == 128


def test_a_block_that_a_save_still_reads_is_not_given_to_a_load(make_rig, hold):
    rig, other = make_rig(blocks=12), range(200, 333)
    rig.serve(other)
    gate, saving = hold("save_plan"), rig.add(PROMPT)
    rig.run(until=saving.request.is_finished)
    loading = rig.add(other)
    for _ in range(20):
        rig.step()
    assert (rig.free_blocks, loading.request.status) == (3, RequestStatus.WAITING)
    gate.set()
    rig.run()
    assert (loading.reused, rig.serve(PROMPT)) == (128, 128)


def test_an_engine_that_has_stopped_stepping_can_be_reset_under_a_save(make_rig, hold):
    rig = make_rig(blocks=12)
    gate, saving = hold("save_plan"), rig.add(PROMPT)
    rig.run(until=saving.request.is_finished)
    assert rig.scheduler.reset_prefix_cache()
    threading.Timer(0.2, gate.set).start()
    assert rig.serve(range(200, 333)) == 0
    assert rig.serve(PROMPT) == 128


@pytest.mark.parametrize(
    "ending", ["aborted in the queue", "aborted in its load", "served by the engine"]
)
def test_a_lease_ends_with_its_use(make_rig, store, hold, ending):
    make_rig().serve(PROMPT)
    rig = make_rig(enable_prefix_caching=True)
    connector = rig.scheduler.connector
    gate, served = hold("load_plan"), rig.add(PROMPT)
    assert eventually(
        lambda: connector.get_num_new_matched_tokens(served.request, 0) == (128, True)
    )
    assert store.stats()["leases"] == 1
    if ending == "served by the engine":
        assert connector.get_num_new_matched_tokens(served.request, 128) == (0, False)
        connector.update_state_after_alloc(served.request, None, 0)
    else:
        if ending == "aborted in its load":
            rig.run(until=is_loading(served))
        rig.scheduler.finish_requests(served.request.request_id, RequestStatus.FINISHED_ABORTED)
    assert eventually(lambda: store.stats()["leases"] == 0)
    gate.set()
    rig.run()
    assert rig.free_blocks == 63


def test_a_node_that_is_absent_stalls_dies_and_returns(make_rig, node):
    node.kill()
    with mock.patch("tiffin.vllm._link._REST_SECONDS", 0):
        rig = make_rig(settings={"timeout": 0.5, "lookup_timeout": 0.5})
        assert [rig.serve(PROMPT), rig.serve(PROMPT)] == [0, 0]
        node.start()
        assert [rig.serve(PROMPT), rig.serve(PROMPT)] == [0, 128]
        node.pause()
        served = rig.add(PROMPT, 40)
        assert rig.scheduler.connector.get_num_new_matched_tokens(served.request, 0) == (
            None,
            False,
        )
        rig.run()
        assert served.reused == 0
        node.kill()
        assert rig.serve(PROMPT) == 0
        node.start()
        assert [rig.serve(PROMPT), rig.serve(PROMPT), rig.free_blocks] == [0, 128, 63]


def test_a_full_store_costs_only_hits(make_rig, store):
    store.put("filler", bytes((64 << 20) - 5000), pin=tiffin.Pin.HARD)
    rig = make_rig()
    assert [rig.serve(PROMPT), rig.serve(PROMPT, 40), rig.free_blocks] == [0, 32, 63]


def test_engines_with_no_address_elect_one_node_and_then_another(make_rig, folder, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    address = folder / f"tiffin-{os.getuid()}" / "node.sock"
    unset = {"settings": {"address": "", "memory": "16MiB"}, "tp": 2}
    try:
        first, second = make_rig(**unset), make_rig(**unset)
        assert [first.serve(PROMPT), second.serve(PROMPT)] == [0, 128]
        stats = tiffin.connect(address).stats()
        assert stats["memory_capacity_bytes"] == 16 << 20
        os.kill(stats["pid"], signal.SIGKILL)
        assert eventually(lambda: first.serve(range(200, 333)) == 128)
    finally:
        os.kill(tiffin.connect(address).stats()["pid"], signal.SIGKILL)


def test_a_decoding_engine_waits_for_the_prefills_blocks_but_not_for_ever(make_rig, hold):
    prefill, decode = (
        make_rig(role="kv_producer"),
        make_rig(role="kv_consumer", settings={"handoff_timeout": 60}),
    )
    gate, first = hold("save_plan"), prefill.add(PROMPT, wishes={"do_remote_decode": True})
    prefill.run(until=first.request.is_finished)
    second = decode.add(PROMPT, 20, wishes=first.handoff)
    for _ in range(20):
        decode.step()
    gate.set()
    decode.run()
    assert second.reused == 128
    impatient = make_rig(settings={"handoff_timeout": 0.05})
    assert impatient.serve(range(200, 333), wishes=first.handoff) == 0
