"""What the document service asks of an engine, and what the engine reports back.

docs/formats.md specifies both.
"""

import json
import re
from dataclasses import asdict, dataclass, field
from typing import Any

from tiffin._store import Store
from tiffin.errors import InvalidArgument

MODES = ("exact", "repair", "fast")
MAX_SPANS = 1024
REPORTS_NAMESPACE = "tiffin-reports"

Span = tuple[int, int]  # A document's first token in a prompt, and the one after its last.


@dataclass(frozen=True)
class Errand:
    """The `tiffin` member of a request's `kv_transfer_params`."""

    mode: str = "exact"
    share: float | None = None  # Of the documents' tokens, for `repair` to recompute.
    documents: tuple[Span, ...] = ()  # All before the first is their preamble.
    store: bool = False  # Store the only document.
    report: str | None = None  # The key under which to put a `Report`.

    def covered_by_prefix(self, tokens: int) -> list[int]:
        """How many tokens of each document lie within the prompt's first `tokens`."""
        return [max(0, min(stop, tokens) - start) for start, stop in self.documents]


@dataclass
class Report:
    mode: str  # The one that was used.
    fallback: str | None = None  # Why that is not the one asked for, or why nothing was stored.
    reused_tokens: int = 0
    document_tokens: list[int] = field(default_factory=list)  # Reused, for each span.
    # After `store`: where the KV is.
    namespace: str = ""
    keys: list[str] = field(default_factory=list)
    preamble_keys: list[str] = field(default_factory=list)  # Other documents need them too.

    def publish(self, store: Store, errand: Errand) -> None:
        if errand.report is not None:
            reports = store.namespace(REPORTS_NAMESPACE)
            reports.put(errand.report, json.dumps(asdict(self)).encode())


def read_errand(transfer_params: Any, prompt_tokens: int) -> Errand:
    """Raises `InvalidArgument`: a client may have sent anything."""
    given = transfer_params.get("tiffin") if isinstance(transfer_params, dict) else None
    if given is None:
        return Errand()
    names = vars(Errand()).keys()
    if not isinstance(given, dict) or given.keys() - names:
        raise InvalidArgument(f"kv_transfer_params.tiffin takes only {', '.join(names)}")
    errand = Errand(
        checked_mode(given.get("mode", "exact")),
        checked_share(given.get("share")),
        checked_spans(given.get("documents", ()), prompt_tokens),
        given.get("store", False),
        given.get("report"),
    )
    if not isinstance(errand.store, bool):
        raise InvalidArgument("store must be true or false")
    if errand.store and (errand.mode != "exact" or len(errand.documents) != 1):
        raise InvalidArgument("store needs the mode 'exact' and one document")
    if errand.report is not None and not (
        isinstance(errand.report, str) and re.fullmatch("[0-9a-f]{32}", errand.report)
    ):
        raise InvalidArgument("report must be 32 hexadecimal digits in lower case")
    return errand


def checked_mode(mode: Any) -> str:
    if not isinstance(mode, str) or mode not in MODES:
        raise InvalidArgument(f"mode is {mode!r:.40}; give 'exact', 'repair' or 'fast'")
    return mode


def checked_share(share: Any) -> float | None:
    if share is None:
        return None
    if isinstance(share, bool) or not isinstance(share, int | float) or not 0 <= share <= 1:
        raise InvalidArgument(f"share is {share!r:.40}; give a number from 0 to 1")
    return float(share)


def checked_spans(spans: Any, prompt_tokens: int) -> tuple[Span, ...]:
    if not isinstance(spans, list | tuple) or len(spans) > MAX_SPANS:
        raise InvalidArgument(f"documents must be a list of up to {MAX_SPANS} [start, stop]")
    end = 0
    for span in spans:
        is_pair = isinstance(span, list | tuple) and [type(at) for at in span] == [int, int]
        if not is_pair or not end <= span[0] < span[1] <= prompt_tokens:
            raise InvalidArgument(
                f"documents has {span!r:.40}; give [start, stop] in order, without overlap, "
                f"within the prompt's {prompt_tokens} tokens"
            )
        end = span[1]
    return tuple((start, stop) for start, stop in spans)
