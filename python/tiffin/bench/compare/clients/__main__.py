"""`python -m clients MODULE:CLASS DESCRIPTOR...` runs one client process for each descriptor."""

import importlib
import os
import sys
import time
from multiprocessing.connection import Connection

from .work import Client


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
    module, _, class_name = sys.argv[1].partition(":")
    kind = getattr(importlib.import_module(module), class_name)
    descriptors = [int(word) for word in sys.argv[2:]]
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
