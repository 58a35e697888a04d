"""Measures the cost of TLS, by alternating between a node that encrypts and one that does not."""

import contextlib
import os
import time

import tiffin
from tiffin.bench.compare.systems import start_clients
from tiffin.bench.compare.transfers import KIB_64, MIB_1, PAGES
from tiffin.bench.figures import Figure, require, summarise
from tiffin.bench.node import running_node

_SINGLE_GETS = 2000


def measure(program: str, size: int, rounds: int) -> list[Figure]:
    with contextlib.ExitStack() as stack:
        urls = []
        for flags in ((), ("--tls",)):
            node = running_node(program, size + size // 8, "--listen", "127.0.0.1:0", *flags)
            with tiffin.connect(stack.enter_context(node).address) as local:
                urls.append(f"tcp://{local.stats()['network_address']}")
        return _transfers(urls, size, rounds) + _single_gets(urls)


def _pair(name: str, unit: str, clear: list[float], encrypted: list[float]) -> list[Figure]:
    return [
        summarise(f"{name}, in clear", unit, clear),
        summarise(f"{name}, TLS", unit, encrypted, clear),
    ]


def _transfers(urls: list[str], size: int, rounds: int) -> list[Figure]:
    figures = []
    with contextlib.ExitStack() as stack:
        groups = [
            stack.enter_context(start_clients("tiffin_client:Tiffin", address=url, streams=1))
            for url in urls
        ]
        for shape in (MIB_1, KIB_64, PAGES):
            for group in groups:
                shape.prepare(size, group)
            # The first round opens the connections and touches the buffers.
            results = [
                [group.put_and_get(round_number) for group in groups]
                for round_number in range(rounds + 1)
            ][1:]
            for column, call in enumerate(("put", "get")):
                clear, encrypted = (
                    [round_number[side][column] for round_number in results] for side in (0, 1)
                )
                figures += _pair(f"remote {call}, {shape.name}", "GB/s", clear, encrypted)
    return figures


def _single_gets(urls: list[str]) -> list[Figure]:
    value = os.urandom(4096)
    times: tuple[list[float], list[float]] = [], []
    with tiffin.connect(urls[0]) as clear, tiffin.connect(urls[1]) as encrypted:
        for store in (clear, encrypted):
            store.put("single", value)
        for _ in range(_SINGLE_GETS):
            for store, samples in zip((clear, encrypted), times, strict=True):
                started = time.perf_counter()
                found = store.get("single")
                samples.append((time.perf_counter() - started) * 1e6)
                require(found == value, "a get missed")
    return _pair("one remote get, 4 KiB", "us", *times)
