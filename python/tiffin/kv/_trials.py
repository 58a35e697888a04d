"""Rotations to try on a model's own keys, in PyTorch, for adapters that must find the right one."""

import itertools
from collections.abc import Iterator, Sequence

import torch

from tiffin.kv._documents import Rotary


def rotaries_with(frequencies: Sequence[float], width: int) -> Iterator[Rotary]:
    """At either end of a row, in either pairing, and in either direction."""
    spare = width - 2 * len(frequencies)
    starts = sorted({0, spare}) if spare >= 0 else []
    for start, interleaved, sign in itertools.product(starts, (False, True), (1, -1)):
        yield Rotary([sign * each for each in frequencies], start, interleaved)


def turned(heads: torch.Tensor, rotary: Rotary, positions: torch.Tensor) -> torch.Tensor:
    """`[heads, width]` at position 0, as `[positions, heads, width]`. Angles have its dtype."""
    pairs = torch.arange(len(rotary.frequencies))
    first = rotary.start + (2 * pairs if rotary.interleaved else pairs)
    second = first + (1 if rotary.interleaved else len(pairs))
    angles = positions[:, None, None] * torch.tensor(rotary.frequencies, dtype=heads.dtype)
    rows = heads.repeat(len(positions), 1, 1)
    rows[..., first] = heads[:, first] * angles.cos() - heads[:, second] * angles.sin()
    rows[..., second] = heads[:, second] * angles.cos() + heads[:, first] * angles.sin()
    return rows
