"""Replays TorchSpec's calls to Mooncake Store, with its older deferred and newer forced removal."""

import contextlib
import ctypes
import os
import shutil
import signal
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from clusters import free_port
from masters import OURS, listens
from mooncake.store import MooncakeDistributedStore, ReplicateConfig
from mooncake_clients import MIB, memory_server
from processes import eventually, python_process

LEASE_MS = 500
SAMPLES = 12
HIDDEN = 64


@contextlib.contextmanager
def launched_master():
    program = shutil.which("mooncake_master", path=f"{OURS}:{os.environ['PATH']}")
    port, http_port = free_port(), free_port()
    command = [program, f"--port={port}", f"--http_metadata_server_port={http_port}"]
    command += ["--http_metadata_server_host=127.0.0.1", "--enable_http_metadata_server=true"]
    command += [f"--default_kv_lease_ttl={LEASE_MS}", f"--metrics_port={free_port()}"]
    command += ["--rpc_address=127.0.0.1", "--metrics_host=127.0.0.1"]
    with subprocess.Popen(command, start_new_session=True) as process:
        try:
            assert eventually(lambda: listens(port))
            for each in (port, http_port):
                socket.create_connection(("127.0.0.1", each), timeout=5).close()
            yield f"127.0.0.1:{port}", f"http://127.0.0.1:{http_port}/metadata"
        finally:
            os.killpg(process.pid, signal.SIGTERM)
    assert process.returncode == 0


def set_up(master, metadata, segment):
    store = MooncakeDistributedStore()
    assert 0 == store.setup(  # noqa: SIM300
        local_hostname="127.0.0.1",
        metadata_server=metadata,
        global_segment_size=segment,
        local_buffer_size=8 * MIB,
        protocol="tcp",
        rdma_devices="",
        master_server_addr=master,
    )
    assert all(hasattr(store, name) for name in ("register_buffer", "close", "batch_remove"))
    assert "force" in store.batch_remove.__doc__
    return store


def sample(number):
    torch.manual_seed(number)
    length = 100 + number
    return {
        f"{number}_hs": torch.randn(length, 3 * HIDDEN).bfloat16(),
        f"{number}_ids": torch.randint(50_000, (length,)),
        f"{number}_lhs": torch.randn(length, HIDDEN).bfloat16(),
    }


def produce(master, metadata, forced):
    store = set_up(master, metadata, 2 * MIB if forced else 8 * MIB)
    buffer = torch.zeros(MIB, dtype=torch.uint8)
    assert store.register_buffer(buffer.data_ptr(), MIB) == 0
    assert store.batch_put_from(["_warmup_0"], [buffer.data_ptr()], [4096]) == [0]
    assert store.remove("_warmup_0") == 0
    options = {}
    if forced:
        assert hasattr(ReplicateConfig(), "with_hard_pin")
        options["config"] = ReplicateConfig()
        options["config"].with_hard_pin = True

    def put(number):
        tensors, starts, end = sample(number), [], 0
        for tensor in tensors.values():
            starts.append(buffer.data_ptr() + end)
            buffer[end : (end := end + tensor.nbytes)] = tensor.view(torch.uint8).flatten()
        sizes = [tensor.nbytes for tensor in tensors.values()]
        return store.batch_put_from(list(tensors), starts, sizes, **options)

    with ThreadPoolExecutor(1) as thread:
        assert list(thread.map(put, range(SAMPLES))) == [[0, 0, 0]] * SAMPLES
    # Only hard pins keep the samples through this.
    for number in range(64 if forced else 0):
        assert store.put_from(f"other-{number}", buffer.data_ptr(), 100_000) == 0
    return store


@pytest.mark.parametrize("forced", [False, True], ids=["deferred removal", "forced removal"])
def test_samples_reach_the_trainer_and_are_removed(forced):
    producer = """
        from python.samples import test_torchspec
        store = test_torchspec.produce(sys.argv[1], sys.argv[2], sys.argv[3] == "True")
        print("done", flush=True)
        sys.stdin.read()
    """
    with launched_master() as addresses, python_process(producer, *addresses, forced):
        store, all_keys = set_up(*addresses, 0), []
        for number in range(SAMPLES):
            tensors = sample(number)
            keys = list(tensors)
            assert store.batch_is_exist(keys) == [1, 1, 1]
            # TorchSpec keeps the addresses, and drops the handles.
            places = [(handle.ptr(), handle.size()) for handle in store.batch_get_buffer(keys)]
            if forced:
                assert store.batch_remove(keys, force=True) == [0, 0, 0]
            for (start, size), tensor in zip(places, tensors.values(), strict=True):
                memory = (ctypes.c_byte * size).from_address(start)
                assert torch.equal(torch.frombuffer(memory, dtype=tensor.dtype), tensor.flatten())
            all_keys += keys
        if not forced:
            time.sleep(LEASE_MS / 1000 + 0.5)
        assert {store.remove(key) for key in all_keys} == {-704 if forced else 0}
        assert store.batch_get_buffer(all_keys) == [None] * len(all_keys)
        assert store.close() == 0


def test_a_sample_that_finds_no_space_can_be_rolled_back():
    with launched_master() as addresses, memory_server(addresses[0], MIB):
        store, buffer = set_up(*addresses, 0), torch.zeros(MIB, dtype=torch.uint8)
        pinned, keys = ReplicateConfig(), ["0_hs", "0_ids", "0_lhs"]
        pinned.with_hard_pin = True
        put = (keys, [buffer.data_ptr()] * 3, [700_000, 1000, 700_000])
        assert store.batch_put_from(*put, config=pinned) == [0, 0, -200]
        assert store.batch_remove(keys, force=True) == [0, 0, -704]
        assert store.put_from("all the room", buffer.data_ptr(), MIB) == 0
        store.close()
