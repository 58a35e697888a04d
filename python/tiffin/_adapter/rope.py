"""Detects which rotary position embedding (RoPE) a layer applies to its keys.

An adapter runs its engine's layer on one input at several positions. This module then finds the
rotation that maps the result at position 0 to the results at the other positions.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence

import torch

from tiffin import kv


def fit_rotary(
    observed: torch.Tensor,
    positions: torch.Tensor,
    frequency_sets: Iterable[Sequence[float]],
    tolerance: torch.Tensor,
) -> tuple[kv.Rotary | None, bool]:
    """Return the best rotation, or None for no rotation, and whether it is within `tolerance`.

    `observed` is `[positions, heads, width]`, and `positions` starts at 0. `tolerance` is a
    relative error: either a scalar for the whole tensor, or one value for each position.
    """
    axes = tuple(range(tolerance.ndim, observed.ndim))
    allowed = tolerance * torch.linalg.vector_norm(observed, dim=axes)

    def error(rotary: kv.Rotary | None) -> float:
        expected = observed[0] if rotary is None else _apply(rotary, observed[0], positions)
        return float((torch.linalg.vector_norm(observed - expected, dim=axes) / allowed).max())

    best = min([None, *_candidates(frequency_sets, observed.shape[-1])], key=error)
    return best, error(best) <= 1


def _candidates(frequency_sets: Iterable[Sequence[float]], width: int) -> Iterator[kv.Rotary]:
    """Each set of frequencies at either end of a head, in both pairings and both directions."""
    for frequencies in frequency_sets:
        spare = width - 2 * len(frequencies)
        starts = sorted({0, spare}) if spare >= 0 else []
        for start, interleaved, sign in itertools.product(starts, (False, True), (1, -1)):
            yield kv.Rotary([sign * each for each in frequencies], start, interleaved)


def _apply(rotary: kv.Rotary, heads: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    """Rotate `[heads, width]` from position 0 to each position, computing in the heads' dtype."""
    pairs = torch.arange(len(rotary.frequencies))
    first = rotary.start + (2 * pairs if rotary.interleaved else pairs)
    second = first + (1 if rotary.interleaved else len(pairs))
    angles = positions[:, None, None] * torch.tensor(rotary.frequencies, dtype=heads.dtype)
    rotated = heads.repeat(len(positions), 1, 1)
    rotated[..., first] = heads[:, first] * angles.cos() - heads[:, second] * angles.sin()
    rotated[..., second] = heads[:, second] * angles.cos() + heads[:, first] * angles.sin()
    return rotated
