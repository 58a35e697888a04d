"""What the connector needs to know of an engine's configuration."""

from dataclasses import dataclass

from tiffin.vllm._messages import Rank


@dataclass(frozen=True)
class WeightSource:
    """Where a model's weights were loaded from."""

    name: str  # A path, or a repository of the hub.
    revision: str | None
    download_folder: str | None
    is_files: bool  # False for random weights, and for those that are streamed from elsewhere.


@dataclass(frozen=True)
class Engine:
    ranks: frozenset[Rank]
    may_span_hosts: bool
    is_consumer: bool
    is_producer: bool
    block_tokens: tuple[int, ...]  # For each of vLLM's cache groups.
    lookahead: int  # A draft model's KV for a token depends on this many tokens after it.
    media_are_hashed: bool
