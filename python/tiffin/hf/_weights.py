"""SHA-256 digests of a model's tensors. A tensor is hashed again only when it has changed."""

import hashlib
from collections.abc import Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch

from tiffin._checksums import checksums, memory_order, pieces
from tiffin.hf._devices import finish_queued_work
from tiffin.hf._reuse import Bypass

_HASH_CHUNK_BYTES = 8 << 20


@dataclass(frozen=True, eq=False)
class Offloaded:
    """A weight that accelerate keeps on the host or on disk, and loads for each forward pass."""

    weights: Mapping[str, torch.Tensor]
    name: str


Weight = torch.Tensor | Offloaded


class Weights:
    """Finds changes by a checksum of every byte or, if `frozen`, by what PyTorch has recorded."""

    def __init__(self, frozen: bool) -> None:
        self._marks_of = _placements if frozen else _contents
        self._known: dict[Hashable, str] = {}

    def digests(self, weights: Sequence[Weight]) -> list[str]:
        # Tied weights are read once.
        unique = {id(weight): weight for weight in weights}
        marks = dict(zip(unique, self._marks_of(list(unique.values())), strict=True))
        changed = {mark: unique[key] for key, mark in marks.items() if mark not in self._known}
        if changed:
            hashed = dict(zip(changed, _hash_all(list(changed.values())), strict=True))
            # Otherwise the digest of newer bytes would be remembered for the older ones.
            if self._marks_of(list(changed.values())) != list(changed):
                raise Bypass("the weights changed while they were read")
            self._known = {mark: hashed.get(mark) or self._known[mark] for mark in marks.values()}
        return [self._known[marks[id(weight)]] for weight in weights]


def _form(tensor: torch.Tensor) -> Hashable:
    return tensor.device, tensor.dtype, tensor.shape, tensor.stride()


def _placements(weights: list[Weight]) -> list[Hashable]:
    return [
        (id(of.weights), of.name)
        if isinstance(of, Offloaded)
        else (id(of), of.data_ptr(), None if of.is_inference() else of._version, _form(of))
        for of in weights
    ]


def _contents(weights: list[Weight]) -> list[Hashable]:
    resident = iter(checksums([of for of in weights if not isinstance(of, Offloaded)]))
    marks: list[Hashable] = []
    for weight in weights:
        # Offloaded weights may not fit in memory together.
        tensor = _loaded(weight)
        marks.append(
            (_form(tensor), next(resident) if tensor is weight else checksums([tensor])[0])
        )
    return marks


def _loaded(weight: Weight) -> torch.Tensor:
    return weight.weights[weight.name] if isinstance(weight, Offloaded) else weight


def _hash_all(weights: list[Weight]) -> list[str]:
    # The pool's threads do not follow this thread's streams, which may still be writing weights.
    for device in {of.device for of in weights if not isinstance(of, Offloaded)}:
        finish_queued_work(device)
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        # Offloaded weights are left to this thread, which loads one at a time.
        jobs = [None if isinstance(of, Offloaded) else pool.submit(_hash, of) for of in weights]
        return [
            job.result() if job else _hash(_loaded(of))
            for of, job in zip(weights, jobs, strict=True)
        ]


def _hash(tensor: torch.Tensor) -> str:
    digest = hashlib.sha256(f"{tensor.dtype} {list(tensor.shape)} {memory_order(tensor)}".encode())
    if tensor.is_cpu:
        for piece in pieces(tensor):
            digest.update(piece.numpy().data)
        return digest.hexdigest()
    # PyTorch reuses pinned buffers, so that gigabytes of weights fault in no new pages.
    buffer = torch.empty(
        _HASH_CHUNK_BYTES, dtype=torch.uint8, device="cpu", pin_memory=tensor.is_cuda
    )
    for piece in pieces(tensor):
        for chunk in piece.split(_HASH_CHUNK_BYTES):
            digest.update(buffer[: len(chunk)].copy_(chunk).numpy().data)
    return digest.hexdigest()
