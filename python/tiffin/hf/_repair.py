"""Chooses the tokens that `repair` recomputes in context.

A document's KV is "moved" unless the document directly follows the preamble that it was computed
after. Moved KV has two defects. Each document's first tokens were computed as the start of the
text, but now lie in its middle. And documents that never attended to each other are hard for the
model to tell apart, which matters only for the few that the answer needs. So `repair` recomputes
every document's start, and then whole passages in the order of the question's attention to them.
The other passages keep their approximate KV, and their keys are softened to draw less attention.
"""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from tiffin._document_request import Span

DEFAULT_SHARE = 0.25
_START_TOKENS = 8
_PASSAGE_TOKENS = 128
# Most heads spread their attention evenly. This exponent favours heads that focus on one passage.
_SHARPNESS = 4
_SOFTENING = 0.2


def passages_of(spans: list[Span]) -> list[Span]:
    passages: list[Span] = []
    for start, stop in spans:
        count = -(-(stop - start) // _PASSAGE_TOKENS)
        ends = [start + (stop - start) * index // count for index in range(count + 1)]
        passages += itertools.pairwise(ends)
    return passages


class Selection(NamedTuple):
    computed: torch.Tensor  # Both fields are masks over the prompt's tokens.
    # The tokens to soften: those that the ranking did not reach, moved or not. There are none if
    # nothing was ranked.
    skipped: torch.Tensor


def choose(
    moved: torch.Tensor, spans: list[Span], budget: int, score: Callable[[list[Span]], list[float]]
) -> Selection:
    """Choose up to `budget` of the `moved` tokens. `score` is called only if it is needed."""
    computed, skipped = torch.zeros_like(moved), torch.zeros_like(moved)
    if budget >= moved.sum():
        return Selection(moved, skipped)
    each = min(_START_TOKENS, budget // len(spans))
    for start, stop in spans:
        computed[start : min(stop, start + each)] = True
    computed &= moved
    left = budget - int(computed.sum())
    if left > 0:
        passages = passages_of(spans)
        ranked = sorted(zip(score(passages), passages, strict=True), reverse=True)
        order = torch.cat([torch.arange(*passage, device="cpu") for _, passage in ranked])
        order = order[~computed[order]]
        # Tokens that have not moved do not count against the budget.
        reached = moved[order].cumsum(0) <= left
        computed[order[reached]], skipped[order[~reached]] = True, True
    return Selection(computed & moved, skipped)


def soften(keys: torch.Tensor, slots: torch.Tensor) -> None:
    """Pull some keys towards their mean, so that no query attends to them as sharply."""
    chosen = keys[:, :, slots]
    keys[:, :, slots] = chosen.lerp_(chosen.mean(2, keepdim=True), _SOFTENING)


class PassageAttention(TorchFunctionMode):
    """While entered, sums the attention that this thread's forward passes give to each passage."""

    def __init__(self, passages: list[Span], tokens: int) -> None:
        super().__init__()
        self._ends = torch.tensor(passages, device="cpu").T
        self._tokens = tokens
        # This tensor follows each layer's device, so that no layer synchronises with the host.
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
        # Count only weights that have a column for each token of the prompt. A learned attention
        # sink, as in gpt-oss, adds one more column at the end.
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
    """The attention weights, which `scaled_dot_product_attention` computes but does not return."""
    grouped = query.unflatten(1, (key.shape[1], -1))
    scores = (grouped @ key[:, :, None].mT).flatten(1, 2).float()
    return torch.softmax(scores * (scale or query.shape[-1] ** -0.5) + attn_mask, -1)
