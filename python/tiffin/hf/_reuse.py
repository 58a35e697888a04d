"""What a call of `generate` reports."""

from dataclasses import dataclass, field

from tiffin.errors import Error


class Bypass(Exception):
    """The call must run without the store. The message says why."""


@dataclass(frozen=True)
class DocumentReuse:
    start: int  # Among its row's tokens, without the padding.
    stop: int
    reused_tokens: int  # Not computed in this call.
    row: int = 0


@dataclass
class Reuse:
    """What the store did for one call of `generate`. Tokens are summed over a batch's rows."""

    prompt_tokens: int = 0
    reused_tokens: int = 0
    stored_tokens: int = 0  # Of prompt and answer: what the next turn can reuse.
    load_seconds: float = 0.0
    save_seconds: float = 0.0
    bypassed: str | None = None  # Why the call ran without the store.
    error: Error | None = None  # A failure of the store, which cost only recomputation.
    mode: str = "exact"  # The one that was used.
    fallback: str | None = None  # Why that is not the one asked for.
    documents: list[DocumentReuse] = field(default_factory=list)
    prefix_namespace: str | None = None  # Where the prefixes are, if not in the store's own.
