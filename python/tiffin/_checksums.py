"""Fast checksums of tensors, computed on each tensor's own device.

They detect changes, but not forgery. The same bytes give different checksums on CPU and GPU.
"""

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

from tiffin import _native

# The most bytes copied at once from a tensor that is non-contiguous or unaligned.
_PIECE_BYTES = 64 << 20
# Below this size, starting threads takes longer than the work.
_THREADED_BYTES = 8 << 20
_MULTIPLIERS = 1 << 20
# CUDA's int8 matmul needs more than 16 rows, sizes that are multiples of 8, and addresses that are
# multiples of 16. A sum of `_ROW_BYTES` products of two bytes cannot overflow an int32.
_ROW_BYTES = 4096
_ROWS_AT_LEAST = 32
_SUMS_PER_ROW = 8
_ALIGNMENT = 16


def memory_order(tensor: torch.Tensor) -> list[int]:
    """The tensor's axes, in the order in which `pieces` traverses them."""
    axes = list(range(tensor.ndim))
    return axes if tensor.is_contiguous() else sorted(axes, key=tensor.stride, reverse=True)


def pieces(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Yield a tensor's bytes as flat views. A non-contiguous tensor is copied, piece by piece."""
    tensor = tensor.detach()
    if not tensor.is_contiguous():
        tensor = tensor.permute(memory_order(tensor))
    if tensor.is_contiguous() or tensor.nbytes <= _PIECE_BYTES:
        dense = tensor.resolve_conj().resolve_neg().contiguous()
        flat = dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)
        yield from flat.split(_PIECE_BYTES) if len(flat) > _PIECE_BYTES else (flat,)
    else:
        for half in tensor.chunk(2) if len(tensor) > 1 else tensor:
            yield from pieces(half)


def checksums(tensors: Sequence[torch.Tensor]) -> list[tuple[int, ...]]:
    """Return one number for each piece of each tensor. Synchronises once with each GPU."""
    queued: dict[torch.device, list[tuple[int, torch.Tensor]]] = defaultdict(list)
    for index, tensor in enumerate(tensors):
        if not tensor.is_cpu:
            use_matmul = _has_int8_matmul(tensor.device)
            queued[tensor.device] += [
                (index, device_sum(piece, use_matmul)) for piece in pieces(tensor)
            ]
    results: list[tuple[int, ...]] = [()] * len(tensors)
    on_cpu = {index: tensor for index, tensor in enumerate(tensors) if tensor.is_cpu}
    for index, checksum in zip(on_cpu, _host_checksums(list(on_cpu.values())), strict=True):
        results[index] = checksum
    for sums in queued.values():
        values = torch.stack([value for _, value in sums]).tolist()
        for (index, _), value in zip(sums, values, strict=True):
            results[index] += (value,)
    return results


def _host_checksums(tensors: list[torch.Tensor]) -> list[tuple[int, ...]]:
    def checksum(tensor: torch.Tensor) -> tuple[int, ...]:
        return tuple(_native.checksum(piece.numpy()) for piece in pieces(tensor))

    if sum(tensor.nbytes for tensor in tensors) < _THREADED_BYTES:
        return list(map(checksum, tensors))
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return list(pool.map(checksum, tensors))


def device_sum(piece: torch.Tensor, use_matmul: bool) -> torch.Tensor:
    """Return an int64 sum of the bytes, each weighted by a random multiplier for its position.

    Integer arithmetic loses no change to rounding. With `use_matmul`, one int8 matmul first shrinks
    the data 128 times, at memory speed.
    """
    if piece.data_ptr() % _ALIGNMENT:
        piece = piece.clone()
    multipliers, matrix = _random_factors(piece.device)
    body = len(piece) - len(piece) % (_ROW_BYTES * _ROWS_AT_LEAST) if use_matmul else 0
    # With 64-bit words, two changes to their top bits would always cancel.
    rest = piece[body:] if len(piece) % 4 else piece[body:].view(torch.int32)
    parts = list(rest.split(_MULTIPLIERS)) if len(rest) or not body else []
    if body:
        rows = piece[:body].view(torch.int8).view(-1, _ROW_BYTES)
        parts.append(torch._int_mm(rows, matrix).view(-1))
    sums: list[torch.Tensor] = [(part * multipliers[: len(part)]).sum() for part in parts]
    if len(sums) == 1:
        return sums[0]
    return (torch.stack(sums) * multipliers[-len(sums) :]).sum()


@functools.cache
def _random_factors(device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """The factors are odd, so that changing a single value always changes the sum."""
    generator = torch.Generator().manual_seed(0)
    with torch.device("cpu"):
        multipliers = torch.randint(-(2**63), 2**63 - 1, (_MULTIPLIERS,), generator=generator)
        shape = (_SUMS_PER_ROW, _ROW_BYTES)
        matrix = torch.randint(-128, 128, shape, generator=generator, dtype=torch.int8)
    return (multipliers | 1).to(device), (matrix | 1).to(device).T


@functools.cache
def _has_int8_matmul(device: torch.device) -> bool:
    """Whether this device has an int8 matmul, and that matmul is exact."""
    if device.type != "cuda":
        return False
    matrix = _random_factors(device)[1]
    rows = matrix.T.repeat(_ROWS_AT_LEAST // _SUMS_PER_ROW, 1)
    try:
        product = torch._int_mm(rows, matrix).cpu()
    except RuntimeError:
        return False
    return torch.equal(product.long(), rows.cpu().long() @ matrix.cpu().long())
