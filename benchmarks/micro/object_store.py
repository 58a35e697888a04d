"""Measures the object-store tier against a parallel download of the same objects with curl."""

import contextlib
import os
import subprocess
import time
import uuid
from collections.abc import Iterator
from typing import Any

import boto3
import botocore.config
import torch

import tiffin
from benchmarks.micro.compression import blocks_of, model_kv
from tiffin import kv
from tiffin.bench.figures import Figure, require, summarise
from tiffin.bench.node import running_node

CONNECTIONS = 64
RANGE_BYTES = 8 << 20
TIMEOUT = 120.0


class _Folder:
    """A new folder under the user's prefix, which is all that the benchmark writes and deletes."""

    def __init__(self, url: str) -> None:
        self.url = f"{url.rstrip('/')}/bench-{uuid.uuid4().hex}/"
        self._bucket, self._prefix = self.url.removeprefix("s3://").split("/", 1)
        self._s3 = boto3.client("s3", config=botocore.config.Config(signature_version="s3v4"))

    def _objects(self, folder: str = "") -> Iterator[Any]:
        lister = self._s3.get_paginator("list_objects_v2")
        for page in lister.paginate(Bucket=self._bucket, Prefix=self._prefix + folder):
            yield from page.get("Contents", [])

    def download(self) -> tuple[int, float]:
        """Return the size of all packs, and the time in which curl reads and discards them."""
        packs, requests = list(self._objects("v1/packs/")), []
        for pack in packs:
            target = {"Bucket": self._bucket, "Key": pack["Key"]}
            link = self._s3.generate_presigned_url("get_object", target)
            requests += [
                f'url="{link}"\nrange={start}-{start + RANGE_BYTES - 1}\noutput=/dev/null\nfail\n'
                for start in range(0, pack["Size"], RANGE_BYTES)
            ]
        command = ["curl", "--parallel", "--parallel-immediate", "--no-progress-meter"]
        command += ["--fail-early", "--parallel-max", str(CONNECTIONS), "--config", "-"]
        started = time.perf_counter()
        subprocess.run(command, input="next\n".join(requests), text=True, check=True)
        return sum(pack["Size"] for pack in packs), time.perf_counter() - started

    def close(self) -> None:
        for each in list(self._objects()):
            self._s3.delete_object(Bucket=self._bucket, Key=each["Key"])


def _await_stat(store: tiffin.Store, name: str, value: int) -> None:
    deadline = time.monotonic() + TIMEOUT
    while store.stats()[f"object_store_{name}"] != value:
        require(time.monotonic() < deadline, f"the object store's {name} did not reach {value}")
        time.sleep(0.005)


def _measure(program: str, url: str, name: str, saved: torch.Tensor, rounds: int) -> list[Figure]:
    layout = kv.Layout("bench", [kv.Group("kv", range(1), "bfloat16", saved.shape[1:], 16)])
    prompt, table = kv.Prompt(layout, range(16 * len(saved))), [range(len(saved))]
    loaded, memory = torch.zeros_like(saved), 2 * saved.nbytes + (64 << 20)
    ours, theirs = [], []
    with contextlib.closing(_Folder(url)) as folder:
        flags = ("--object-store", folder.url, "--object-store-connections", str(CONNECTIONS))
        with running_node(program, memory, *flags) as node, tiffin.connect(node.address) as store:
            started = time.perf_counter()
            kv.Cache(store).save(prompt, kv.Pages(layout, [[saved]]), table)
            _await_stat(store, "uploaded_bytes", saved.nbytes)
            upload = saved.nbytes / (time.perf_counter() - started) / 1e9
        for _ in range(rounds):
            stored, seconds = folder.download()
            theirs.append(stored / seconds / 1e9)
            loaded.zero_()
            with (
                running_node(program, memory, *flags) as node,
                tiffin.connect(node.address, timeout=TIMEOUT) as store,
            ):
                _await_stat(store, "blocks", len(saved))
                started = time.perf_counter()
                tokens = kv.Cache(store).load(prompt, kv.Pages(layout, [[loaded]]), table)
                ours.append(stored / (time.perf_counter() - started) / 1e9)
            same = torch.equal(loaded.view(torch.int16), saved.view(torch.int16))
            require(tokens == len(prompt) and same, "a load from the object store was incomplete")
    ratio = saved.nbytes / stored
    return [
        summarise(f"{name}: compression", "x", [ratio]),
        summarise(f"{name}: save and upload", "GB/s", [upload]),
        summarise(f"{name}: curl, stored bytes", "GB/s", theirs),
        summarise(f"{name}: load, stored bytes", "GB/s", ours, theirs),
        summarise(f"{name}: load, KV bytes", "GB/s", [speed * ratio for speed in ours]),
    ]


def measure(program: str, url: str, size: int, rounds: int) -> list[Figure]:
    blocks = blocks_of(model_kv().bfloat16(), 16)
    # Blocks are compressed one by one, so repeating them does not raise the ratio.
    real = blocks[torch.arange(size // blocks[0].nbytes) % len(blocks)]
    noise = torch.frombuffer(bytearray(os.urandom(real.nbytes)), dtype=torch.bfloat16)
    return _measure(program, url, "a model's KV", real, rounds) + _measure(
        program, url, "random bytes", noise.view(real.shape), rounds
    )
