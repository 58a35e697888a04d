"""Tests the KV events that describe the store's blocks to routers."""

from unittest import mock

import pytest
from vllm.config import KVEventsConfig
from vllm.distributed.kv_events import AllBlocksCleared, BlockRemoved, BlockStored

import tiffin
from clusters import Cluster

PROMPT = range(1, 134)


class Router:
    """Like llm-d's router, it drops orphan blocks, and forgets all blocks on `AllBlocksCleared`."""

    def __init__(self, make_harness, **options):
        events = KVEventsConfig(enable_kv_cache_events=True, publisher="null")
        self.harness = make_harness(enable_prefix_caching=True, kv_events_config=events, **options)
        self.harness.scheduler.kv_event_publisher = mock.Mock(publish=self._on_events)
        self.stored = []
        self._blocks = set()

    def count(self, medium, locality):
        return sum(block[1:] == (medium, locality) for block in self._blocks)

    def wait_for(self, **counts):
        """Step until the counts by medium and locality match, as in `CPU_LOCAL=8`."""

        def held():
            places = {block[1:] for block in self._blocks if block[1] != "GPU"}
            return {"_".join(place): self.count(*place) for place in places}

        self.harness.run(until=lambda: held() == counts)

    def _on_events(self, batch):
        for event in batch.events:
            if isinstance(event, AllBlocksCleared):
                self._blocks.clear()
                continue
            blocks = {(name, event.medium, event.locality) for name in event.block_hashes}
            if isinstance(event, BlockRemoved):
                self._blocks -= blocks
            elif event.parent_block_hash in {None, *(name for name, *_ in self._blocks)}:
                self._blocks |= blocks
                self.stored.append(event)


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
def test_blocks_are_republished_after_a_reset_until_the_weights_change(make_harness):
    router = Router(make_harness)
    router.harness.serve(PROMPT, 40)
    router.wait_for(CPU_LOCAL=10)
    assert router.harness.scheduler.reset_prefix_cache()
    router.harness.run(until=lambda: not router.count("GPU", None))
    router.wait_for(CPU_LOCAL=10)
    router.harness.model_executor.collective_rpc("reload_weights", args=(1,))
    router.harness.serve(range(200, 240))
    router.wait_for(CPU_LOCAL=2)


def test_events_distinguish_blocks_on_disk_and_on_other_nodes(make_harness, folder):
    (folder / "token").write_text("a token")
    with Cluster(folder) as cluster:
        cluster.start(2, "--token-file", folder / "token", disk="16MiB")
        near, far = (
            Router(
                make_harness,
                settings={"address": node.address, "token_file": str(folder / "token")},
            )
            for node in cluster.nodes
        )
        served = near.harness.add(PROMPT)
        keys = (
            near.harness.scheduler_connector.track(served.request)
            .keys.result(60)
            .prompt(served.request)
            .keys()
        )
        near.wait_for(CPU_LOCAL=8)
        assert far.harness.serve(PROMPT) == 128
        far.wait_for(CPU_REMOTE=8)
        with tiffin.connect(cluster.nodes[0].address, timeout=60) as store:
            assert all(
                store.namespace(near.harness.sent_metadata[-1].namespace).blocks().demote(keys[5:])
            )
        near.wait_for(CPU_LOCAL=5, STORAGE_LOCAL=3)
        far.wait_for(CPU_REMOTE=5, STORAGE_REMOTE=3)


def test_events_describe_blocks_that_another_shape_of_engine_stored(make_harness, store):
    make_harness(tp=2, stages=["a", "b"]).serve(PROMPT)
    router = Router(make_harness, block=32)
    assert router.harness.serve(PROMPT) == 128
    router.wait_for(CPU_LOCAL=4)
    assert {event.block_size for event in router.stored} == {32}
    store.namespace(router.harness.sent_metadata[-1].namespace).invalidate()
    router.wait_for()
