"""Loads from disk with GPUDirect Storage turned on, in whichever mode cuFile has here."""

import os
from functools import partial
from unittest import mock

import tiffin
from gpu_kit.harness import Harness
from gpu_kit.paged_cache import KIB, MIB, PagedCache


def run(harness: Harness) -> None:
    size = (256 if harness.is_real else 8) * MIB
    source, target = (PagedCache(harness, size, 32 * KIB) for _ in range(2))
    prompt = source.new_prompt()
    with harness.node(4 * size, disk_bytes=2 * size + 64 * MIB) as node:
        for name, allowed in {"by default": "0", "with compatibility mode allowed": "1"}.items():
            with (
                mock.patch.dict(os.environ, TIFFIN_CUFILE_ALLOW_COMPAT=allowed),
                tiffin.connect(node.address, timeout=20, gpu_direct=True) as store,
            ):
                source.save(store, prompt)
                blocks, before = store.blocks(), store.stats()["promotions"]
                for _ in range(2):  # The first load starts cuFile.
                    blocks.demote(prompt.keys())
                    target.clear()
                    seconds = harness.seconds(partial(target.load, store, prompt))
                failure = store.gpu_direct_failure()
                harness.info(
                    f"{name}: read by", f"the arena, as {failure}" if failure else "cuFile"
                )
                harness.figure(f"{name}: load", size / seconds / 1e9, "GB/s")
                harness.check(f"{name}: pages come back unchanged", target.equals(source))
                used_arena = store.stats()["promotions"] != before
                harness.check(
                    f"{name}: the client knows the way they took", used_arena == bool(failure)
                )
