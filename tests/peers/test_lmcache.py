"""Tests the native L2 adapter under LMCache's own benchmark, factory and storage manager."""

import contextlib
import dataclasses
import json
import os
import select
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from lmcache.cli.commands.bench.l2_adapter_bench.data import make_memory_objects, make_object_keys
from lmcache.v1.distributed.api import GroupedObjectKeys, MemoryLayoutDesc, PrefetchTaskSpec
from lmcache.v1.distributed.config import parse_args
from lmcache.v1.distributed.l2_adapters import create_l2_adapter
from lmcache.v1.distributed.l2_adapters.plugin_l2_adapter import PluginL2AdapterConfig
from lmcache.v1.distributed.storage_manager import StorageManager, l1_owners_of

import tiffin
from processes import Node, eventually

SIZE = 64 << 10
KEYS = make_object_keys(4)


def spec_for(node, **settings):
    return {
        "type": "plugin",
        "module_path": "tiffin.lmcache",
        "class_name": "TiffinL2Adapter",
        "adapter_params": {"address": node.address, "namespace": "lmcache", **settings},
    }


def chunks(count, size=SIZE):
    objects = make_memory_objects(torch.empty(count * size, dtype=torch.uint8), count, size, 0)
    for one in objects:
        one.raw_data.random_(0, 256)
    return objects


def contents(objects):
    return [bytes(one.byte_array) for one in objects]


class Driver:
    """Submits a task, and collects its result when the eventfd fires, as LMCache does."""

    def __init__(self, adapter):
        self.adapter = adapter

    def store(self, keys, objects):
        task = self.adapter.submit_store_task(keys, objects)
        self._wait(self.adapter.get_store_event_fd())
        return self.adapter.pop_completed_store_tasks()[task]

    def lock(self, keys):
        task = self.adapter.submit_lookup_and_lock_task(keys, {})
        self._wait(self.adapter.get_lookup_and_lock_event_fd())
        return self._bits(self.adapter.query_lookup_and_lock_result, task, len(keys))

    def load(self, keys, objects=None):
        task = self.adapter.submit_load_task(keys, objects or chunks(len(keys)))
        self._wait(self.adapter.get_load_event_fd())
        return self._bits(self.adapter.query_load_result, task, len(keys))

    def used_bytes(self):
        return self.adapter.get_usage().total_bytes_used

    def _wait(self, descriptor):
        poll = select.poll()
        poll.register(descriptor, select.POLLIN)
        assert poll.poll(30_000)
        assert os.eventfd_read(descriptor) == 1

    def _bits(self, query, task, count):
        bitmap = query(task)
        assert query(task) is None
        return [int(bitmap.test(at)) for at in range(count)]


@pytest.fixture
def connect(node):
    def connect(**settings):
        adapter = create_l2_adapter(PluginL2AdapterConfig.from_dict(spec_for(node, **settings)))
        stack.callback(adapter.close)
        return Driver(adapter)

    with contextlib.ExitStack() as stack:
        yield connect


def flood(node):
    with tiffin.connect(node.address) as store:
        for key in range(160):
            store.put(str(key), bytes(1 << 20))


def run_bench(node):
    """The benchmark's last round uses the keys 32 to 47."""
    command = [Path(sys.executable).with_name("lmcache"), "bench", "l2", "--no-skip-verify"]
    command += ["--l2-adapter", json.dumps(spec_for(node)), "--lookup-max-hit-rate", "0.5"]
    command += ["--num-keys", "8", "--in-flight", "2", "--rounds", "2", "--data-size-kb", "64"]
    return subprocess.run(command, capture_output=True, text=True)


def test_lmcaches_benchmark_verifies_what_it_loads(node):
    done = run_bench(node)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "All 16 keys data verified OK" in done.stdout
    rows = [line.split() for line in done.stdout.splitlines()]
    assert [row[-1] for row in rows if row[:2] == ["Total", "success:"]] == ["32", "16", "32"]
    with tiffin.connect(node.address) as store:
        assert store.stats()["objects"] == 48


def test_lmcaches_benchmark_would_notice_one_wrong_byte(node, connect):
    (wrong,) = chunks(1)
    wrong.raw_data.fill_(0)[-1] = 1
    # The first writer of a key wins, so the benchmark gets this back in place of its zeros.
    assert connect().store(make_object_keys(1, key_offset=32), [wrong]).is_successful()
    done = run_bench(node)
    assert done.returncode == 1
    assert "1/16 keys have data mismatches" in done.stdout


@pytest.mark.parametrize("extra", [{}, {"serde": {"type": "fp8"}}], ids=["plain", "fp8"])
def test_a_new_storage_manager_prefetches_what_the_last_one_wrote(node, extra):
    def started():
        flags = ["--l1-size-gb", "0.02", "--no-l1-use-lazy", "--eviction-policy", "LRU"]
        flags += ["--l2-adapter", json.dumps(spec_for(node) | extra)]
        return contextlib.closing(StorageManager(parse_args(flags)))

    layout = MemoryLayoutDesc([torch.Size([2, 3, 16, 64])], [torch.bfloat16])
    values = torch.randint(-8, 8, (3, 2, 3, 16, 64)).bfloat16()  # Exact in fp8 too.
    with started() as manager, tiffin.connect(node.address) as store:
        objects = manager.reserve_write(KEYS[:3], layout)
        for key, value in zip(KEYS, values, strict=False):
            objects[key].tensor.copy_(value)
        manager.finish_write(KEYS[:3], l1_owners_of(objects))
        assert eventually(lambda: store.stats()["objects"] == 3)

    with started() as manager:
        task = manager.submit_prefetch_task(PrefetchTaskSpec([GroupedObjectKeys(KEYS, 0, layout)]))
        assert manager.wait_prefetch_status(task, 30)
        result = manager.query_prefetch_status(task)
        assert result.l2_hit_count == 3
        with manager.read_prefetched_results(KEYS[:3], result.l1_owners) as loaded:
            assert torch.equal(torch.stack([one.tensor for one in loaded]), values)
        manager.finish_read_prefetched(KEYS[:3], l1_owners=result.l1_owners)
        ((_, adapter),) = manager.l2_adapters()
        assert eventually(lambda: adapter.report_status()["locked_keys"] == 0)


def test_another_server_loads_the_hits_and_leaves_the_misses_alone(connect):
    writer, reader = connect(), connect()
    stored, buffers = chunks(2), chunks(4)
    result = writer.store(KEYS[::2], stored)
    assert (result.is_successful(), result.bytes_transferred()) == (True, 2 * SIZE)

    expected = contents([stored[0], buffers[1], stored[1], buffers[3]])
    assert reader.lock(KEYS) == reader.load(KEYS, buffers) == [1, 0, 1, 0]
    assert contents(buffers) == expected


def test_a_node_on_the_network_serves_those_with_its_token(connect, folder):
    token = folder / "token"
    token.write_text("a token of some length")
    flags = ["--memory", "64MiB", "--listen", "127.0.0.1:0", "--token-file", token]
    with Node(folder / "remote", *flags) as node, tiffin.connect(node.address) as local:
        address = "tcp://" + local.stats()["network_address"]
        server, stored, buffers = (
            connect(address=address, token_file=str(token)),
            chunks(3),
            chunks(4),
        )
        assert server.store(KEYS[:3], stored).is_successful()
        assert server.lock(KEYS) == server.load(KEYS, buffers) == [1, 1, 1, 0]
        assert contents(buffers[:3]) == contents(stored)
        assert connect(address=address).lock(KEYS) == [0] * 4


def test_a_second_store_moves_and_counts_nothing(connect):
    server = connect(capacity="1MiB")
    server.store(KEYS, chunks(4))
    again = server.store(KEYS, chunks(4))
    assert (again.is_successful(), again.bytes_transferred()) == (True, 0)
    assert server.adapter.get_usage().usage_fraction == 0.25


def test_every_part_of_a_key_counts(connect, node):
    server = connect()
    changes = {
        "chunk_hash": b"other",
        "model_name": "other",
        "kv_rank": 1,
        "object_group_id": 1,
        "cache_salt": "other",
    }
    keys = [KEYS[0], *(dataclasses.replace(KEYS[0], **{name: changes[name]}) for name in changes)]
    keys += [dataclasses.replace(KEYS[0], model_name="ab", cache_salt="c")]
    keys += [dataclasses.replace(KEYS[0], model_name="a", cache_salt="bc")]
    stored, buffers = chunks(8), chunks(8)
    server.store(keys, stored)
    assert server.load(keys, buffers) == [1] * 8
    assert contents(buffers) == contents(stored)
    assert connect(namespace="other").lock(keys) == [0] * 8
    assert tiffin.connect(node.address).forget("other") == 1
    assert server.lock(keys) == [1, 1, 1, 1, 1, 0, 1, 1]


@pytest.mark.parametrize("size", [SIZE - 1, SIZE + 1])
def test_a_value_of_another_size_is_a_miss(connect, size):
    server = connect()
    server.store(KEYS[:2], chunks(2))
    assert server.load(KEYS[:2], chunks(1, size) + chunks(1)) == [0, 1]


def test_a_key_stays_until_each_of_its_locks_has_ended(connect, node):
    server, other = connect(), connect()
    server.store(KEYS, chunks(4))
    assert server.lock(KEYS[:2]) == server.lock(KEYS[:2]) == [1, 1]
    for _ in range(2):
        flood(node)
        server.adapter.delete(KEYS)
        other.adapter.delete(KEYS)
        assert server.load(KEYS) == [1, 1, 0, 0]
        assert server.used_bytes() == 2 * SIZE
        server.adapter.submit_unlock(KEYS)
    server.adapter.delete(KEYS)
    assert (server.lock(KEYS), server.used_bytes()) == ([0] * 4, 0)


def test_locks_end_when_they_expire_or_their_server_closes(connect):
    server, forgetful, closed = connect(), connect(lease_ttl=0.05), connect()
    server.store(KEYS, chunks(4))
    assert forgetful.lock(KEYS[:2]) == closed.lock(KEYS[2:]) == [1, 1]
    closed.adapter.close()
    assert eventually(lambda: server.adapter.delete(KEYS) or server.used_bytes() == 0)
    assert eventually(lambda: forgetful.adapter.report_status()["locked_keys"] == 0)


def test_the_nodes_evictions_update_lmcaches_usage(connect, node):
    server = connect()
    server.store(KEYS, chunks(4))
    assert server.used_bytes() == 4 * SIZE
    flood(node)
    assert eventually(lambda: server.used_bytes() == 0)


def test_a_touch_counts_as_a_use(connect, node):
    server = connect()
    server.store(KEYS, chunks(4))
    with tiffin.connect(node.address) as store:
        for key in range(160):
            store.put(str(key), bytes(1 << 20))
            server.adapter.submit_touch(KEYS[:1])
            assert eventually(lambda: server.adapter.report_status()["unfinished_tasks"] == 0)
    assert server.lock(KEYS) == [1, 0, 0, 0]


def test_a_killed_node_gives_misses_until_it_is_back(connect, node):
    early = connect()
    early.store(KEYS, chunks(4))
    assert early.lock(KEYS) == [1] * 4
    node.kill()

    late = connect()
    for server in (early, late):
        assert server.load(KEYS) == server.lock(KEYS) == [0] * 4
        assert not server.store(KEYS, chunks(4)).is_successful()
        server.adapter.submit_unlock(KEYS)
        server.adapter.delete(KEYS)
    assert eventually(lambda: not early.adapter.report_status()["is_healthy"])

    node.start()
    assert early.lock(KEYS) == [0] * 4
    assert eventually(lambda: early.used_bytes() == 0)
    stored, buffers = chunks(4), chunks(4)
    assert late.store(KEYS, stored).is_successful()
    assert early.lock(KEYS) == early.load(KEYS, buffers) == [1] * 4
    assert contents(buffers) == contents(stored)
    assert eventually(lambda: early.adapter.report_status()["is_healthy"])


def test_a_stalled_node_blocks_no_caller_and_every_task_ends(connect, node):
    adapter, objects = connect(timeout=600).adapter, chunks(4)
    node.pause()
    tasks = [adapter.submit_store_task(KEYS, objects) for _ in range(4100)]
    adapter.submit_touch(KEYS)
    results = adapter.pop_completed_store_tasks()
    assert list(results) == tasks[4096:]  # The queue was full.

    began = time.monotonic()
    adapter.close()
    assert time.monotonic() - began < 30
    results |= adapter.pop_completed_store_tasks()
    assert sorted(results) == tasks
    assert not any(result.is_successful() for result in results.values())


def test_a_stalled_node_fails_a_task_by_its_timeout(connect, node):
    server = connect(timeout=0.2)
    node.pause()
    assert server.lock(KEYS) == [0] * 4
    assert not server.store(KEYS, chunks(4)).is_successful()


def test_a_malformed_task_fails_alone(connect):
    server = connect()
    assert not server.store(KEYS, chunks(3)).is_successful()
    assert not server.store(KEYS[:1], [None]).is_successful()
    assert server.store(KEYS, chunks(4)).is_successful()
    assert server.load(KEYS, chunks(3)) == [0] * 4
    assert server.lock([]) == []


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"name_space": "x"}, "did you mean 'namespace'"),
        ({"namespace": None}, "set `namespace` in adapter_params"),
        ({"lease_ttl": 0}, "lease_ttl is 0; give 0.001 to 3600"),
        ({"capacity": "much"}, "much"),
    ],
)
def test_a_bad_setting_stops_the_start(connect, settings, message):
    with pytest.raises(tiffin.InvalidArgument, match=message):
        connect(**settings)
