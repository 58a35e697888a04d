"""What routers are told of the store's blocks."""

from unittest import mock

import pytest
from vllm.config import KVEventsConfig
from vllm.distributed.kv_events import AllBlocksCleared, BlockRemoved, BlockStored

import tiffin
from clusters import Cluster

PROMPT = range(1, 134)


class Router:
    """Like llm-d's, it drops blocks whose parent it lacks, and forgets everything when told to."""

    def __init__(self, make_rig, **options):
        events = KVEventsConfig(enable_kv_cache_events=True, publisher="null")
        self.rig = make_rig(enable_prefix_caching=True, kv_events_config=events, **options)
        self.rig.scheduler.kv_event_publisher = mock.Mock(publish=self._hear)
        self.stored = []
        self._blocks = set()

    def count(self, medium, locality):
        return sum(block[1:] == (medium, locality) for block in self._blocks)

    def wait_for(self, **counts):
        """By medium and locality, as in `CPU_LOCAL=8`."""

        def held():
            places = {block[1:] for block in self._blocks if block[1] != "GPU"}
            return {"_".join(place): self.count(*place) for place in places}

        self.rig.run(until=lambda: held() == counts)

    def _hear(self, batch):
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
def test_stored_and_removed_blocks_are_announced_as_vllm_names_them(make_rig, store, lookahead):
    router = Router(make_rig, lookahead=lookahead)
    router.rig.serve(PROMPT, cache_salt="tenant")
    router.wait_for(CPU_LOCAL=8)
    engines, ours = router.stored
    assert isinstance(ours, BlockStored)
    ours.medium, ours.locality = "GPU", engines.locality
    assert ours == engines
    store.namespace(router.rig.orders[-1].namespace).invalidate()
    router.wait_for()


@pytest.mark.every_version
def test_they_are_announced_again_after_a_reset_until_the_weights_change(make_rig):
    router = Router(make_rig)
    router.rig.serve(PROMPT, 40)
    router.wait_for(CPU_LOCAL=10)
    assert router.rig.scheduler.reset_prefix_cache()
    router.rig.run(until=lambda: not router.count("GPU", None))
    router.wait_for(CPU_LOCAL=10)
    router.rig.model_executor.collective_rpc("reload_weights", args=(1,))
    router.rig.serve(range(200, 240))
    router.wait_for(CPU_LOCAL=2)


def test_blocks_on_disk_and_on_other_nodes_are_announced_as_such(make_rig, folder):
    (folder / "token").write_text("a token")
    with Cluster(folder) as cluster:
        cluster.start(2, "--token-file", folder / "token", disk="16MiB")
        near, far = (
            Router(
                make_rig, settings={"address": node.address, "token_file": str(folder / "token")}
            )
            for node in cluster.nodes
        )
        served = near.rig.add(PROMPT)
        keys = near.rig.side.track(served.request).keys.result(60).prompt(served.request).keys()
        near.wait_for(CPU_LOCAL=8)
        assert far.rig.serve(PROMPT) == 128
        far.wait_for(CPU_REMOTE=8)
        with tiffin.connect(cluster.nodes[0].address, timeout=60) as store:
            assert all(store.namespace(near.rig.orders[-1].namespace).blocks().demote(keys[5:]))
        near.wait_for(CPU_LOCAL=5, STORAGE_LOCAL=3)
        far.wait_for(CPU_REMOTE=5, STORAGE_REMOTE=3)
