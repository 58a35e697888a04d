"""Helpers that start and inspect clients of the Mooncake drop-in."""

import contextlib
import ctypes

import tiffin
from mooncake.store import MooncakeDistributedStore, ReplicateConfig
from processes import python_process
from tiffin_mooncake.security import Security

MIB = 1 << 20


def address_of(buffer):
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))


def config(**fields):
    result = ReplicateConfig()
    for name, value in fields.items():
        setattr(result, name, value)
    return result


@contextlib.contextmanager
def client(master, segment=8 * MIB, protocol="tcp", host="127.0.0.1", **options):
    store = MooncakeDistributedStore()
    assert (
        store.setup(host, "P2PHANDSHAKE", segment, 16 * MIB, protocol, "", master, **options) == 0
    )
    try:
        yield store
    finally:
        store.close()


def memory_server(master, segment=8 * MIB):
    """Start a process that contributes a memory segment. Its `first_line` is the segment's name."""
    script = """
        from mooncake_clients import client
        with client(sys.argv[1], int(sys.argv[2])) as store:
            print(store.get_hostname(), flush=True)
            sys.stdin.read()
    """
    return python_process(script, master, segment)


def replica_addresses(store, key):
    """Return the network addresses of the nodes that have `key` in memory."""
    return [
        copy.get_memory_descriptor().buffer_descriptor.transport_endpoint
        for copy in store.get_replica_desc(key)
    ]


def replica_stats(store, key):
    with tiffin.connect(
        f"tcp://{replica_addresses(store, key)[0]}", token=Security.of_cluster().token
    ) as node:
        return node.stats()
