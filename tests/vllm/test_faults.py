"""Loads and saves that are slow, fail or are given up. The rig checks every step's KV."""

import os
import signal
import tempfile
import threading
from unittest import mock

import pytest
from vllm.v1.request import RequestStatus

import tiffin
from document_rig import DocumentRig
from errands import errand
from processes import eventually
from rig import IS_0_35, Rig, full, recurrent, sliding
from tiffin import kv

PROMPT = range(1, 134)


def is_loading(served):
    return lambda: served.request.status == RequestStatus.WAITING_FOR_REMOTE_KVS


def lose_block(rig, store, served, number, group=0, shard=0):
    side = rig.side
    key = (
        side.track(served.request).current_keys().prompt(served.request).keys(group, shard)[number]
    )
    assert store.namespace(rig.orders[-1].namespace).blocks().remove(key, force=True)


@pytest.mark.every_version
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


@pytest.mark.every_version
@pytest.mark.parametrize("documents", [False, True])
def test_a_load_follows_the_writes_of_earlier_steps_but_not_its_own(make_rig, documents):
    rig = make_rig(kind=DocumentRig if documents else Rig)
    rank, stream, waited_for = rig.ranks[0], [], []
    ids, wishes = errand([], [PROMPT], [1], mode="fast") if documents else (PROMPT, None)
    rig.serve(PROMPT, wishes=errand([], [PROMPT], store=True)[1])
    running = rig.add(range(200, 210), 300, wishes={"skip_save": True})
    forward, name = rig._forward, "load_documents" if documents else "load_plan"
    load = getattr(kv.Cache, name)

    def enqueue(*arguments):
        stream.append(len(rig.orders) - 1)
        forward(*arguments)

    def load_after(*arguments, after, **options):
        waited_for.append(after)
        return load(*arguments, **options)

    def mark():
        """The last step on the stream. A transfer's own thread has no stream."""
        return stream[-1] if threading.current_thread() is threading.main_thread() else None

    with (
        mock.patch.object(rig, "_forward", enqueue),
        mock.patch.object(rank.connector._worker._to_load, "mark", mark),
        mock.patch.object(kv.Cache, name, load_after),
    ):
        rig.run(until=lambda: running.computed > 12)
        loading = rig.add(ids, wishes=wishes)
        rig.run(until=loading.request.is_finished)
    (own_step,) = (number for number, orders in enumerate(rig.orders) if orders.loads)
    assert loading.reused >= 128
    assert waited_for == [max(step for step in stream if step < own_step)]


def test_a_gpu_that_cannot_order_a_transfer_costs_only_hits(make_rig):
    rig = make_rig()
    rig.serve(PROMPT)
    with mock.patch.object(kv.Pages, "mark", side_effect=tiffin.Unavailable("no event")):
        assert [rig.serve(PROMPT), rig.serve(range(200, 333)), rig.free_blocks] == [0, 0, 63]
    assert [rig.serve(PROMPT), rig.serve(range(200, 333))] == [128, 0]


@pytest.mark.every_version
def test_a_save_is_given_up_for_a_reset_only_if_it_can_end_before_blocks_are_zeroed(make_rig, hold):
    rig = make_rig(full(), recurrent(), enable_prefix_caching=True)
    gate, saving = hold("save_plan"), rig.add(PROMPT)
    rig.run(until=saving.request.is_finished)
    assert rig.scheduler.reset_prefix_cache() == (not IS_0_35)
    gate.set()
    rig.run()
    assert any(orders.drain_saves for orders in rig.orders) == (not IS_0_35)
    assert rig.scheduler.reset_prefix_cache()
    assert rig.serve(PROMPT) == 128


@pytest.mark.every_version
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
    with mock.patch("tiffin._adapter.client._BACKOFF_SECONDS", 0):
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
        # A GPU's error is no reason to connect again, which would register the arena anew.
        connections = [rank.connector._client._store for rank in first.ranks]
        with mock.patch.object(kv.Cache, "load_plan", side_effect=tiffin.Unavailable("GPU 0")):
            assert first.serve(PROMPT) == 0
        assert first.serve(PROMPT) == 128
        assert [rank.connector._client._store for rank in first.ranks] == connections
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
    assert first.handoff["do_remote_prefill"]
    second = decode.add(PROMPT, 20, wishes=first.handoff)
    for _ in range(20):
        decode.step()
    gate.set()
    decode.run()
    assert second.reused == 128
    impatient = make_rig(settings={"handoff_timeout": 0.05})
    assert impatient.serve(range(200, 333), wishes=first.handoff) == 0
