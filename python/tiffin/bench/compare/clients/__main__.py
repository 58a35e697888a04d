"""`python -m clients KIND DESCRIPTOR...`: a client on each descriptor, which takes its orders."""

import importlib
import os
import sys
import time
from multiprocessing.connection import Connection

from . import limits, ours, peers
from .work import Client

_KINDS: dict[str, type[Client]] = {
    "copy": limits.Copy,
    "socket": limits.Socket,
    "tiffin": ours.Tiffin,
    "mooncake": peers.Mooncake,
    "redis": peers.Redis,
    "connector": peers.LmcacheConnector,
    "lmcache": peers.LmcacheServer,
}


def _serve(kind: type[Client], orders: Connection) -> None:
    """The first order has the settings. Each other names a method, and gets its times back."""
    client = kind(**orders.recv())
    try:
        while True:
            step, arguments = orders.recv()
            started = time.monotonic()
            result = getattr(client, step)(*arguments)
            orders.send((started, time.monotonic(), result))
    except EOFError:
        pass
    finally:
        client.release()


def main() -> None:
    kind, descriptors = _KINDS[sys.argv[1]], [int(word) for word in sys.argv[2:]]
    for name in kind.heavy_imports:
        importlib.import_module(name)
    for own in descriptors:
        if os.fork() == 0:
            for other in set(descriptors) - {own}:
                os.close(other)
            _serve(kind, Connection(own))
            os._exit(0)
    for descriptor in descriptors:
        os.close(descriptor)
    for _ in descriptors:
        os.wait()


if __name__ == "__main__":
    main()
