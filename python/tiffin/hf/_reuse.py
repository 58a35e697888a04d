"""The results that `CachedModel.generate` reports in `last`."""

from dataclasses import dataclass, field

from tiffin.errors import Error


class Bypass(Exception):
    """The call must run without the store. The message gives the reason."""


@dataclass(frozen=True)
class DocumentReuse:
    start: int  # An index into the row's tokens, not counting padding.
    stop: int
    reused_tokens: int  # The tokens that this call did not compute.
    row: int = 0


@dataclass
class Reuse:
    """What the store did for one call of `generate`. Tokens are summed over a batch's rows."""

    prompt_tokens: int = 0
    reused_tokens: int = 0
    stored_tokens: int = 0  # The tokens of prompt and answer that the next turn can reuse.
    load_seconds: float = 0.0
    save_seconds: float = 0.0
    bypassed: str | None = None  # Why the call ran without the store.
    error: Error | None = None  # A failure of the store, which cost only recomputation.
    mode: str = "exact"  # The mode that was actually used.
    fallback: str | None = None  # Why the requested mode was not used.
    documents: list[DocumentReuse] = field(default_factory=list)
    prefix_namespace: str | None = None  # The prefixes' namespace, if not the store's own.
