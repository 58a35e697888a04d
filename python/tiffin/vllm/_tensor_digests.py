"""Digests of named tensors, which cover their dtypes, shapes and every byte."""

import hashlib
from collections.abc import Iterable

import torch

from tiffin._checksums import checksums, memory_order, pieces

Named = Iterable[tuple[str, torch.Tensor]]


@torch.inference_mode()
def checksum(tensors: Named) -> str:
    """Computed on the tensors' own devices. Use it only for trusted contents."""
    filled, hashed = [], []
    for name, tensor in tensors:
        hashed.append((name, tensor.dtype, tensor.shape, memory_order(tensor)))
        filled += [tensor] if tensor.numel() else []
    return hashlib.sha256(repr((hashed, checksums(filled))).encode()).hexdigest()


def sha256(tensors: Named) -> str:
    """Computed on the host. Use it for contents that may come from clients."""
    digest = hashlib.sha256()
    for name, tensor in tensors:
        digest.update(repr((name, tensor.dtype, tensor.shape)).encode())
        for piece in pieces(tensor.cpu().contiguous()) if tensor.numel() else ():
            digest.update(piece.numpy().data)
    return digest.hexdigest()
