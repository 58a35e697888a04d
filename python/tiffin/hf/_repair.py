"""Chooses the tokens that `repair` computes again, in context.

Two things spoil moved KV. Each document's first tokens took themselves for the start of the text.
And documents that never saw each other are hard to tell apart, which matters for the few that the
answer needs. So the choice is every document's start, and then whole passages in the order of the
question's interest. The passages that are passed over get less of a say.
"""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from tiffin._errands import Span

DEFAULT_SHARE = 0.25
_START_TOKENS = 8
_PASSAGE_TOKENS = 128
# Most heads spread their attention evenly. This power lets those count that settle on one passage.
_SHARPNESS = 4
_SOFTENING = 0.2


def passages_of(spans: list[Span]) -> list[Span]:
    passages: list[Span] = []
    for start, stop in spans:
        count = -(-(stop - start) // _PASSAGE_TOKENS)
        ends = [start + (stop - start) * number // count for number in range(count + 1)]
        passages += itertools.pairwise(ends)
    return passages


class Choice(NamedTuple):
    computed: torch.Tensor  # Each is a mask over the prompt's tokens.
    passed_over: torch.Tensor


def choose(
    moved: torch.Tensor,
    spans: list[Span],
    budget: int,
    interest: Callable[[list[Span]], list[float]],
) -> Choice:
    """Up to `budget` of the `moved` tokens. `interest` is asked only if there is a choice."""
    computed, passed_over = torch.zeros_like(moved), torch.zeros_like(moved)
    if budget >= moved.sum():
        return Choice(moved, passed_over)
    each = min(_START_TOKENS, budget // len(spans))
    for start, stop in spans:
        computed[start : min(stop, start + each)] = True
    computed &= moved
    left = budget - int(computed.sum())
    if left > 0:
        passages = passages_of(spans)
        ranked = sorted(zip(interest(passages), passages, strict=True), reverse=True)
        order = torch.cat([torch.arange(*passage, device="cpu") for _, passage in ranked])
        order = order[~computed[order]]
        # Tokens that have not moved cost nothing.
        reached = moved[order].cumsum(0) <= left
        computed[order[reached]], passed_over[order[~reached]] = True, True
    return Choice(computed & moved, passed_over)


def soften(keys: torch.Tensor, slots: torch.Tensor) -> None:
    """Draws some keys towards their mean, so that none of them stands out to a query as much."""
    chosen = keys[:, :, slots]
    keys[:, :, slots] = chosen.lerp_(chosen.mean(2, keepdim=True), _SOFTENING)


class Interest(TorchFunctionMode):
    """While entered, adds up how this thread's attention falls on each passage."""

    def __init__(self, passages: list[Span], tokens: int) -> None:
        super().__init__()
        self._ends = torch.tensor(passages, device="cpu").T
        self._tokens = tokens
        # It moves to the device of each layer in turn, so that no layer waits for the host.
        self.totals = torch.zeros(len(passages), device="cpu")

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if func is torch.nn.functional.scaled_dot_product_attention:
            self._add(_weights(*args, **kwargs or {}))
        elif func is torch.nn.functional.softmax and result.ndim == 4:
            self._add(result.float())
        return result

    def _add(self, weights: torch.Tensor) -> None:
        # Attention sinks add a column.
        if weights.shape[-1] - self._tokens in (0, 1):
            sums = torch.nn.functional.pad(weights.flatten(0, -2).cumsum(-1), (1, 0))
            self._ends = self._ends.to(sums.device)
            masses = sums[:, self._ends[1]] - sums[:, self._ends[0]]
            self.totals = self.totals.to(sums.device) + masses.pow(_SHARPNESS).sum(0)


def _weights(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor,
    *_: Any,
    scale: float | None = None,
    **__: Any,
) -> torch.Tensor:
    """What `scaled_dot_product_attention` computes, and does not return."""
    grouped = query.unflatten(1, (key.shape[1], -1))
    scores = (grouped @ key[:, :, None].mT).flatten(1, 2).float()
    return torch.softmax(scores * (scale or query.shape[-1] ** -0.5) + attn_mask, -1)
