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
    """A weight that accelerate keeps on the host or on disk, and loads for w forward pass."""

    weights: Mapping[str, torch.Tensor]
    name: str


Weight = torch.Tensor | Offloaded


class Weights:
    """Detects changes by checksumming every byte or, if `frozen`, by PyTorch's version counters."""

    def __init__(self, frozen: bool) -> None:
        self._change_tags = _placements if frozen else _contents
        self._cache: dict[Hashable, str] = {}

    def digests(self, weights: Sequence[Weight]) -> list[str]:
        # Tied weights are read once.
        unique = {id(weight): weight for weight in weights}
        tags = dict(zip(unique, self._change_tags(list(unique.values())), strict=True))
        changed = {tag: unique[key] for key, tag in tags.items() if tag not in self._cache}
        if changed:
            hashed = dict(zip(changed, _hash_all(list(changed.values())), strict=True))
            # Without this check, the digest of newer bytes could be cached for the older ones.
            if self._change_tags(list(changed.values())) != list(changed):
                raise Bypass("the weights changed while they were read")
            self._cache = {tag: hashed.get(tag) or self._cache[tag] for tag in tags.values()}
        return [self._cache[tags[id(weight)]] for weight in weights]


def _form(tensor: torch.Tensor) -> Hashable:
    return tensor.device, tensor.dtype, tensor.shape, tensor.stride()


def _placements(weights: list[Weight]) -> list[Hashable]:
    return [
        (id(w.weights), w.name)
        if isinstance(w, Offloaded)
        else (id(w), w.data_ptr(), None if w.is_inference() else w._version, _form(w))
        for w in weights
    ]


def _contents(weights: list[Weight]) -> list[Hashable]:
    resident = iter(checksums([w for w in weights if not isinstance(w, Offloaded)]))
    tags: list[Hashable] = []
    for weight in weights:
        # Offloaded weights may not fit in memory together.
        tensor = _loaded(weight)
        tags.append((_form(tensor), next(resident) if tensor is weight else checksums([tensor])[0]))
    return tags


def _loaded(weight: Weight) -> torch.Tensor:
    return weight.weights[weight.name] if isinstance(weight, Offloaded) else weight


def _hash_all(weights: list[Weight]) -> list[str]:
    # The hashing threads are not ordered after this thread's streams, which may be writing weights.
    for device in {weight.device for weight in weights if not isinstance(weight, Offloaded)}:
        finish_queued_work(device)
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        # This thread hashes the offloaded weights, loading one at a time.
        jobs = [None if isinstance(w, Offloaded) else pool.submit(_hash, w) for w in weights]
        return [
            job.result() if job else _hash(_loaded(w)) for w, job in zip(weights, jobs, strict=True)
        ]


def _hash(tensor: torch.Tensor) -> str:
    digest = hashlib.sha256(f"{tensor.dtype} {list(tensor.shape)} {memory_order(tensor)}".encode())
    if tensor.is_cpu:
        for piece in pieces(tensor):
            digest.update(piece.numpy().data)
        return digest.hexdigest()
    # PyTorch reuses pinned buffers, so hashing gigabytes of weights faults in no new pages.
    buffer = torch.empty(
        _HASH_CHUNK_BYTES, dtype=torch.uint8, device="cpu", pin_memory=tensor.is_cuda
    )
    for piece in pieces(tensor):
        for chunk in piece.split(_HASH_CHUNK_BYTES):
            digest.update(buffer[: len(chunk)].copy_(chunk).numpy().data)
    return digest.hexdigest()
