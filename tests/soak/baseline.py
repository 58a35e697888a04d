"""Measures an empty, idle node's resources, and compares them with a baseline to find leaks."""

import contextlib
import re
from pathlib import Path

MUST_BE_ZERO = (
    "objects",
    "namespaces",
    "memory_used_bytes",
    "reserved_bytes",
    "retired_bytes",
    "hard_pinned_objects",
    "soft_pinned_objects",
    "leases",
    "leased_keys",
    "waiting_calls",
    "disk_objects",
    "disk_used_bytes",
    "disk_backlog_bytes",
)
MUST_NOT_GROW = ("clients", "files", "sockets", "mappings", "private_bytes")
# The allocator keeps some of what each thread frees, and the two eviction policies fill their
# 2 MiB tables over time. A cluster member also keeps idle connections.
ALLOWANCES = {"private_bytes": (8 + 2 * 2) << 20}
CLUSTER_ALLOWANCES = {"private_bytes": 64 << 20, "sockets": 48}


def measure(pid, stats):
    process, descriptors = Path(f"/proc/{pid}"), []
    for link in (process / "fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            descriptors.append(link.readlink().name)
    sockets = sum(name.startswith("socket:") for name in descriptors)
    private = re.search(r"RssAnon:\s+(\d+)", (process / "status").read_text())[1]
    return {
        **stats,
        "files": len(descriptors) - sockets,
        "sockets": sockets,
        "mappings": (process / "maps").read_text().count("memfd:"),
        "private_bytes": int(private) << 10,
    }


def exceeded_bounds(now, baseline):
    allowances = CLUSTER_ALLOWANCES if "cluster_health" in now else ALLOWANCES
    bounds = {name: baseline[name] + allowances.get(name, 0) for name in MUST_NOT_GROW}
    bounds |= dict.fromkeys(MUST_BE_ZERO, 0)
    return [
        f"{name} is {now[name]}, over {bound}"
        for name, bound in bounds.items()
        if now[name] > bound
    ]
