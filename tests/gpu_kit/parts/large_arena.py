"""Registers a large arena while its node still faults it in, as at the start of a host."""

import tiffin
from gpu_kit.paged_cache import GIB, MIB, round_trips
from gpu_kit.rig import Rig
from gpu_kit.stalls import report_registration
from tiffin.bench.node import NodeProcess


def run(rig: Rig) -> None:
    with tiffin.open(memory=MIB) as store:
        rig.start_registration(store)
    size = 96 * (GIB if rig.is_real else MIB)
    node = NodeProcess(rig.program, str(rig.folder / "socket"), size)
    try:
        with tiffin.connect(node.address, timeout=20) as store:
            report_registration(rig, f"{size / GIB:.3g} GiB", store, max_seconds=35)
            rig.check("pages come back unchanged", round_trips(rig, store, 16 * MIB))
    finally:
        node.kill()
