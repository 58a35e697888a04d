"""Registers a large arena while its node still faults it in, as at the start of a host."""

import tiffin
from gpu_kit.harness import Harness
from gpu_kit.paged_cache import GIB, MIB, round_trips
from gpu_kit.stalls import report_registration
from tiffin.bench.node import NodeProcess


def run(harness: Harness) -> None:
    with tiffin.open(memory=MIB) as store:
        harness.start_registration(store)
    size = 96 * (GIB if harness.is_real else MIB)
    node = NodeProcess(harness.program, str(harness.folder / "socket"), size)
    try:
        with tiffin.connect(node.address, timeout=20) as store:
            report_registration(harness, f"{size / GIB:.3g} GiB", store, max_seconds=35)
            harness.check("pages come back unchanged", round_trips(harness, store, 16 * MIB))
    finally:
        node.kill()
