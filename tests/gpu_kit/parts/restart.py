"""Kills a node under an idle client, and a client while its GPU is still saving."""

import os
import subprocess
import sys
import time
from pathlib import Path

import tiffin
from gpu_kit.harness import Harness
from gpu_kit.paged_cache import GIB, MIB, round_trips

_SAVE_FOREVER = """
import itertools, pathlib, sys
from gpu_kit.paged_cache import PagedCache
from gpu_kit.harness import Harness
address, size, fake = sys.argv[1:]
harness = Harness("", pathlib.Path(), pathlib.Path(), fake)
cache = PagedCache(harness, int(size), 8192)
with harness.connect(address) as store:
    for round in itertools.count():
        cache.save(store, cache.new_prompt())
        if round == 0:
            print("saving", flush=True)
"""


def _maps_an_arena() -> bool:
    return "tiffin-arena" in Path("/proc/self/maps").read_text()


def _check_node_restart(harness: Harness) -> None:
    with (
        harness.node(GIB if harness.is_real else 64 * MIB) as node,
        harness.connect(node.address) as store,
    ):
        was_mapped = _maps_an_arena()
        node.kill()
        killed = time.monotonic()
        while _maps_an_arena() and time.monotonic() < killed + 10:
            time.sleep(0.005)
        harness.figure("a dead node's arena is let go after", time.monotonic() - killed, "s")
        harness.check("that needs no call", was_mapped and not _maps_an_arena())
        node.start()
        harness.check("the same client uses the new node", round_trips(harness, store, 16 * MIB))


def _check_killed_saver(harness: Harness) -> None:
    """Check that a killed client's pending GPU writes do not reach memory that has been reused."""
    size = (256 if harness.is_real else 8) * MIB
    fake = os.environ["TIFFIN_CUDA_MODULE"] if harness.fake else ""
    with harness.node(2 * size) as node, tiffin.connect(node.address, timeout=20) as store:
        command = [sys.executable, "-c", _SAVE_FOREVER, node.address, str(size), fake]
        values = {f"value {number}": os.urandom(MIB // 4) for number in range(size // MIB)}
        with subprocess.Popen(command, stdout=subprocess.PIPE) as saver:
            assert saver.stdout is not None
            harness.check("the other client was saving", saver.stdout.readline() == b"saving\n")
            time.sleep(0.05)
            saver.kill()
            for key, value in values.items():
                store.put(key, value, pin=tiffin.Pin.HARD)
        is_whole = all(store.get(key) == value for key, value in values.items())
        harness.check("values put as it was killed are unchanged", is_whole)


def run(harness: Harness) -> None:
    _check_node_restart(harness)
    _check_killed_saver(harness)
