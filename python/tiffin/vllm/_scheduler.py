"""The scheduler's side: decides what each request loads and saves."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

import tiffin
from tiffin import kv
from tiffin._adapter.client import ReconnectingClient
from tiffin.vllm._counts import Counts
from tiffin.vllm._documents import Documents
from tiffin.vllm._engine import Engine
from tiffin.vllm._events import Announcer
from tiffin.vllm._identity import Identity
from tiffin.vllm._internals.events import EventMaker
from tiffin.vllm._internals.pool import BlockPool
from tiffin.vllm._internals.requests import has_failed
from tiffin.vllm._internals.workers import Effect, Workers
from tiffin.vllm._keys import Keys
from tiffin.vllm._log import warn
from tiffin.vllm._lookups import Lookups, Tracked, Weights
from tiffin.vllm._messages import Orders, Reports, Setup
from tiffin.vllm._params import is_handed_off, is_pulled, params_of
from tiffin.vllm._provenance import Provenance
from tiffin.vllm._settings import Settings
from tiffin.vllm._transfers import Transfer, Transfers

BlockIds = Sequence[Sequence[int]]  # For each of vLLM's groups.


class Scheduler:
    """For vLLM's scheduling thread. Only `reset` waits for the node.

    It waits for the workers after anything that may have changed their model or adapters.
    """

    def __init__(
        self,
        engine: Engine,
        pool: BlockPool,
        events: EventMaker,
        workers: Workers,
        settings: Settings,
        setup: Setup,
        client: ReconnectingClient,
        is_alone: bool,
    ) -> None:
        self.counts = Counts()
        self._engine = engine
        self._pool = pool
        self._settings = settings
        self._setup = setup
        self._unsent_setup: Setup | None = setup
        self._client = client
        self._identity = identity = Identity(engine, setup.layout, settings, workers, client)
        self._provenance = Provenance(identity.namespace, is_alone)
        self._lookups = Lookups(engine, setup.layout, identity, settings, client, self.counts)
        self._transfers = Transfers(pool, list(setup.duties))
        self._documents = Documents(engine, settings, setup, client, self._lookups, self._transfers)
        self._announcer = Announcer(events, setup, client) if events.is_enabled else None
        self._tracked: dict[str, Tracked] = {}
        # Requests in a step that may have loaded adapters, with their starts and preemptions.
        self._unconfirmed: list[tuple[Tracked, int, int]] = []
        workers.watch_calls(self._before_call)
        pool.watch_resets(self._before_pool_reset, self._after_pool_reset)

    def track(self, request: Any) -> Tracked:
        if (known := self._tracked.get(request.request_id)) is not None:
            return known
        if not self._tracked:
            self._identity.note_end_of_idling()
        wishes = params_of(request)
        expected = wishes.get("tiffin_tokens")
        tracked = self._tracked[request.request_id] = Tracked(
            request,
            loads=self._engine.is_consumer and not wishes.get("skip_load"),
            saves=self._engine.is_producer and not wishes.get("skip_save"),
            expected=expected if isinstance(expected, int) else 0,
        )
        self._lookups.start_keys(tracked)
        self._documents.receive(tracked)
        return tracked

    def may_load(self, request: Any) -> bool:
        # `MultiConnector` takes the first child's hit, however short, and waits for every lookup.
        # So a request whose whole prompt another connector will bring is left to that one.
        is_ours = not request.skip_reading_external_kv and not is_pulled(request)
        return self.track(request).loads and is_ours

    def match(self, request: Any, local_tokens: int) -> int | None:
        """The tokens that can be loaded after the engine's own. None: ask again later."""
        tracked = self.track(request)
        self._check_model()
        self._check_adapters()
        namespace = self._identity.namespace
        if tracked.is_stitched:
            return self._documents.match(request.request_id, local_tokens, namespace)
        if not self._documents.is_ready(request.request_id):
            return None
        if not self.may_load(request) or local_tokens % self._setup.layout.alignment:
            return 0
        if not self._identity.is_known:
            return 0
        hit = self._lookups.ask(tracked, local_tokens, namespace)
        return None if hit is None else hit.stop - hit.start

    def admit(self, request: Any, blocks: Any, tokens_to_load: int) -> None:
        tracked = self.track(request)
        tracked.computed = 0
        if tracked.is_stitched:
            self._documents.admit(request.request_id, blocks, tokens_to_load)
            self.counts.add(hit_tokens=tokens_to_load)
        if (hit := self._lookups.take(request.request_id)) is None:
            return
        # What the engine has but the store lacks is saved, unless a load lies after it.
        tracked.planned = tracked.saved = hit.start + tokens_to_load if tokens_to_load else 0
        if tokens_to_load:
            self._load(
                Transfer(tracked, hit.start, tracked.saved, is_load=True, lease=hit.lease), blocks
            )

    def orders_for(self, step: Any) -> Orders:
        if step.num_scheduled_tokens:  # Otherwise the engine may be asleep.
            self._check_model()
        self._check_adapters()
        orders = Orders(self._identity.namespace, self._unsent_setup)
        self._unsent_setup = None
        running = [
            self._tracked[name] for name in step.num_scheduled_tokens if name in self._tracked
        ]
        # Loading one adapter may evict another of the same step, which is then loaded again. So
        # such a step's saves wait until the workers have said what they loaded.
        loads_adapters = any(self._loads_adapter(tracked.request) for tracked in running)
        if loads_adapters:
            self._transfers.send_saves(orders)
            self._identity.adapters_are_due = True
        for tracked in running:
            self._plan_step(tracked, step, loads_adapters)
        for request_id, offers in step.kv_connector_block_state.boundary_state_offloads.items():
            for source, block, tokens in offers if request_id in self._tracked else ():
                self._save_state(self._tracked[request_id], source, block, tokens)
        if not loads_adapters:
            self._transfers.send_saves(orders)
        self._transfers.send_loads(orders)
        self._lookups.next_step()
        self._identity.retry()
        return orders

    def hear(self, reports: Reports) -> None:
        for transfer, ok in self._transfers.hear(reports):
            tracked = transfer.tracked
            if not ok and transfer.is_load:
                tracked.give_up_loading()
            elif not ok and not transfer.is_state:
                tracked.saved = min(tracked.saved, transfer.start)
            if tracked.prefixes is not None:
                continue  # No router can know the salt of these blocks.
            if self._announcer is not None and (keys := tracked.current_keys()) is not None:
                namespace, prompt = self._identity.namespace, keys.prompt(tracked.request)
                self._announcer.note(
                    namespace, tracked.request, prompt, transfer.start, transfer.stop
                )

    def finish(self, request: Any, block_ids: BlockIds) -> int | None:
        """If this was a prefill for a decoding engine, returns the tokens that it will find."""
        self._confirm_steps()
        self._lookups.take(request.request_id)
        self._documents.finish(request.request_id)
        tracked = self._tracked.pop(request.request_id, None)
        if tracked is None:
            return None
        # The last token was sampled, but never run.
        computed = min(tracked.computed, request.num_computed_tokens, request.num_tokens - 1)
        stop = self._savable(tracked, computed)
        if stop > tracked.saved and not has_failed(request):
            self._save(tracked, stop, block_ids)
        self._transfers.abandon(request.request_id)
        return tracked.saved if is_handed_off(request) else None

    def reset(self, invalidates: bool) -> None:
        self._identity.note_connector_reset()
        self._lookups.forget_all()
        self._transfers.drop_unsent_saves()
        if invalidates:
            self._identity.invalidate()
            if self._announcer is not None:
                self._announcer.withdraw_all()

    def take_events(self) -> list[Any]:
        return [] if self._announcer is None else self._announcer.take(self._identity.namespace)

    @property
    def has_work(self) -> bool:
        return len(self._transfers) > 0 or (self._announcer is not None and self._announcer.is_busy)

    @property
    def will_free_blocks(self) -> bool:
        return self._transfers.has_saves

    def close(self) -> None:
        for part in (self._lookups, self._identity, self._announcer, self._documents):
            if part is not None:
                part.close()

    def _before_call(self, effect: Effect) -> None:
        self._confirm_steps()
        if effect is Effect.CLEARS_ENCODER_CACHE:
            self._provenance.clear_encoder_outputs()
        else:
            self._identity.note_call(effect)

    def _check_model(self) -> None:
        self._confirm_steps()
        if not self._identity.check_model():
            return
        # These would go to the new namespace.
        self._transfers.drop_unsent_saves()
        self._lookups.forget_all()
        for request_id, tracked in self._tracked.items():
            tracked.planned = tracked.saved = 0
            self._documents.forget_search(request_id)
            if tracked.prefixes is not None:
                self._lookups.start_keys(tracked)
        if self._announcer is not None:
            self._announcer.withdraw_all()

    def _confirm_steps(self) -> None:
        if self._unconfirmed:
            self._check_adapters()

    def _check_adapters(self) -> None:
        if not self._identity.adapters_are_due:
            return
        before = self._identity.adapters
        self._identity.check_adapters()
        steps, self._unconfirmed = self._unconfirmed, []
        for tracked, start, preemptions in steps:
            tracked.is_unconfirmed = False
            self._provenance.note(tracked, start, preemptions, self._weights_for(tracked.request))
            if self._keys_of_kv(tracked) is None:
                self._transfers.drop_unsent_saves(tracked)
        for request_id, tracked in self._tracked.items():
            if self._has_outdated_adapter(tracked, before):
                tracked.planned = tracked.saved = 0
                self._documents.forget_search(request_id)
                self._lookups.start_keys(tracked)

    def _has_outdated_adapter(self, tracked: Tracked, before: Mapping[int, str | None]) -> bool:
        """Whether the workers' adapters, which were `before`, have changed under its keys."""
        lora, now = tracked.request.lora_request, self._identity.adapters
        if lora is None or before.get(lora.lora_int_id, "") == now.get(lora.lora_int_id, ""):
            return False
        if (keys := tracked.current_keys()) is None or keys.adapter is None:
            return True
        if lora.lora_int_id in now and not lora.load_inplace:
            return keys.adapter.digest != now[lora.lora_int_id]
        return not keys.adapter.is_in_files or not keys.adapter.is_sure()

    def _loads_adapter(self, request: Any) -> bool:
        lora = request.lora_request
        return lora is not None and (
            lora.load_inplace or lora.lora_int_id not in self._identity.adapters
        )

    def _weights_for(self, request: Any) -> Weights | None:
        """What the workers compute a request with now. None if that is not known."""
        lora = request.lora_request
        adapter = None if lora is None else self._identity.adapters.get(lora.lora_int_id)
        if not self._identity.is_known or (lora is not None and adapter is None):
            return None
        return Weights(self._identity.namespace, adapter)

    def _keys_of_kv(self, tracked: Tracked) -> Keys | None:
        """Its keys, if they name what computed its KV. An unconfirmed step is checked later."""
        if (keys := tracked.current_keys()) is None or not self._identity.is_known:
            return None
        named = Weights(self._identity.namespace, keys.adapter_digest)
        return keys if tracked.is_unconfirmed or tracked.weights == named else None

    def _plan_step(self, tracked: Tracked, step: Any, loads_adapters: bool) -> None:
        request, state = tracked.request, step.kv_connector_block_state
        start, preemptions = request.num_computed_tokens, request.num_preemptions
        if loads_adapters and request.lora_request is not None:
            tracked.is_unconfirmed = True
            self._unconfirmed.append((tracked, start, preemptions))
        else:
            self._provenance.note(tracked, start, preemptions, self._weights_for(request))
        tracked.computed = start + step.num_scheduled_tokens[request.request_id]
        if (stop := self._savable(tracked, tracked.computed)) > tracked.planned:
            self._save(tracked, stop, state.get_block_ids(request.request_id))
        may_save = self._keys_of_kv(tracked) is not None
        self._documents.note_step(request.request_id, state, self._identity.namespace, may_save)

    def _before_pool_reset(self) -> None:
        """vLLM resets its pool only if no block is held.

        An engine that is not stepping never hears that its last saves have ended, so without this
        it could not be reset, or put to sleep.
        """
        self._confirm_steps()
        self._transfers.give_back_saved_blocks(also_sent=self._pool.can_drain_before_reuse)

    def _after_pool_reset(self, succeeded: bool) -> None:
        self._identity.note_pool_reset()
        if succeeded:
            self._provenance.clear_prefixes()
            if self._announcer is not None:
                self._announcer.repeat_all()

    def _tables(self, block_ids: BlockIds) -> list[Any]:
        tables = (np.asarray(block_ids[source], np.int64) for source in self._setup.sources)
        return [np.where(table == self._pool.null_block, -1, table) for table in tables]

    def _load(self, transfer: Transfer, blocks: Any) -> None:
        tracked, groups = transfer.tracked, self._setup.layout.groups
        self.counts.add(hit_tokens=transfer.stop - transfer.start)
        keys, plan = tracked.current_keys(), None
        weights = None if keys is None else Weights(self._identity.namespace, keys.adapter_digest)
        self._provenance.note(tracked, transfer.start, tracked.request.num_preemptions, weights)
        if keys is not None and transfer.stop % self._setup.layout.alignment == 0:
            with contextlib.suppress(tiffin.InvalidArgument):
                tables = self._tables(blocks.get_block_ids())
                plan = kv.Plan.for_load(
                    keys.prompt(tracked.request), tables, start=transfer.start, stop=transfer.stop
                )
        # vLLM can go on from the first bad block only where that needs no earlier window or state.
        by_block = len(self._engine.block_tokens) == 1 and groups[0].attention is kv.Attention.FULL
        if not self._transfers.start_load(transfer, plan, by_block):
            tracked.give_up_loading()

    def _savable(self, tracked: Tracked, computed: int) -> int:
        """Where the blocks end whose KV is computed, and whose tokens are sure."""
        if not tracked.saves or tracked.is_stitched or (keys := self._keys_of_kv(tracked)) is None:
            return 0
        request = tracked.request
        known = request.num_tokens if self._settings.save_generated else request.num_prompt_tokens
        tokens = max(0, min(computed, known - self._engine.lookahead, keys.limit))
        return int(tokens - tokens % self._setup.layout.alignment)

    def _save(self, tracked: Tracked, stop: int, block_ids: BlockIds) -> None:
        if self._transfers.is_behind or self._client.circuit_open:
            return
        # A recurrent group's table does not say which of its blocks are snapshots.
        tables = [
            None if group.attention is kv.Attention.RECURRENT else table
            for group, table in zip(self._setup.layout.groups, self._tables(block_ids), strict=True)
        ]
        if self._start_save(Transfer(tracked, tracked.saved, stop), tables):
            tracked.planned = tracked.saved = stop

    def _save_state(self, tracked: Tracked, source: int, block: int, tokens: int) -> None:
        layout = self._setup.layout
        if (
            tokens > 0
            and self._savable(tracked, tokens) == tokens
            and not self._transfers.is_behind
        ):
            tables = [
                [-1] * (tokens // group.block_tokens - 1) + [block] if own == source else None
                for own, group in zip(self._setup.sources, layout.groups, strict=True)
            ]
            self._start_save(
                Transfer(tracked, tokens - layout.alignment, tokens, is_state=True), tables
            )

    def _start_save(self, transfer: Transfer, tables: list[Any]) -> bool:
        if (keys := transfer.tracked.current_keys()) is None:
            return False
        prompt = keys.prompt(transfer.tracked.request)
        try:
            plan = kv.Plan.for_save(prompt, tables, start=transfer.start, stop=transfer.stop)
        except tiffin.InvalidArgument as error:
            warn("tables", "a request's blocks are not saved: %s", error)
            return False
        return not plan or self._transfers.start_save(transfer, plan)
