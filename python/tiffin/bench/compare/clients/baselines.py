"""Defines the baseline clients, which move the same bytes without a store."""

import array
import ctypes
import importlib
import os
import socket
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from .work import MIB, Client, address_of, allocate, libc, split


class Copy(Client):
    """Copies to and from a second buffer on `threads` threads, by streaming stores or `memcpy`."""

    def __init__(self, threads: int, streaming: bool) -> None:
        self._threads, self._streaming = threads, streaming
        self._thread_pool = ThreadPoolExecutor(threads)
        library = ctypes.CDLL(importlib.import_module("tiffin._native").__file__)
        self._stream = library.tiffin_stream_runs
        self._stream.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)

    def allocate_regions(self) -> list[memoryview]:
        self._second_buffer = allocate(self.size)
        return super().allocate_regions()

    def begin(self, round_number: int) -> None:
        super().begin(round_number)
        # Values are contiguous in both buffers, so small values are copied as one run.
        start, self._run_bytes = address_of(self.regions[0]), min(MIB, self.value_bytes)
        own = list(range(start, start + self.size, self._run_bytes))
        if self.paged:
            blocks = (block for request in self.requests for block in request.blocks)
            own = [page for block in blocks for page in self.pages_of(block)]
        stored = range(
            address_of(self._second_buffer),
            address_of(self._second_buffer) + self.size,
            self._run_bytes,
        )
        share = -(-len(own) // self._threads)
        self._own, self._other = (split(array.array("Q", runs), share) for runs in (own, stored))

    def put(self) -> None:
        self._copy(self._other, self._own)

    def get(self) -> None:
        self._copy(self._own, self._other)

    def _copy(self, targets: list["array.array[int]"], sources: list["array.array[int]"]) -> None:
        def copy_share(share: int) -> None:
            target, source = targets[share], sources[share]
            if self._streaming:
                self._stream(
                    target.buffer_info()[0], source.buffer_info()[0], len(target), self._run_bytes
                )
            else:
                libc.memcpy(target[0], source[0], len(target) * self._run_bytes)

        _in_parallel(self._thread_pool, copy_share, len(targets))


class Socket(Client):
    """Sends to and receives from another process over TCP, with no framing and no checksum."""

    def __init__(self, streams: int, size: int) -> None:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            client_ends = [socket.create_connection(listener.getsockname()) for _ in range(streams)]
            server_ends = [listener.accept()[0] for _ in client_ends]
        is_server = os.fork() == 0
        self._connections, unused = (
            (server_ends, client_ends) if is_server else (client_ends, server_ends)
        )
        for connection in unused:
            connection.close()
        self._thread_pool = ThreadPoolExecutor(streams)
        if is_server:
            stored = allocate(size)
            while command := self._connections[0].recv(1):
                self._move(stored, sending=command == b"g")
                self._connections[0].sendall(b".")
            os._exit(0)

    def put(self) -> None:
        self._exchange(b"p")

    def get(self) -> None:
        self._exchange(b"g")

    def allocate_regions(self) -> list[memoryview]:
        self._memory = allocate(self.size)
        return self.as_regions(self._memory)

    def _exchange(self, command: bytes) -> None:
        self._connections[0].sendall(command)
        self._move(self._memory, sending=command == b"p")
        self._connections[0].recv(1)

    def _move(self, memory: memoryview, sending: bool) -> None:
        shares = split(memory, -(-len(memory) // len(self._connections)))

        def move_share(share: int) -> None:
            for part in split(shares[share], MIB):
                if sending:
                    self._connections[share].sendall(part)
                else:
                    self._connections[share].recv_into(part, len(part), socket.MSG_WAITALL)

        _in_parallel(self._thread_pool, move_share, len(shares))


def _in_parallel(thread_pool: ThreadPoolExecutor, work: Callable[[int], None], shares: int) -> None:
    others = thread_pool.map(work, range(1, shares))
    work(0)
    list(others)
