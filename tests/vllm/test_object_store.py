"""Tests the connector on nodes that share only a bucket. The harness verifies all KV."""

import threading

import pytest

from bucket_nodes import BucketNodes, stat
from buckets import Proxy, Server
from processes import eventually

PROMPT = range(1, 134)


@pytest.fixture
def nodes(folder):
    with (
        Server(folder) as server,
        Proxy(server) as proxy,
        BucketNodes(folder, server.new_bucket(), proxy) as started,
    ):
        yield started


def test_an_engine_of_another_shape_loads_from_the_bucket_unless_it_hangs(make_harness, nodes):
    old = nodes.start()
    writer = make_harness(tp=2, stages=[["a"], ["b"]], settings={"address": old.address})
    other_prompt = range(2, 135)
    assert writer.serve(PROMPT) == writer.serve(other_prompt) == 0
    assert writer.serve(other_prompt) == 128
    old.stop()

    new = nodes.start()
    assert eventually(lambda: stat(new.store, "blocks") and not stat(new.store, "unread_packs"))
    reader = make_harness(block=32, settings={"address": new.address})
    released = threading.Event()
    nodes.proxy.fault = lambda request: request.kind == "read" and not released.wait(60)
    # While a request waits for the bucket, it has no blocks, and others overtake it.
    free_blocks, waiting = reader.free_blocks, reader.add(PROMPT)
    reader.run(until=lambda: nodes.proxy.count("read") > 0)
    assert reader.free_blocks == free_blocks
    overtaking = reader.add(range(500, 520))
    reader.run(until=overtaking.request.is_finished)
    released.set()
    reader.run()
    assert waiting.reused == 128

    # An engine that knows its prefill rate stops waiting when a prefill would have ended.
    prefill_rate = reader.scheduler_connector._lookups.prefill_rate
    assert prefill_rate.tokens_per_second == 0
    reader.serve(range(600, 1000))
    assert prefill_rate.tokens_per_second > 0
    released.clear()
    assert reader.serve(other_prompt) == 0
    assert not reader.invalid_blocks
    released.set()
