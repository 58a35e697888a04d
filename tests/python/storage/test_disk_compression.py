"""Tests compression on disk with real nodes, and that a value's element size reaches the codec."""

import subprocess

import pytest
import torch

import blocks
import tiffin
from processes import PROGRAM, eventually
from tiffin import kv

MIB = 1 << 20
SIZE = blocks.PAGE_BYTES
NUMBERS = torch.randn(SIZE // 2, generator=torch.Generator().manual_seed(0)).bfloat16()
BYTES = NUMBERS.view(torch.uint8).numpy().tobytes()


def compressed_bytes(store):
    store.flush()
    return store.stats()["disk_compressed_bytes"]


@pytest.fixture
def size_on_disk(folder):
    with tiffin.open("1MiB", folder / "sizes", "1MiB", disk_compression=True) as store:

        def measure(*values):
            store.invalidate()
            assert all(store.put_many(map(str, range(len(values))), values))
            assert eventually(lambda: store.stats()["objects"] == len(values))
            return compressed_bytes(store)

        yield measure


def test_a_put_passes_the_item_size_of_its_largest_buffer(size_on_disk):
    expected = size_on_disk(NUMBERS)
    assert 0 < expected < 0.7 * SIZE
    assert size_on_disk(BYTES) == 0  # As single bytes, they would take as many pages as before.
    assert size_on_disk(memoryview(BYTES).cast("H")) == expected
    assert size_on_disk(NUMBERS.repeat_interleave(2)[::2]) == expected
    assert size_on_disk(b"small", NUMBERS.chunk(2), torch.arange(8)) == expected
    doubles = NUMBERS.view(torch.float64)
    assert size_on_disk(doubles.view(torch.complex128).numpy()) == size_on_disk(doubles) > expected


def test_the_element_size_survives_replication_a_pull_a_restart_and_a_drain(cluster, size_on_disk):
    expected = size_on_disk(NUMBERS)
    plain = cluster.add("--liveness", 60, disk="8MiB")
    plain.put("restored", NUMBERS)
    cluster.nodes[0].stop()
    cluster.nodes[0].start()
    compressing = cluster.add("--liveness", 60, "--disk-compression", disk="8MiB")
    cluster.wait_until_healthy()

    plain.put("replicated", NUMBERS, replicas=2)
    assert compressed_bytes(compressing) == expected

    prompt, page = blocks.prompt(1, 1), bytearray(SIZE)
    plain.blocks().put(prompt.keys()[0], NUMBERS)
    plan = kv.Plan.for_load(prompt, [[0]], lease=kv.Cache(compressing).lease(prompt))
    pages = kv.Pages(blocks.LAYOUT, [[memoryview(page).cast("B", [1, SIZE])]], shared=True)
    assert not kv.Cache(compressing).load_plan(plan, pages).failed_pages
    assert compressed_bytes(compressing) == 2 * expected

    subprocess.run([PROGRAM, "drain", "--socket", cluster.nodes[0].address], check=True)
    assert compressed_bytes(compressing) == 3 * expected
    assert compressing.demote(["restored"]) == [True]
    assert plain.get("restored") == BYTES


def test_values_up_to_64_mib_are_compressed_through_bounded_buffers(folder):
    """Two of the values need more than the drive's buffers, so one waits for the other."""
    limit = BYTES * (64 * MIB // SIZE)
    values = {"first": limit, "second": limit[::-1], "too large": limit + b"!"}
    with tiffin.open("256MiB", folder, "200MiB", disk_compression=True, timeout=60) as store:
        store.put_many(values, values.values())
        assert all(store.demote(values))
        assert store.stats()["disk_uncompressed_bytes"] == 128 * MIB
        assert all(map(bytes.__eq__, store.get_many(values), values.values()))
