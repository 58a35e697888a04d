"""Tests plans that carry a lease's locations, while the nodes on their path fail."""

import pickle
import random
import subprocess
from unittest import mock

import blocks
import tiffin
from clusters import free_port
from gpus import noise, view_on_gpu
from processes import eventually
from tiffin import kv

COUNT = 32
PROMPT = blocks.prompt(1, COUNT)
KV_BYTES = COUNT * blocks.PAGE_BYTES


def plan_under(lease):
    assert lease.tokens == len(PROMPT)
    return pickle.loads(pickle.dumps(kv.Plan.for_load(PROMPT, [range(COUNT)], lease=lease)))


def load(store, plan, shared, timeout=None):
    """Runs the plan as one rank, and returns whether it loaded all blocks or none."""
    memory = bytearray(KV_BYTES)
    tensor = memoryview(memory).cast("B", [COUNT, blocks.PAGE_BYTES])
    pages = kv.Pages(blocks.LAYOUT, [[tensor]], shared=shared)
    failed = kv.Cache(store).load_plan(plan, pages, leased=True, timeout=timeout).failed_pages
    assert memory == (bytes(KV_BYTES) if failed else random.Random(1).randbytes(KV_BYTES))
    return not failed


def test_ranks_on_gpus_share_one_transfer(cluster):
    writer, reader = cluster.start(2, "--liveness", 60)
    blocks.save(writer, 1, COUNT)
    lease = kv.Cache(reader).lease(PROMPT)
    for _ in range(2):
        tensor = noise(COUNT, blocks.PAGE_BYTES)
        pages = kv.Pages(blocks.LAYOUT, [[view_on_gpu(tensor)]])
        assert kv.Cache(reader).load_plan(plan_under(lease), pages) == ([], KV_BYTES)
        assert tensor.cpu().numpy().tobytes() == random.Random(1).randbytes(KV_BYTES)
    assert writer.stats()["sent_bytes"] == KV_BYTES


def test_a_rank_whose_node_hangs_reads_from_the_replica(cluster):
    writer, reader = cluster.start(2, "--liveness", 60)
    blocks.save(writer, 1, COUNT)
    lease = kv.Cache(reader).lease(PROMPT)
    cluster.nodes[1].pause()
    assert load(reader, plan_under(lease), shared=False)
    assert load(reader, plan_under(lease), shared=True, timeout=4)
    assert writer.stats()["sent_bytes"] == 2 * KV_BYTES


def test_a_plan_fails_over_to_a_replica_that_it_does_not_name(cluster):
    writer, _ = cluster.start(2, "--liveness", 60)
    blocks.save(writer, 1, COUNT, replicas=2)
    reader = cluster.add("--liveness", 60)
    cluster.wait_until_healthy()
    lease = kv.Cache(reader).lease(PROMPT)
    leased_keys = cluster.counts("leased_keys")
    cluster.nodes[leased_keys.index(max(leased_keys))].kill()
    assert load(reader, plan_under(lease), shared=False)
    assert load(reader, plan_under(lease), shared=True)
    assert kv.Cache(reader).lease(PROMPT).tokens == len(PROMPT)


def test_an_old_plan_reads_nothing_from_a_node_that_missed_an_invalidation(cluster):
    reader = cluster.add()
    # The writer reaches etcd through a gateway, so that it can be cut off from etcd alone.
    gateway_address, etcd_address = f"127.0.0.1:{free_port()}", cluster.etcd.url.split("//")[1]
    flags = [f"--endpoints={etcd_address}", f"--listen-addr={gateway_address}"]
    with subprocess.Popen(["etcd", "gateway", "start", *flags], stderr=subprocess.DEVNULL) as gate:
        try:
            with mock.patch.object(cluster.etcd, "url", f"http://{gateway_address}"):
                writer = cluster.add()
            cluster.wait_until_healthy()
            blocks.save(writer, 1, COUNT)
            plan = plan_under(kv.Cache(reader).lease(PROMPT))
            assert load(reader, plan, shared=False)
        finally:
            gate.kill()
    assert eventually(lambda: len(reader.nodes()) == 1)
    cluster.add()
    reader.invalidate()
    # The writer still sends these blocks to a client of its own.
    with tiffin.connect(f"tcp://{cluster.nodes[1].listen}", timeout=30) as own_client:
        assert blocks.load(own_client, 1, COUNT) == COUNT
    assert [load(reader, plan, shared) for shared in (False, True)] == [False, False]
