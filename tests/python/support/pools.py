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


def lender(master, segment=8 * MIB):
    """Start a process that contributes a memory segment. Its `first_line` is the segment's name."""
    script = """
        from pools import client
        with client(sys.argv[1], int(sys.argv[2])) as store:
            print(store.get_hostname(), flush=True)
            sys.stdin.read()
    """
    return python_process(script, master, segment)


def holders(store, key):
    """Return the network addresses of the nodes that have `key` in memory."""
    return [
        copy.get_memory_descriptor().buffer_descriptor.transport_endpoint
        for copy in store.get_replica_desc(key)
    ]


def stats_of_holder(store, key):
    with tiffin.connect(f"tcp://{holders(store, key)[0]}", token=Security.of_pool().token) as node:
        return node.stats()
