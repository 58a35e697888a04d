"""Documents: KV that is computed once behind a preamble, and loaded at any position."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tiffin import _native


@dataclass(frozen=True)
class Rotary:
    """The elements from `start` on in each row turn in pairs, by position times frequency.

    Pairs are neighbours if `interleaved`, and otherwise half of `size` apart, as in NeoX. `size`
    is twice the number of frequencies; give it to have that checked.
    """

    frequencies: Sequence[float]
    start: int = 0
    interleaved: bool = False
    size: int | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "frequencies", tuple(map(float, self.frequencies)))
        if self.size is None:
            object.__setattr__(self, "size", 2 * len(self.frequencies))


@dataclass(frozen=True)
class TokenTensor:
    """`[pages, heads, tokens, width]`, with any strides but a contiguous last axis."""

    tensor: Any
    rotary: Rotary | None = None  # Only in float32, float16 and bfloat16.
    table: int = 0  # Which of a call's page tables it follows.

    @property
    def dtype(self) -> str:
        return str(getattr(self.tensor, "dtype", "uint8")).removeprefix("torch.")


class DocumentPages:
    """One rank's cache, token by token.

    `model` must tell any two sets of weights apart, and `part` the ranks that hold different KV.
    """

    def __init__(self, model: str, tensors: Sequence[TokenTensor], part: str = "") -> None:
        self._native = _native.DocumentPages(model, part, tensors)

    @property
    def format(self) -> str:
        """A digest of all that gives stored bytes their meaning, which the page size does not."""
        return self._native.format

    def mark(self) -> Any:
        """For `after=`: the work that the current GPU stream has been given. None on the CPU."""
        return self._native.mark()


@dataclass(frozen=True, init=False)
class Document:
    """Names the KV of `tokens`, as computed right behind `preamble`. It keeps neither."""

    digest: bytes
    origin: int  # The preamble's length.
    length: int

    def __init__(
        self,
        tokens: Any,
        preamble: Any = (),
        adapter: str | bytes | None = None,
        salt: str | bytes | None = None,
    ) -> None:
        object.__setattr__(self, "digest", _native.document_digest(tokens, preamble, adapter, salt))
        object.__setattr__(self, "origin", len(preamble))
        object.__setattr__(self, "length", len(tokens))

    def __len__(self) -> int:
        return self.length

    def keys(self, pages_format: str) -> list[str]:
        """The named keys of its KV, for `DocumentPages.format`."""
        return _native.document_keys(self, pages_format)
