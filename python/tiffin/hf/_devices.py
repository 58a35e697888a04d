"""Decides on which devices the store reads and writes memory directly."""

import logging

import torch

from tiffin import kv
from tiffin.errors import Error

_log = logging.getLogger("tiffin")


def transfer_device(device: torch.device) -> torch.device:
    """Return `device` if the store can reach its memory, and otherwise the CPU."""
    if device.type == "cpu":
        return device
    if device.type == "cuda":
        layout = kv.Layout("device check", [kv.Group("byte", [0], "uint8", (1,))])
        try:
            kv.Pages(layout, [[torch.empty(1, 1, dtype=torch.uint8, device=device)]])
        except Error as error:
            _log.warning("tiffin: KV on %s is copied through the CPU: %s", device, error)
        else:
            return device
    return torch.device("cpu")


def finish_queued_work(device: torch.device) -> None:
    """Wait for the device's current stream.

    The store would order a transfer after that stream anyway, but the wait would count against the
    transfer's deadline, which a long queued prefill could exhaust.
    """
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
