"""Clients of the Mooncake drop-in."""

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
    made = ReplicateConfig()
    for name, value in fields.items():
        setattr(made, name, value)
    return made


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
    """A process whose `first_line` is its segment's name."""
    script = """
        from pools import client
        with client(sys.argv[1], int(sys.argv[2])) as store:
            print(store.get_hostname(), flush=True)
            sys.stdin.read()
    """
    return python_process(script, master, segment)


def holders(store, key):
    """The network addresses of the nodes that have it in memory."""
    return [
        copy.get_memory_descriptor().buffer_descriptor.transport_endpoint
        for copy in store.get_replica_desc(key)
    ]


def stats_of_holder(store, key):
    with tiffin.connect(f"tcp://{holders(store, key)[0]}", token=Security.of_pool().token) as node:
        return node.stats()
