"""The network's limit: another process sends its memory over TCP, with no framing or checksum."""

import contextlib
import multiprocessing
import socket
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

from tiffin.bench.bandwidth import MIB, Memory


def _move(links: list[socket.socket], memory: memoryview, sending: bool) -> None:
    share = len(memory) // len(links)

    def move_share(number: int) -> None:
        link = links[number]
        for start in range(number * share, (number + 1) * share, MIB):
            part = memory[start : min(start + MIB, (number + 1) * share)]
            if sending:
                link.sendall(part)
            else:
                link.recv_into(part, len(part), socket.MSG_WAITALL)

    with ThreadPoolExecutor(len(links)) as pool:
        list(pool.map(move_share, range(len(links))))


def _serve(links: list[socket.socket], size: int) -> None:
    own = Memory(size).target
    _move(links, own, sending=False)
    while links[0].recv(1):
        _move(links, own, sending=True)


@contextlib.contextmanager
def plain_reader(memory: Memory, streams: int) -> Iterator[Callable[[], None]]:
    """Yield a function that reads the other process's copy of `memory.source` into the target."""
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        address = listener.getsockname()
        ours = [stack.enter_context(socket.create_connection(address)) for _ in range(streams)]
        theirs = [stack.enter_context(listener.accept()[0]) for _ in range(streams)]
        sender = multiprocessing.get_context("spawn").Process(
            target=_serve, args=(theirs, memory.size)
        )
        sender.start()
        stack.callback(sender.join)
        stack.callback(sender.kill)
        for link in theirs:
            link.close()
        _move(ours, memory.source, sending=True)

        def read() -> None:
            ours[0].sendall(b"?")
            _move(ours, memory.target, sending=False)

        yield read
