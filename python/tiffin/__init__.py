"""Tiffin: a KV-cache store for LLM inference.

`open()` starts a node inside this process, and `connect()` connects to a running one. Both return a
`Store`. The library logs through the standard `logging` module, as the logger "tiffin".
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from tiffin import kv
from tiffin._handles import Lease, Reservation
from tiffin._info import Event, EventBatch, GpuStats, NamespaceInfo, NodeInfo
from tiffin._jobs import Job
from tiffin._native import VERSION, instruction_set
from tiffin._open import connect, open
from tiffin._options import Pin
from tiffin._store import Store
from tiffin.errors import (
    Cancelled,
    Error,
    InvalidArgument,
    Leased,
    StoreFull,
    Timeout,
    Unavailable,
)

if TYPE_CHECKING:
    from tiffin import hf as hf
    from tiffin import samples as samples
    from tiffin import vllm as vllm

__version__ = VERSION

__all__ = [
    "Cancelled",
    "Error",
    "Event",
    "EventBatch",
    "GpuStats",
    "InvalidArgument",
    "Job",
    "Lease",
    "Leased",
    "NamespaceInfo",
    "NodeInfo",
    "Pin",
    "Reservation",
    "Store",
    "StoreFull",
    "Timeout",
    "Unavailable",
    "connect",
    "instruction_set",
    "kv",
    "open",
]


def __getattr__(name: str) -> ModuleType:
    # These import torch, so they are loaded on first use.
    if name in ("hf", "samples", "vllm"):
        return importlib.import_module(f"tiffin.{name}")
    raise AttributeError(f"module 'tiffin' has no attribute {name!r}")
