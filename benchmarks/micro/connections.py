"""Measures what TLS and a tenant's confinement cost, on two connections in turn."""

import contextlib
import os
import secrets
import tempfile
import time
from pathlib import Path
from typing import Any

import tiffin
from tiffin.bench.compare.systems import start_clients
from tiffin.bench.compare.transfers import KIB_64, MIB_1, PAGES
from tiffin.bench.figures import Figure, require, summarise
from tiffin.bench.node import running_node

_SINGLE_GETS = 2000
_NAMESPACE = "bench"

# The arguments of `tiffin.connect` for the baseline and for the other connection, by their names.
Sides = dict[str, dict[str, Any]]


def measure_tls(program: str, size: int, rounds: int) -> list[Figure]:
    with contextlib.ExitStack() as stack:
        sides: Sides = {}
        for name, flags in (("in clear", ()), ("TLS", ("--tls",))):
            node = running_node(program, size + size // 8, "--listen", "127.0.0.1:0", *flags)
            with tiffin.connect(stack.enter_context(node).address) as local:
                sides[name] = {"address": f"tcp://{local.stats()['network_address']}", "streams": 1}
        return _transfers(sides, size, rounds) + _single_gets(sides)


def measure_tenant(program: str, size: int, rounds: int) -> list[Figure]:
    with contextlib.ExitStack() as stack:
        tenants = Path(stack.enter_context(tempfile.TemporaryDirectory()), "tenants.toml")
        token = secrets.token_hex(32)
        tenants.write_text(f'[{_NAMESPACE}]\ntokens = ["{token}"]')
        sides: Sides = {}
        for name, options in (("shared memory", {}), ("tenant", {"token": token})):
            node = running_node(program, size + size // 8, "--tenants", str(tenants))
            sides[name] = {"address": stack.enter_context(node).address, **options}
        return _transfers(sides, size, rounds) + _single_gets(sides)


def _pair(name: str, unit: str, sides: Sides, samples: list[list[float]]) -> list[Figure]:
    baseline, other = sides
    return [
        summarise(f"{name}, {baseline}", unit, samples[0]),
        summarise(f"{name}, {other}", unit, samples[1], samples[0]),
    ]


def _transfers(sides: Sides, size: int, rounds: int) -> list[Figure]:
    figures = []
    with contextlib.ExitStack() as stack:
        groups = [
            stack.enter_context(
                start_clients("tiffin_client:Tiffin", namespace=_NAMESPACE, **options)
            )
            for options in sides.values()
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
                samples = [[each[side][column] for each in results] for side in (0, 1)]
                figures += _pair(f"{call}, {shape.name}", "GB/s", sides, samples)
    return figures


def _single_gets(sides: Sides) -> list[Figure]:
    value = os.urandom(4096)
    times: list[list[float]] = [[], []]
    with contextlib.ExitStack() as stack:
        connected = [stack.enter_context(tiffin.connect(**options)) for options in sides.values()]
        stores = [store.namespace(_NAMESPACE) for store in connected]
        for store in stores:
            store.put("single", value)
        for _ in range(_SINGLE_GETS):
            for store, samples in zip(stores, times, strict=True):
                started = time.perf_counter()
                found = store.get("single")
                samples.append((time.perf_counter() - started) * 1e6)
                require(found == value, "a get missed")
    return _pair("one get, 4 KiB", "us", sides, times)
