"""Kills a node under an idle client, and a client while its GPU is still saving."""

import os
import subprocess
import sys
import time
from pathlib import Path

import tiffin
from gpu_kit.paged_cache import GIB, MIB, round_trips
from gpu_kit.rig import Rig

_SAVE_FOR_EVER = """
import itertools, pathlib, sys
from gpu_kit.paged_cache import PagedCache
from gpu_kit.rig import Rig
address, size, fake = sys.argv[1:]
rig = Rig("", pathlib.Path(), pathlib.Path(), fake)
cache = PagedCache(rig, int(size), 8192)
with rig.connect(address) as store:
    for round in itertools.count():
        cache.save(store, cache.new_prompt())
        if round == 0:
            print("saving", flush=True)
"""


def _maps_an_arena() -> bool:
    return "tiffin-arena" in Path("/proc/self/maps").read_text()


def _check_node_restart(rig: Rig) -> None:
    with rig.node(GIB if rig.is_real else 64 * MIB) as node, rig.connect(node.address) as store:
        was_mapped = _maps_an_arena()
        node.kill()
        killed = time.monotonic()
        while _maps_an_arena() and time.monotonic() < killed + 10:
            time.sleep(0.005)
        rig.figure("a dead node's arena is let go after", time.monotonic() - killed, "s")
        rig.check("that needs no call", was_mapped and not _maps_an_arena())
        node.start()
        rig.check("the same client uses the new node", round_trips(rig, store, 16 * MIB))


def _check_killed_saver(rig: Rig) -> None:
    """What its GPU still writes must not land in memory that the node has given to others."""
    size = (256 if rig.is_real else 8) * MIB
    fake = os.environ["TIFFIN_CUDA_MODULE"] if rig.fake else ""
    with rig.node(2 * size) as node, tiffin.connect(node.address, timeout=20) as store:
        command = [sys.executable, "-c", _SAVE_FOR_EVER, node.address, str(size), fake]
        values = {f"value {number}": os.urandom(MIB // 4) for number in range(size // MIB)}
        with subprocess.Popen(command, stdout=subprocess.PIPE) as saver:
            assert saver.stdout is not None
            rig.check("the other client was saving", saver.stdout.readline() == b"saving\n")
            time.sleep(0.05)
            saver.kill()
            for key, value in values.items():
                store.put(key, value, pin=tiffin.Pin.HARD)
        is_whole = all(store.get(key) == value for key, value in values.items())
        rig.check("values put as it was killed are unchanged", is_whole)


def run(rig: Rig) -> None:
    _check_node_restart(rig)
    _check_killed_saver(rig)
