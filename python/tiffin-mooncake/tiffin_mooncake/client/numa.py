"""Implements Mooncake's `bind_to_numa_node`, through libnuma."""

import ctypes
import operator

from tiffin_mooncake import _native


def bind_to_numa_node(node: int) -> None:
    """Runs this thread on the node's cores, and prefers its memory. A failure is only logged."""
    node = operator.index(node)
    try:
        numa = ctypes.CDLL("libnuma.so.1")
    except OSError:
        _native.log_once("bind_to_numa_node is not honoured: install libnuma")
        return
    exists = numa.numa_available() >= 0 and 0 <= node <= numa.numa_max_node()
    if exists and numa.numa_run_on_node(node) == 0:
        numa.numa_set_preferred(node)
    else:
        _native.log(f"cannot run on NUMA node {node}; check it with `numactl --hardware`")
