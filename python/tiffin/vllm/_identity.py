"""What an engine's workers compute with now, and the namespace that this gives its blocks."""

import contextlib
import hashlib
import secrets
from collections import deque
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor

import tiffin
from tiffin import kv
from tiffin._adapter.client import ReconnectingClient
from tiffin.vllm._engine import Engine
from tiffin.vllm._files import model_files
from tiffin.vllm._internals.workers import Effect, Workers
from tiffin.vllm._log import log
from tiffin.vllm._messages import ModelState
from tiffin.vllm._settings import Settings

_MAX_NAMESPACES = 64


class Identity:
    """For vLLM's scheduling thread.

    Events that may change a model only mark it as due for a check. The check waits until the
    engine next looks up or computes, so a run of updates costs one, and the engine is awake for it.

    A change that no checksum can show begins a generation: a part of the namespace's name that no
    other engine has, unless it has promised the same updates.
    """

    def __init__(
        self,
        engine: Engine,
        layout: kv.Layout,
        settings: Settings,
        workers: Workers,
        client: ReconnectingClient,
    ) -> None:
        self.namespace = ""
        self.is_known = False  # If not, nothing may be loaded or saved.
        self.adapters: Mapping[int, str | None] = {}
        self.adapters_are_due = True
        self._engine = engine
        self._settings = settings
        self._workers = workers
        self._client = client
        self._prefix = f"{settings.namespace}/{layout.digest.hex()}"
        self._files: list[str | None] | None = None
        self._first_models: list[ModelState] | None = None  # Empty if they are not known.
        self._generation = ""
        self._resets = 0
        self._last_warning = ""
        # Code that is not vLLM's can reach the model, and so can write to it without any call.
        self._is_exposed = workers.are_in_callers_process
        # What has happened since the last check.
        self._is_due = True
        self._was_written = self._was_reset = self._was_invalidated = False
        self._models_when_invalidated: list[ModelState] | None = None
        self._used: deque[str] = deque(maxlen=_MAX_NAMESPACES)  # Since the last invalidation.
        self._to_drop: deque[str] = deque(maxlen=_MAX_NAMESPACES)
        self._thread = ThreadPoolExecutor(1, "tiffin-reset")
        self._retry: Future[None] | None = None
        self.check_model()

    def note_call(self, effect: Effect) -> None:
        self.adapters_are_due = True
        self._is_exposed |= effect is Effect.ANYTHING
        if effect is Effect.UPDATES_WEIGHTS:
            self._is_due = self._was_written = True
        elif effect in (Effect.ANYTHING, Effect.RESTORES_WEIGHTS):
            self._suspect(is_written=effect is Effect.ANYTHING)

    def note_end_of_idling(self) -> None:
        if self._is_exposed:
            self._suspect(is_written=False)

    def note_pool_reset(self) -> None:
        """This is all that vLLM asks of a caller who has changed the weights."""
        self._suspect(is_written=self._is_exposed)

    def note_connector_reset(self) -> None:
        self._resets += 1
        self._was_reset = True

    def invalidate(self) -> None:
        """Drop this engine's blocks for all engines. Waits for the node, up to the timeout."""
        self._is_due = self._was_invalidated = True
        self._to_drop += dict.fromkeys([*self._used, self.namespace])
        self._used.clear()
        self._thread.submit(self._drop).result()

    def check_model(self) -> bool:
        """If a check is due, has the workers read their weights. True if the namespace changed."""
        if not self._is_due:
            return False
        self._is_due, self.adapters_are_due = False, True
        before = self.namespace
        try:
            name, self.is_known = self._name(), True
        except tiffin.InvalidArgument as error:
            name, self.is_known = secrets.token_hex(16), False
            self._first_models = self._first_models or []
            self._warn(f"the store is not used as long as {error}")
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
        """Drop, in the background, what a node that was away still has."""
        if self._to_drop and (self._retry is None or self._retry.done()):
            self._retry = self._thread.submit(self._drop)

    def close(self) -> None:
        self._thread.shutdown(wait=False)
        self._workers.close()

    def _suspect(self, is_written: bool) -> None:
        self.adapters_are_due = True
        if not self._settings.frozen_weights:
            self._is_due = True
            self._was_written |= is_written

    def _name(self) -> str:
        models = self._workers.models()
        if self._first_models is None:
            self._first_models = models
        gap = next((model.gap for model in models if model.gap), "")
        if gap and not self._has_origin():
            raise tiffin.InvalidArgument(
                f"{gap}, and the model's files cannot be read or are newer than the engine; name "
                "the weights with the setting `revision`"
            )
        # A caller who invalidates weights that look the same knows of a change that is not seen.
        if self._was_invalidated and models == self._models_when_invalidated:
            self._begin_generation("its connector was reset though its weights look the same")
        elif gap and (self._was_written or self._was_invalidated):
            self._begin_generation(f"its weights may have changed, and {gap}")
        if self._was_invalidated or self._models_when_invalidated is None:
            self._models_when_invalidated = models
        self._was_written = self._was_reset = self._was_invalidated = False
        # Checksums differ with the number of ranks. Where the KV does not, the origin stands for
        # the weights as long as they are those that were loaded from it.
        by_origin = (
            self._engine.is_kv_unsplit and models == self._first_models and self._has_origin()
        )
        facts = [
            sorted({model.code for model in models}),
            None if by_origin else [model.weights for model in models],
            self._files if by_origin or gap else None,
            self._settings.revision,
            self._generation,
        ]
        return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]

    def _has_origin(self) -> bool:
        """Whether a revision or the model's files name the weights that the engine started with."""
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

    def _drop(self) -> None:
        with contextlib.suppress(tiffin.Error):
            while self._to_drop:
                with self._client.store(self._to_drop[0]) as store:
                    store.invalidate()
                self._to_drop.popleft()
