"""The loads and saves in flight. Each holds its blocks in vLLM's pool until every rank is done."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import tiffin
from tiffin import kv
from tiffin.vllm._internals.pool import BlockPool
from tiffin.vllm._lookups import Tracked
from tiffin.vllm._messages import DocumentMove, Load, Orders, Rank, Reports


@dataclass
class Transfer:
    tracked: Tracked
    start: int
    stop: int
    is_load: bool = False
    is_state: bool = False  # One snapshot, which is offered once.
    lease: kv.LeasedPrefix | None = None
    blocks: list[Any] = field(default_factory=list)  # vLLM's, each once.
    on_end: Callable[[bool], None] | None = None  # For documents: told whether all went well.


class Transfers:
    def __init__(self, pool: BlockPool, ranks: list[Rank]) -> None:
        self._pool = pool
        self._rank_numbers = {rank: number for number, rank in enumerate(ranks)}
        self._tracker = kv.JobTracker()
        self._running: dict[int, Transfer] = {}
        self._saved_blocks = 0
        self._unsent_loads: list[Load] = []
        self._unsent_saves: dict[int, kv.Plan] = {}
        self._unsent_documents: dict[int, DocumentMove] = {}
        self._must_drain = False

    def __len__(self) -> int:
        return len(self._running)

    @property
    def has_saves(self) -> bool:
        return self._saved_blocks > 0

    @property
    def is_behind(self) -> bool:
        """Whether saves hold so much of the pool that further ones should wait."""
        return self._saved_blocks > len(self._pool) // 2

    def start_load(self, transfer: Transfer, plan: kv.Plan | None, fails_by_block: bool) -> bool:
        """If False, the workers will report it as failed."""
        job = None if plan is None else self._start(transfer, plan)
        request_id = transfer.tracked.request.request_id
        plan, prefixes = None if job is None else plan, transfer.tracked.prefixes
        self._unsent_loads.append(Load(request_id, job, plan, fails_by_block, prefixes=prefixes))
        return job is not None

    def start_save(self, transfer: Transfer, plan: kv.Plan) -> bool:
        """False while a layer-wise load is still filling one of its pages."""
        job = self._start(transfer, plan)
        if job is not None:
            self._unsent_saves[job] = plan
            self._saved_blocks += len(transfer.blocks)
        return job is not None

    def start_documents(self, transfer: Transfer, move: DocumentMove) -> None:
        owner = transfer.tracked.request.request_id
        # No other job can be in its way: a load writes only new blocks, and a save follows a
        # forward pass, which has waited for any layer-wise load.
        job = self._tracker.start(owner, [], ranks=len(self._rank_numbers))
        self._hold(job, transfer, (block for table in move.blocks for block in table))
        if transfer.is_load:
            self._unsent_loads.append(Load(owner, job, None, False, move))
        else:
            self._unsent_documents[job] = move
            self._saved_blocks += len(transfer.blocks)

    def send_loads(self, orders: Orders) -> None:
        orders.loads, self._unsent_loads = self._unsent_loads, []
        orders.drain_saves, self._must_drain = self._must_drain, False

    def send_saves(self, orders: Orders) -> None:
        orders.document_saves, self._unsent_documents = self._unsent_documents, {}
        for job in list(self._unsent_saves):
            if (prefixes := self._running[job].tracked.prefixes) is not None:
                orders.scoped_saves[job] = self._unsent_saves.pop(job), prefixes
        if self._unsent_saves:
            orders.save_jobs = list(self._unsent_saves)
            orders.save = kv.Plan.joined(self._unsent_saves.values())
            self._unsent_saves = {}

    def hear(self, reports: Reports) -> list[tuple[Transfer, bool]]:
        """The transfers of blocks that have now ended on every rank, and whether all went well."""
        ends = (
            (job, self._tracker.finish(job, self._rank_numbers[rank], ok))
            for job, rank, ok in reports.ends
        )
        ended = [(self._release(job, end.ok), end.ok) for job, end in ends if end is not None]
        return [(transfer, ok) for transfer, ok in ended if transfer.on_end is None]

    def abandon(self, request_id: str) -> None:
        """End its leases. Its transfers hold their blocks, and so can run to their ends."""
        for job in self._tracker.abandon(request_id):
            self._running[job].lease = None

    def drop_unsent_saves(self, owner: Tracked | None = None) -> None:
        """Those of one request, or else all."""
        for unsent in (self._unsent_saves, self._unsent_documents):
            for job in list(unsent):
                tracked = self._running[job].tracked
                if owner is None or tracked is owner:
                    del unsent[job]
                    tracked.planned = tracked.saved = 0
                    self._give_up(job)

    def give_back_saved_blocks(self, also_sent: bool) -> None:
        """Unsent saves are dropped. The workers end the others before their next step."""
        self.drop_unsent_saves()
        for job, transfer in list(self._running.items()):
            if also_sent and not transfer.is_load:
                self._must_drain = True
                self._give_up(job)

    def _give_up(self, job: int) -> None:
        for rank in self._rank_numbers.values():
            self._tracker.finish(job, rank)
        self._release(job, ok=False)

    def _start(self, transfer: Transfer, plan: kv.Plan) -> int | None:
        pages, owner = plan.pages, transfer.tracked.request.request_id
        try:
            job = self._tracker.start(
                owner, pages, writes=transfer.is_load, ranks=len(self._rank_numbers)
            )
        except tiffin.Error:
            return None
        self._hold(job, transfer, pages)
        return job

    def _hold(self, job: int, transfer: Transfer, pages: Iterable[int]) -> None:
        transfer.blocks = self._pool.hold(pages)
        self._running[job] = transfer

    def _release(self, job: int, ok: bool) -> Transfer:
        transfer = self._running.pop(job)
        self._pool.release(transfer.blocks)
        self._saved_blocks -= 0 if transfer.is_load else len(transfer.blocks)
        transfer.lease = None
        if transfer.on_end is not None:
            transfer.on_end(ok)
        return transfer
