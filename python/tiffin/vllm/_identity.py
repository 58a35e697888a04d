"""Tracks which weights and code the workers run, and derives the blocks' namespace from them."""

import contextlib
import hashlib
import secrets
from collections import deque
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor

import tiffin
from tiffin import kv
from tiffin._adapter.client import ReconnectingClient
from tiffin.vllm._engine_info import EngineInfo
from tiffin.vllm._files import model_files
from tiffin.vllm._internals.workers import RpcEffect, WorkerRpc
from tiffin.vllm._log import log
from tiffin.vllm._messages import ModelState
from tiffin.vllm._settings import Settings

_MAX_NAMESPACES = 64


class ModelIdentity:
    """Runs on vLLM's scheduler thread.

    An event that may change the model only marks a check as due. The check runs at the next lookup
    or step, so a burst of updates costs one check, and the engine is awake for it.

    A change that checksums cannot detect starts a new generation. The generation is part of the
    namespace, and is normally random, so that no other engine shares this one's blocks. The setting
    `update_series` names a training run whose engines all apply the same updates, with one
    connector reset for each. After a reset, the generation is then that name and the number of
    resets, so those engines keep sharing.
    """

    def __init__(
        self,
        engine: EngineInfo,
        layout: kv.Layout,
        settings: Settings,
        workers: WorkerRpc,
        client: ReconnectingClient,
    ) -> None:
        self.namespace = ""
        self.is_known = False  # While False, nothing may be loaded or saved.
        # The digest of each loaded LoRA adapter, by its id. If it is None, the adapter cannot be
        # identified, and its requests skip the store.
        self.adapters: Mapping[int, str | None] = {}
        self.adapters_are_due = True
        self._engine = engine
        self._settings = settings
        self._workers = workers
        self._client = client
        self._prefix = f"{settings.namespace}/{layout.digest.hex()}"
        self._files: list[str | None] | None = None
        self._first_models: list[ModelState] | None = None  # Empty if the first check failed.
        self._generation = ""
        self._resets = 0
        self._last_warning = ""
        # True if code outside vLLM can reach the model, and so can modify it without an RPC.
        self._is_exposed = workers.are_in_callers_process
        # Events since the last check.
        self._is_due = True
        self._was_written = self._was_reset = self._was_invalidated = False
        # The checksums at the last invalidation or, before there is one, at the first check.
        self._models_when_invalidated: list[ModelState] | None = None
        # Namespaces since the last invalidation.
        self._used: deque[str] = deque(maxlen=_MAX_NAMESPACES)
        self._to_invalidate: deque[str] = deque(maxlen=_MAX_NAMESPACES)
        self._thread = ThreadPoolExecutor(1, "tiffin-reset")
        self._retry: Future[None] | None = None
        self.check_model()

    def on_rpc(self, effect: RpcEffect) -> None:
        self.adapters_are_due = True
        self._is_exposed |= effect is RpcEffect.ANYTHING
        if effect is RpcEffect.UPDATES_WEIGHTS:
            self._is_due = self._was_written = True
        elif effect in (RpcEffect.ANYTHING, RpcEffect.RESTORES_WEIGHTS):
            self._schedule_check(is_written=effect is RpcEffect.ANYTHING)

    def on_end_of_idle(self) -> None:
        """A request has reached an engine that had none, so its caller may have edited the model.

        This happens routinely and is no evidence of a write. Counting it as one would start a new
        generation every time for a model whose checksums do not cover all its weights.
        """
        if self._is_exposed:
            self._schedule_check(is_written=False)

    def on_prefix_cache_reset(self) -> None:
        """A prefix cache reset is the only call that vLLM requires after a weight change."""
        self._schedule_check(is_written=self._is_exposed)

    def on_connector_reset(self) -> None:
        """Count a reset for `update_series`.

        The scheduler then also calls `invalidate`, which makes a check due, unless the reset came
        from a pause of the engine. A pause does not change the weights.
        """
        self._resets += 1
        self._was_reset = True

    def invalidate(self) -> None:
        """Drop this engine's blocks for all engines. Blocks for up to the timeout."""
        self._is_due = self._was_invalidated = True
        self._to_invalidate += dict.fromkeys([*self._used, self.namespace])
        self._used.clear()
        self._thread.submit(self._invalidate_pending).result()

    def check_model(self) -> bool:
        """If a check is due, checksum the workers' weights. True if the namespace changed."""
        if not self._is_due:
            return False
        self._is_due, self.adapters_are_due = False, True
        before = self.namespace
        try:
            name, self.is_known = self._namespace_suffix(), True
        except tiffin.InvalidArgument as error:
            name, self.is_known = secrets.token_hex(16), False
            self._first_models = self._first_models or []
            self._warn(f"the store is not used while {error}")
        self.namespace = f"{self._prefix}/{name}"
        if self.is_known and self.namespace not in self._used:
            self._used.append(self.namespace)
        return self.namespace != before

    def check_adapters(self) -> None:
        self.adapters_are_due = False
        try:
            self.adapters = self._workers.adapters()
        except tiffin.InvalidArgument as error:
            self.adapters = dict.fromkeys(self.adapters)
            self._warn(f"requests for adapters skip the store, because {error}")

    def retry(self) -> None:
        """Retry, in the background, the invalidations that failed while the node was down."""
        if self._to_invalidate and (self._retry is None or self._retry.done()):
            self._retry = self._thread.submit(self._invalidate_pending)

    def close(self) -> None:
        self._thread.shutdown(wait=False)
        self._workers.close()

    def _schedule_check(self, is_written: bool) -> None:
        self.adapters_are_due = True
        if not self._settings.frozen_weights:
            self._is_due = True
            self._was_written |= is_written

    def _namespace_suffix(self) -> str:
        models = self._workers.models()
        if self._first_models is None:
            self._first_models = models
        # Why the checksums miss some of the weights, or empty if they cover all of them.
        gap = next((model.coverage_gap for model in models if model.coverage_gap), "")
        if gap and not self._has_origin():
            raise tiffin.InvalidArgument(
                f"{gap}, and the model's files cannot be read or are newer than the engine; name "
                "the weights with the setting `revision`"
            )
        # Users invalidate after changing the model. If the checksums differ from those at the last
        # invalidation, they account for the change, even if an earlier check has seen it already.
        # If not, the user may only have wanted an empty cache, but the safe assumption is a change
        # that checksums cannot detect.
        if self._was_invalidated and models == self._models_when_invalidated:
            self._begin_generation("its connector was reset though its weights look the same")
        elif gap and (self._was_written or self._was_invalidated):
            self._begin_generation(f"its weights may have changed, and {gap}")
        if self._was_invalidated or self._models_when_invalidated is None:
            self._models_when_invalidated = models
        self._was_written = self._was_reset = self._was_invalidated = False
        # Each rank checksums its own shard of the weights, so the checksums differ between
        # tensor-parallel sizes. With MLA and the like, every rank holds the whole KV at any size,
        # including 1. So that such engines share blocks, their weights are identified by their
        # origin (the files or `revision`) instead, for as long as they are unmodified.
        by_origin = (
            self._engine.is_kv_unsplit and models == self._first_models and self._has_origin()
        )
        hashed = [
            sorted({model.code for model in models}),
            None if by_origin else [model.weights for model in models],
            self._files if by_origin or gap else None,
            self._settings.revision,
            self._generation,
        ]
        return hashlib.sha256(repr(hashed).encode()).hexdigest()[:32]

    def _has_origin(self) -> bool:
        """Whether a revision or the model's files identify the weights loaded at start-up."""
        if self._files is None:
            sources = () if self._settings.revision else self._engine.sources
            self._files = [model_files(source) for source in sources]
        return None not in self._files

    def _begin_generation(self, reason: str) -> None:
        if self._settings.update_series and self._was_reset:
            self._generation = f"{self._settings.update_series}/{self._resets}"
        else:
            self._generation = secrets.token_hex(16)
            self._warn(f"this engine now shares KV with no other, because {reason}")

    def _warn(self, message: str) -> None:
        if message != self._last_warning:
            self._last_warning = message
            log.warning("Tiffin: %s", message)

    def _invalidate_pending(self) -> None:
        with contextlib.suppress(tiffin.Error):
            while self._to_invalidate:
                with self._client.store(self._to_invalidate[0]) as store:
                    store.invalidate()
                self._to_invalidate.popleft()
