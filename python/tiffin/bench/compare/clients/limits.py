"""What the hardware does with the same bytes, and no store."""

import array
import ctypes
import importlib
import os
import socket
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from .work import MIB, Client, address_of, allocate, libc, split


class Copy(Client):
    """To and from other memory, on `threads` threads, with streaming stores or else `memcpy`."""

    def __init__(self, threads: int, streaming: bool) -> None:
        self._threads, self._streaming = threads, streaming
        self._helpers = ThreadPoolExecutor(threads)
        library = ctypes.CDLL(importlib.import_module("tiffin._native").__file__)
        self._stream = library.tiffin_stream_runs
        self._stream.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)

    def allocate_regions(self) -> list[memoryview]:
        self._kept = allocate(self.size)
        return super().allocate_regions()

    def begin(self, turn: int) -> None:
        super().begin(turn)
        # Values are neighbours on both sides, so they are copied as one.
        start, self._run_bytes = address_of(self.regions[0]), min(MIB, self.value_bytes)
        own = list(range(start, start + self.size, self._run_bytes))
        if self.paged:
            blocks = (block for request in self.requests for block in request.blocks)
            own = [page for block in blocks for page in self.pages_of(block)]
        kept = range(address_of(self._kept), address_of(self._kept) + self.size, self._run_bytes)
        share = -(-len(own) // self._threads)
        self._own, self._other = (split(array.array("Q", runs), share) for runs in (own, kept))

    def put(self) -> None:
        self._copy(self._other, self._own)

    def get(self) -> None:
        self._copy(self._own, self._other)

    def _copy(self, targets: list["array.array[int]"], sources: list["array.array[int]"]) -> None:
        def copy_share(share: int) -> None:
            to, of = targets[share], sources[share]
            if self._streaming:
                self._stream(to.buffer_info()[0], of.buffer_info()[0], len(to), self._run_bytes)
            else:
                libc.memcpy(to[0], of[0], len(to) * self._run_bytes)

        _in_parallel(self._helpers, copy_share, len(targets))


class Socket(Client):
    """To and from another process's memory over TCP, with no framing and no checksum."""

    def __init__(self, streams: int, size: int) -> None:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            near = [socket.create_connection(listener.getsockname()) for _ in range(streams)]
            far = [listener.accept()[0] for _ in near]
        is_far = os.fork() == 0
        self._links, unused = (far, near) if is_far else (near, far)
        for link in unused:
            link.close()
        self._helpers = ThreadPoolExecutor(streams)
        if is_far:
            kept = allocate(size)
            while order := self._links[0].recv(1):
                self._move(kept, sending=order == b"g")
                self._links[0].sendall(b".")
            os._exit(0)

    def put(self) -> None:
        self._exchange(b"p")

    def get(self) -> None:
        self._exchange(b"g")

    def allocate_regions(self) -> list[memoryview]:
        self._memory = allocate(self.size)
        return self.as_regions(self._memory)

    def _exchange(self, order: bytes) -> None:
        self._links[0].sendall(order)
        self._move(self._memory, sending=order == b"p")
        self._links[0].recv(1)

    def _move(self, memory: memoryview, sending: bool) -> None:
        shares = split(memory, -(-len(memory) // len(self._links)))

        def move_share(share: int) -> None:
            for part in split(shares[share], MIB):
                if sending:
                    self._links[share].sendall(part)
                else:
                    self._links[share].recv_into(part, len(part), socket.MSG_WAITALL)

        _in_parallel(self._helpers, move_share, len(shares))


def _in_parallel(helpers: ThreadPoolExecutor, work: Callable[[int], None], shares: int) -> None:
    others = helpers.map(work, range(1, shares))
    work(0)
    list(others)
