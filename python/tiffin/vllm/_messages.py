"""The messages between the scheduler-side and the worker-side connector."""

from dataclasses import dataclass, field

from tiffin import kv
from tiffin._document_request import PrefixScope

Rank = tuple[int, int]  # The pipeline stage, and the tensor-parallel rank within it.
ShardCoords = tuple[int, int]  # A head shard and a token shard. Equal values mean equal bytes.


@dataclass(frozen=True)
class CachePart:
    """The layers of one KV cache group that have identical page formats on one rank."""

    group_id: int  # The index of vLLM's KV cache group.
    group: kv.Group  # Described as if this were the only rank.
    shard_coords: ShardCoords


@dataclass
class HandshakeMetadata:
    """One worker's description of its KV cache."""

    parts: list[CachePart] = field(default_factory=list)
    refusal: str = ""  # If set, why this rank cannot use the store.
    document_format: str = ""
    document_refusal: str = ""  # If set, why this rank cannot transfer documents.
    has_rope: bool = False  # At least one layer applies RoPE to its keys.
    host: str = ""
    marker: str = ""  # A key that this rank has put, if the engine may span several hosts.


@dataclass(frozen=True)
class ModelState:
    """Identifies the model on one rank."""

    code: str  # A digest of the code, and of the environment variables that affect it.
    weights: str  # A digest of this rank's shard of the weights.
    coverage_gap: str  # If set, why that digest does not cover all weights.


@dataclass(frozen=True)
class ShardAssignment:
    """The shard that one rank transfers for one layout group."""

    part: int  # An index into the rank's `HandshakeMetadata.parts`.
    shard: int
    saves: bool  # True on exactly one of the ranks that hold the shard.
    is_shared: bool  # Another rank on the same host holds the shard too.


@dataclass(frozen=True)
class TransferSetup:
    """The layout and shard assignments that the scheduler derives from all handshakes."""

    layout: kv.Layout
    group_ids: list[int]  # The KV cache group of each layout group.
    assignments: dict[Rank, list[ShardAssignment | None]]
    document_formats: dict[Rank, str]  # Among ranks with the same format, the first saves.
    document_refusal: str


@dataclass(frozen=True)
class DocumentTransfer:
    """Documents that fill the tokens from `start` to `stop`."""

    placed: list[tuple[kv.Document, int]]  # Each with its position.
    blocks: list[list[int]]  # The block table of each KV cache group, from the first token.
    start: int
    stop: int


@dataclass(frozen=True)
class Load:
    request_id: str
    job: int | None  # None, with no plan, if the load must be reported as failed.
    plan: kv.Plan | None
    fails_by_block: bool
    documents: DocumentTransfer | None = None  # Replaces `plan`.
    prefixes: PrefixScope | None = None  # If set, replaces the engine's namespace.


@dataclass
class ConnectorMetadata:
    """The transfers that the workers start in one step."""

    namespace: str = ""
    setup: TransferSetup | None = None
    drain_saves: bool = False  # The blocks of running saves were freed, so those must end first.
    loads: list[Load] = field(default_factory=list)
    save_jobs: list[int] = field(default_factory=list)
    save: kv.Plan | None = None  # The joined plan of `save_jobs`.
    document_saves: dict[int, DocumentTransfer] = field(default_factory=dict)  # By job.
    scoped_saves: dict[int, tuple[kv.Plan, PrefixScope]] = field(default_factory=dict)  # By job.


@dataclass
class WorkerMetadata:
    """The transfers that have ended on the workers."""

    ends: list[tuple[int, Rank, bool]]  # The job, the rank, and whether it succeeded there.

    def aggregate(self, other: "WorkerMetadata") -> "WorkerMetadata":
        return WorkerMetadata(self.ends + other.ends)
