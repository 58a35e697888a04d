"""Reads a sample from the store straight into new tensors on a GPU."""

import sys
from typing import Any

from tiffin._store import Store
from tiffin.errors import InvalidArgument, Unavailable
from tiffin.samples._format import ALIGNMENT, IDENTITY_BYTES, parse
from tiffin.samples._tensors import torch_dtype

# Enough for the names and shapes of about a thousand tensors.
_MAX_HEADER_BYTES = 64 << 10


def read_to_gpu(store: Store, key: bytes, device: Any) -> tuple[dict[str, Any], bytes] | None:
    """Return the sample and its identity, or None if it must be read through the host.

    The read through the host also diagnoses the failure: the value may be absent, corrupt, or
    replaced since its header was read, or Tiffin may have no back end for this GPU.
    """
    try:
        return _read(store, key, device)
    except (InvalidArgument, Unavailable):
        return None


def _read(store: Store, key: bytes, device: Any) -> tuple[dict[str, Any], bytes] | None:
    torch = sys.modules["torch"]
    (size,) = store.size_many((key,))
    if size is None:
        return None
    if not isinstance(size, int):
        raise type(size)(*size.args)
    start = bytearray(min(size, _MAX_HEADER_BYTES))
    if store.get_into(key, start, offset=0) != len(start):
        return None
    placed = parse(key, memoryview(start), size)

    def new_bytes(count: int) -> Any:
        return torch.empty(count, dtype=torch.uint8, device=device)

    header = new_bytes(placed[0][1])
    sample, buffers = {}, [header]
    for field, _ in placed:
        sample[field.name] = torch.empty(field.shape, dtype=torch_dtype(field), device=device)
        if field.size > 0:
            buffers.append(sample[field.name].view(-1).view(torch.uint8))
        if padding := -field.size % ALIGNMENT:
            buffers.append(new_bytes(padding))
    if header.is_cuda:
        # Otherwise the wait for the trainer's queued work would count against the read's timeout.
        torch.cuda.current_stream(device).synchronize()
    if store.get_into(key, buffers) != size:
        return None
    # Each put has a new identity, so an equal one shows that both reads were of the same put.
    identity = bytes(header[:IDENTITY_BYTES].tolist())
    return (sample, identity) if identity == start[:IDENTITY_BYTES] else None
