"""What the connector needs to know of an engine's configuration."""

from dataclasses import dataclass

from tiffin.vllm._messages import Rank


@dataclass(frozen=True)
class WeightSource:
    """Where a model's weights were loaded from."""

    name: str  # A path, or a repository of the hub.
    commit: str | None  # Of that repository, as vLLM resolved it before it loaded.
    download_folder: str | None
    is_files: bool  # False for random weights, and for those that are streamed from elsewhere.
    chosen_at: int  # A time before the load, in nanoseconds since 1970.


@dataclass(frozen=True)
class Engine:
    ranks: frozenset[Rank]
    may_span_hosts: bool
    is_consumer: bool
    is_producer: bool
    block_tokens: tuple[int, ...]  # For each of vLLM's cache groups.
    lookahead: int  # A draft model's KV for a token depends on this many tokens after it.
    is_kv_unsplit: bool  # Any number of tensor ranks would each hold all the KV, as with MLA.
    media_refusal: str  # Why the content of media is not known, if it is not.
    sources: tuple[WeightSource, ...]  # The model's, and then a draft model's.
