"""`python -m clients MODULE:CLASS DESCRIPTOR...` runs one client process for each descriptor."""

import importlib
import os
import sys
import time
from multiprocessing.connection import Connection

from .work import Client


def _serve(client_class: type[Client], commands: Connection) -> None:
    """Run commands from the parent process until it closes the pipe.

    The first message holds the client's settings. Each later message names a method, and is
    answered with the call's start time, end time and result.
    """
    client = client_class(**commands.recv())
    try:
        while True:
            step, arguments = commands.recv()
            started = time.monotonic()
            result = getattr(client, step)(*arguments)
            commands.send((started, time.monotonic(), result))
    except EOFError:
        pass
    finally:
        client.release()


def main() -> None:
    module, _, class_name = sys.argv[1].partition(":")
    client_class = getattr(importlib.import_module(module), class_name)
    descriptors = [int(argument) for argument in sys.argv[2:]]
    for name in client_class.heavy_imports:
        importlib.import_module(name)
    for own in descriptors:
        if os.fork() == 0:
            for other in set(descriptors) - {own}:
                os.close(other)
            _serve(client_class, Connection(own))
            os._exit(0)
    for descriptor in descriptors:
        os.close(descriptor)
    for _ in descriptors:
        os.wait()


if __name__ == "__main__":
    main()
