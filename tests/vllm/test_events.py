"""Tests the KV events that describe the store's blocks to routers."""

import contextlib
import threading
from array import array
from collections import Counter
from unittest import mock

import pytest
from vllm.config import KVEventsConfig
from vllm.distributed.kv_events import (
    AllBlocksCleared,
    BlockRemoved,
    BlockStored,
    EventPublisherFactory,
    NullEventPublisher,
)

import tiffin
from clusters import Cluster
from harness import full, sliding
from processes import Node, eventually
from tiffin.vllm import _block_records, _block_tracker, _node_contents
from tiffin.vllm._block_records import RECORD_PREFIX

PROMPT = range(1, 134)


class Router(NullEventPublisher):
    """Like real routers, it drops orphan blocks, and forgets all blocks on `AllBlocksCleared`."""

    def __init__(self, make_harness, *groups, **options):
        super().__init__()
        self.stored = []
        self.empty_batches = 0
        self._blocks = frozenset()
        events = KVEventsConfig(enable_kv_cache_events=True, publisher="null")
        with mock.patch.object(EventPublisherFactory, "create", return_value=self):
            self.harness = make_harness(
                *groups, enable_prefix_caching=True, kv_events_config=events, **options
            )

    @property
    def namespace(self):
        return self.harness.scheduler_connector._identity.namespace

    def counts(self):
        return Counter(f"{medium}_{locality}" for _, medium, locality in self._blocks)

    def wait_for(self, **counts):
        """Wait for these counts by medium and locality, as in `CPU_LOCAL=8`. No step is run."""

        def held():
            return {place: n for place, n in self.counts().items() if not place.startswith("GPU")}

        assert eventually(lambda: held() == counts), held()

    def keys(self, ids):
        connector, request = self.harness.scheduler_connector, self.harness.request(ids)
        keys = connector.track(request).keys.result(60).prompt(request).keys()
        connector.finish(request, ())
        return keys

    def publish(self, batch):
        self.empty_batches += not batch.events
        for event in batch.events:
            if isinstance(event, AllBlocksCleared):
                self._blocks = frozenset()
                continue
            blocks = {(name, event.medium, event.locality) for name in event.block_hashes}
            if isinstance(event, BlockRemoved):
                self._blocks -= blocks
            elif event.parent_block_hash in {None, *(name for name, *_ in self._blocks)}:
                self.stored.append(event)
                self._blocks |= blocks


def records(store):
    """The records of tokens in all namespaces, by namespace and key."""
    found = {}
    for one in store.namespaces():
        space = store.namespace(one.name)
        found |= {(one.name, key): space.get(key) for key in space.keys(RECORD_PREFIX)}
    return {key: value for key, value in found.items() if value is not None}


def wait_for_records(store, count):
    assert eventually(lambda: len(records(store)) == count), records(store).keys()


@contextlib.contextmanager
def node_with_disk(folder):
    flags = ("--memory", "32MiB", "--disk", folder / "disk", "--disk-size", "64MiB")
    with (
        Node(folder / "with-disk", *flags) as node,
        tiffin.connect(node.address, timeout=60) as store,
    ):
        yield node, store


@pytest.mark.every_version
@pytest.mark.parametrize("lookahead", [0, 1])
def test_events_identify_stored_and_removed_blocks_as_vllm_does(make_harness, store, lookahead):
    router = Router(make_harness, lookahead=lookahead)
    router.harness.serve(PROMPT, cache_salt="tenant")
    router.wait_for(CPU_LOCAL=8)
    engines, ours = router.stored
    assert isinstance(ours, BlockStored)
    ours.medium, ours.locality = "GPU", engines.locality
    assert ours == engines
    store.namespace(router.harness.sent_metadata[-1].namespace).invalidate()
    router.wait_for()


@pytest.mark.every_version
@pytest.mark.parametrize("lookahead", [0, 1])
def test_idle_engines_publish_what_another_saves_on_their_node(make_harness, store, lookahead):
    saver, running = (Router(make_harness, lookahead=lookahead) for _ in range(2))
    saver.harness.serve(PROMPT)
    running.wait_for(CPU_LOCAL=8)
    started_later = Router(make_harness, lookahead=lookahead)
    started_later.wait_for(CPU_LOCAL=8)
    assert running.stored == started_later.stored == saver.stored[1:]
    store.namespace(saver.namespace).invalidate()
    for router in (saver, running, started_later):
        router.wait_for()
    assert not records(store)
    assert not running.harness.sent_metadata


def test_a_new_engine_publishes_every_cache_group(make_harness, store):
    saver = Router(make_harness, full(), sliding())
    saver.harness.serve(PROMPT)
    wait_for_records(store, 2)
    router = Router(make_harness, full(), sliding())
    assert eventually(lambda: len(router.stored) == 2)
    assert set(router.stored) == {event for event in saver.stored if event.medium == "CPU"}
    assert {event.kv_cache_spec_sliding_window for event in router.stored} == {None, 40}


def test_a_new_engine_publishes_parents_first_from_a_restarted_nodes_disk(
    make_harness, folder, monkeypatch
):
    monkeypatch.setattr(_block_records, "_MAX_BLOCKS_PER_RECORD", 1)
    with node_with_disk(folder) as (node, store):
        first = Router(make_harness, settings={"address": node.address})
        first.harness.serve(PROMPT)
        first.wait_for(CPU_LOCAL=8, STORAGE_LOCAL=8)
        wait_for_records(store, 8)
        # A listing follows the order of the puts, so this lists the first block's record last.
        space, saved = store.namespace(first.namespace), records(store)
        first.harness.scheduler_connector._events.close()
        for index, ((_, key), value) in enumerate(
            sorted(saved.items(), key=lambda item: array("I", range(1, 17)).tobytes() in item[1])
        ):
            space.put(key + b"%d" % index, value)
        space.remove_many([key for _, key in saved])
        node.stop()
        node.start()
        Router(make_harness, settings={"address": node.address}).wait_for(STORAGE_LOCAL=8)


def test_blocks_are_withdrawn_while_their_node_is_down(make_harness, folder):
    with node_with_disk(folder) as (node, store):
        router = Router(make_harness, settings={"address": node.address})
        router.harness.serve(PROMPT)
        wait_for_records(store, 1)
        router.wait_for(CPU_LOCAL=8, STORAGE_LOCAL=8)
        node.stop()
        router.wait_for()
        node.start()
        router.wait_for(STORAGE_LOCAL=8)


def test_private_requests_and_engines_without_events_leave_no_tokens(make_harness, store):
    make_harness().serve(PROMPT)
    consumer = Router(make_harness, role="kv_consumer")
    assert consumer.harness.serve(PROMPT) == 128
    consumer.wait_for(CPU_LOCAL=8)
    router = Router(make_harness)
    assert router.harness.serve(PROMPT, transfer_params={"skip_save": True}) == 128
    router.harness.serve(PROMPT, cache_salt="tenant")
    # Records are put in order, so this one follows any that the requests above have caused.
    router.harness.serve(range(150, 170))
    router.wait_for(CPU_LOCAL=17)
    last = array("I", range(150, 166)).tobytes()
    assert eventually(lambda: any(last in value for value in records(store).values()))
    (((namespace, _), value),) = records(store).items()
    assert namespace == router.namespace.encode()
    assert array("I", PROMPT[:16]).tobytes() not in value


def test_a_record_lasts_as_long_as_its_blocks(make_harness, store):
    router = Router(make_harness)
    router.harness.serve(PROMPT)
    wait_for_records(store, 1)
    space, keys = store.namespace(router.namespace), router.keys(PROMPT)
    assert all(space.blocks().remove_many(keys[5:]))
    router.wait_for(CPU_LOCAL=5)
    ((_, record),) = records(store)
    assert space.remove(record)
    Router(make_harness).wait_for(CPU_LOCAL=5)
    assert array("I", PROMPT[80:96]).tobytes() not in space.get(record)
    assert all(space.blocks().remove_many(keys[:5]))
    router.wait_for()
    wait_for_records(store, 0)


def test_evictions_by_another_client_are_published(make_harness, folder):
    with (
        Node(folder / "small", "--memory", "8MiB", "--eviction", "lru") as node,
        tiffin.connect(node.address, timeout=60) as store,
    ):
        router = Router(make_harness, settings={"address": node.address})
        router.harness.serve(PROMPT)
        router.wait_for(CPU_LOCAL=8)
        for number in range(256):
            store.put(str(number), bytes(1 << 16))
        router.wait_for()
        wait_for_records(store, 0)


def test_blocks_before_vllms_own_hit_are_published_too(make_harness, store):
    router = Router(make_harness)
    router.harness.serve(PROMPT[:70], transfer_params={"skip_save": True})
    make_harness().serve(PROMPT)
    assert router.harness.serve(PROMPT) == 128
    router.wait_for(CPU_LOCAL=8)
    Router(make_harness).wait_for(CPU_LOCAL=8)


def test_records_that_an_engine_cannot_use_are_ignored(make_harness, store):
    saver = Router(make_harness)
    saver.harness.serve(PROMPT)
    wait_for_records(store, 1)
    (((_, key), value),) = records(store).items()
    no_such_group = value.replace(saver.keys(PROMPT)[0] + b"\0", saver.keys(PROMPT)[0] + b"\7")
    for number, bad in enumerate([b"noise", value[:-1], no_such_group]):
        store.namespace(saver.namespace).put(key + b"%d" % number, bad)
    Router(make_harness).wait_for(CPU_LOCAL=8)
    other_size = Router(make_harness, block=32)
    other_size.harness.serve(range(150, 190))
    other_size.wait_for(CPU_LOCAL=1)


def test_blocks_are_followed_in_each_requests_own_namespace(make_harness, store):
    router = Router(make_harness)
    make_harness().serve(PROMPT, cache_salt="tenant")
    router.harness.serve(range(150, 170))
    assert router.harness.serve(PROMPT, cache_salt="tenant") == 128
    router.wait_for(CPU_LOCAL=9)
    store.forget("tenant")
    router.wait_for(CPU_LOCAL=1)


def test_events_are_right_after_the_node_has_dropped_some_of_its_own(make_harness, store):
    router = Router(make_harness)
    router.harness.serve(PROMPT)
    router.wait_for(CPU_LOCAL=8)
    poll, is_held, may_poll = _node_contents.NodeContents.poll, threading.Event(), threading.Event()

    def held(*arguments):
        is_held.set()
        assert may_poll.wait(60)
        return poll(*arguments)

    with mock.patch.object(_node_contents.NodeContents, "poll", held):
        assert is_held.wait(60)
        store.namespace(router.namespace).blocks().remove_many(router.keys(PROMPT)[3:])
        keys = [b"%1000d" % number for number in range(1000)]
        for _ in range(10):
            store.put_many(keys, [b"x"] * len(keys))
            store.remove_many(keys)
        may_poll.set()
    router.wait_for(CPU_LOCAL=3)
    assert store.stats()["event_gaps"] == 1


def test_a_full_table_drops_the_deepest_blocks_and_keeps_their_records(
    make_harness, store, monkeypatch
):
    Router(make_harness).harness.serve(PROMPT)
    wait_for_records(store, 1)
    before = records(store)
    monkeypatch.setattr(_block_tracker, "_MAX_BLOCKS", 5)
    router = Router(make_harness)
    router.wait_for(CPU_LOCAL=5)
    assert [event.token_ids for event in router.stored] == [list(PROMPT[:80])]
    assert records(store) == before


def test_a_late_subscriber_gets_heartbeats_and_on_request_all_blocks(make_harness):
    router = Router(make_harness)
    assert eventually(lambda: router.empty_batches >= 2)
    router = Router(make_harness, settings={"republish_interval": 0.2})
    router.harness.serve(PROMPT)
    router.wait_for(CPU_LOCAL=8)
    router._blocks = frozenset()
    router.wait_for(CPU_LOCAL=8)


@pytest.mark.every_version
def test_blocks_are_republished_after_a_reset_until_the_weights_change(make_harness):
    router = Router(make_harness)
    router.harness.serve(PROMPT, 40)
    router.wait_for(CPU_LOCAL=10)
    assert router.harness.scheduler.reset_prefix_cache()
    router.harness.run(until=lambda: not router.counts()["GPU_None"])
    router.wait_for(CPU_LOCAL=10)
    router.harness.model_executor.collective_rpc("reload_weights", args=(1,))
    router.harness.serve(range(200, 240))
    router.wait_for(CPU_LOCAL=2)


def test_events_distinguish_blocks_on_disk_and_on_other_nodes(make_harness, folder):
    (folder / "token").write_text("a token")
    with Cluster(folder) as cluster:
        cluster.start(2, "--token-file", folder / "token", disk="16MiB")
        addresses = [*(node.address for node in cluster.nodes), f"tcp://{cluster.nodes[0].listen}"]
        near, far, over_tcp = (
            Router(make_harness, settings={"address": address, "token_file": str(folder / "token")})
            for address in addresses
        )
        near.harness.serve(PROMPT)
        near.wait_for(CPU_LOCAL=8, STORAGE_LOCAL=8)
        assert far.harness.serve(PROMPT) == 128
        far.wait_for(CPU_REMOTE=8)
        over_tcp.wait_for(CPU_REMOTE=8)
        assert {event.ownership for event in near.stored} == {None}
        assert {event.ownership for event in far.stored if event.medium == "CPU"} == {"tiffin"}
        blocks = cluster.stores[0].namespace(near.namespace).blocks()
        assert all(blocks.demote(near.keys(PROMPT)[5:]))
        near.wait_for(CPU_LOCAL=5, STORAGE_LOCAL=8)
        far.wait_for(CPU_REMOTE=5, STORAGE_REMOTE=3)
        over_tcp.wait_for(CPU_REMOTE=5, STORAGE_REMOTE=3)


def test_events_describe_blocks_that_another_shape_of_engine_stored(make_harness, store):
    make_harness(tp=2, stages=["a", "b"]).serve(PROMPT)
    router = Router(make_harness, block=32)
    assert router.harness.serve(PROMPT) == 128
    router.wait_for(CPU_LOCAL=4)
    assert {event.block_size for event in router.stored} == {32}
    store.namespace(router.harness.sent_metadata[-1].namespace).invalidate()
    router.wait_for()
