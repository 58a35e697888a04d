"""Tracks which weights and code the workers run, and derives the blocks' namespace from them."""

import contextlib
import secrets
import time
from collections import deque
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor

import tiffin
from tiffin._adapter.client import ReconnectingClient
from tiffin.vllm import _description
from tiffin.vllm._engine_info import EngineInfo
from tiffin.vllm._files import model_files
from tiffin.vllm._internals.workers import RpcEffect, WorkerRpc
from tiffin.vllm._log import log
from tiffin.vllm._messages import ModelState, TransferSetup
from tiffin.vllm._settings import Settings

_MAX_NAMESPACES = 64
# A running engine puts its description this often, in case the node has restarted or evicted it.
_DESCRIBE_SECONDS = 60.0
_DESCRIPTION_PIN_SECONDS = 24 * 3600.0
_DESCRIPTION_TIMEOUT = 1.0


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
        vllm_settings: Mapping[str, str],
        setup: TransferSetup,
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
        self._setup = setup
        self._fixed = {f"setting {path}": text for path, text in vllm_settings.items()}
        self._fixed |= _description.describe_layout(setup, engine.version)
        self._description: dict[str, str] = {}
        self._describe_at = 0.0
        self._sharing = ""  # What the log last said about sharing.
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
        self._describing: Future[None] | None = None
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
            self._description, ranks_refusal = self._describe()
            name, self.is_known = _description.digest_of(self._description), True
        except tiffin.InvalidArgument as error:
            name, self.is_known = secrets.token_hex(16), False
            self._first_models = self._first_models or []
            self._warn(f"the store is not used while {error}")
        self.namespace = f"{self._settings.namespace}/{name}"
        if self.is_known and self.namespace not in self._used:
            self._used.append(self.namespace)
            self._log_sharing(ranks_refusal)
            self._put_description()
        return self.namespace != before

    def check_adapters(self) -> None:
        self.adapters_are_due = False
        try:
            self.adapters = self._workers.adapters()
        except tiffin.InvalidArgument as error:
            self.adapters = dict.fromkeys(self.adapters)
            self._warn(f"requests for adapters skip the store, because {error}")

    def update_store(self) -> None:
        """In the background, retry the invalidations that failed, and renew the description."""
        is_idle = self._describing is None or self._describing.done()
        if self.is_known and is_idle and not self._is_due and time.monotonic() > self._describe_at:
            self._put_description()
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

    def _describe(self) -> tuple[dict[str, str], str]:
        """Return the description and, if it depends on the number of ranks, the reason."""
        models = self._workers.models()
        if self._first_models is None:
            self._first_models = models
        # Why the checksums miss some of the weights, or empty if they cover all of them.
        gap = next((model.coverage_gap for model in models if model.coverage_gap), "")
        if gap and not (self._settings.revision or self._origin()):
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
        described = self._fixed | _description.describe_models(models)
        described |= {"revision": self._settings.revision, "generation": self._generation}
        if not (refusal := self._ranks_refusal(models)):
            described["weights"] = self._origin()
            described["sums of the weights"] = _description.digest_of_weight_sums(models)
            return described, ""
        checksums = _description.digest_of([model.weights for model in models])
        described["weights"] = f"checksums {checksums} of {len(models)} ranks"
        if gap and not self._settings.revision:
            described["weights beyond the checksums"] = self._origin()
        return described, refusal

    def _ranks_refusal(self, models: list[ModelState]) -> str:
        """Why the weights must be identified by their checksums, or empty if by their origin.

        Each rank checksums its own shard, so only the origin is the same for any number of ranks.
        """
        if self._setup.canonical_refusal and not self._engine.is_kv_unsplit:
            return self._setup.canonical_refusal
        if models != self._first_models:
            return "the weights have changed since they were loaded"
        if self._settings.weights_id:
            return ""
        if self._engine.files_refusal:
            return self._engine.files_refusal
        if not self._origin():
            return "the model's files cannot be read or are newer than the engine"
        return ""

    def _origin(self) -> str:
        """Identifies the weights that were loaded at start-up. Empty if nothing does."""
        if self._settings.weights_id:
            return f"weights_id {self._settings.weights_id}"
        if self._files is None:
            self._files = [model_files(source) for source in self._engine.sources]
        return "" if None in self._files else f"files {', '.join(map(str, self._files))}"

    def _log_sharing(self, ranks_refusal: str) -> None:
        """Logs at start-up, and after that only if the explanation changes."""
        sharing = _description.explain_sharing(self._setup, self._description, ranks_refusal)
        if sharing != self._sharing and not self._generation:
            self._sharing = sharing
            log.info(
                "Tiffin: this engine's KV is in the namespace %s. %s.", self.namespace, sharing
            )

    def _put_description(self) -> None:
        def put(namespace: str, description: Mapping[str, str]) -> None:
            shape = _description.summarize_shape(self._setup.layout)
            value = _description.encode(self._engine.model_name, shape, description)
            # The inner `suppress` keeps a full store from counting as a failure of the node.
            with (
                contextlib.suppress(tiffin.Error),
                self._client.store(namespace) as store,
                contextlib.suppress(tiffin.Error),
            ):
                store.put(
                    _description.DESCRIPTION_KEY,
                    value,
                    tiffin.Pin.SOFT,
                    pin_ttl=_DESCRIPTION_PIN_SECONDS,
                    timeout=_DESCRIPTION_TIMEOUT,
                )

        self._describe_at = time.monotonic() + _DESCRIBE_SECONDS
        self._describing = self._thread.submit(put, self.namespace, self._description)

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
