"""What the scheduler and the workers tell each other."""

from dataclasses import dataclass, field

from tiffin import kv
from tiffin._errands import PrefixScope

Rank = tuple[int, int]  # A pipeline stage, and a tensor-parallel rank in it.


@dataclass(frozen=True)
class Part:
    """Layers of one of vLLM's cache groups whose pages are alike, as one rank has them."""

    source: int  # The number of vLLM's group.
    group: kv.Group  # As if no other rank existed.
    share: tuple[int, int]  # Which heads and which tokens. Ranks with equal ones hold the same.


@dataclass
class RankCache:
    parts: list[Part] = field(default_factory=list)
    refusal: str = ""  # Why this rank cannot use the store.
    document_format: str = ""
    document_refusal: str = ""  # Why it cannot move documents.
    rotates: bool = False  # Some layer's keys turn with their position.
    host: str = ""
    marker: str = ""  # A key that it has put, if the engine may span several hosts.


@dataclass(frozen=True)
class ModelState:
    """The model that one rank holds."""

    code: str  # A digest of what it runs, and of the variables that steer that.
    weights: str  # A digest of its share of the weights.
    gap: str  # Why that does not cover all of them, if it does not.


@dataclass(frozen=True)
class Duty:
    """What a rank does for one group of the layout."""

    part: int  # Among those that it described.
    shard: int
    saves: bool  # One of the ranks that hold a shard does.


@dataclass(frozen=True)
class Setup:
    layout: kv.Layout
    sources: list[int]  # For each of its groups, vLLM's.
    duties: dict[Rank, list[Duty | None]]
    document_formats: dict[Rank, str]  # Of ranks with the same one, the first saves.
    document_refusal: str


@dataclass(frozen=True)
class DocumentMove:
    """Documents that fill the tokens from `start` to `stop`."""

    placed: list[tuple[kv.Document, int]]  # Each with its position.
    blocks: list[list[int]]  # For each of vLLM's groups, from the prompt's first token.
    start: int
    stop: int


@dataclass(frozen=True)
class Load:
    request_id: str
    job: int | None  # None, with no plan, for a load that is to be reported as failed.
    plan: kv.Plan | None
    fails_by_block: bool
    documents: DocumentMove | None = None  # In place of a plan.
    prefixes: PrefixScope | None = None  # Where the plan's blocks are, if not with all others.


@dataclass
class Orders:
    """For one step."""

    namespace: str = ""
    setup: Setup | None = None
    drain_saves: bool = False  # Their pages have been given back, so they must end first.
    loads: list[Load] = field(default_factory=list)
    save_jobs: list[int] = field(default_factory=list)
    save: kv.Plan | None = None  # Of all those jobs.
    document_saves: dict[int, DocumentMove] = field(default_factory=dict)  # By job.
    scoped_saves: dict[int, tuple[kv.Plan, PrefixScope]] = field(default_factory=dict)  # By job.


@dataclass
class Reports:
    ends: list[tuple[int, Rank, bool]]  # A job, and whether all went well on that rank.

    def aggregate(self, other: "Reports") -> "Reports":
        return Reports(self.ends + other.ends)
