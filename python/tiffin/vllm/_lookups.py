"""Finds and leases requests' prefixes on other threads, so that the scheduler never waits."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import tiffin
from tiffin import kv
from tiffin._adapter.client import ReconnectingClient
from tiffin._errands import PrefixScope
from tiffin.vllm._counts import Counts
from tiffin.vllm._engine import Engine
from tiffin.vllm._identity import Identity
from tiffin.vllm._keys import KeyMaker, Keys
from tiffin.vllm._settings import Settings

# Requests that may hold a lease without having blocks to load into.
_MAX_LOOKUPS = 64
# A lease ends with its load, its request or its process; this is for an engine that hangs.
_LEASE_SECONDS = 600.0
# An answer takes about 0.2 ms, and one that comes later costs its request a whole step.
_GRACE_SECONDS_PER_STEP = 0.002

_Answer = TypeVar("_Answer")


class Weights(NamedTuple):
    """What KV is computed with."""

    namespace: str
    adapter: str | None  # Its digest, if there is one.


@dataclass
class Tracked:
    """What the connector knows of a request."""

    request: Any
    loads: bool
    saves: bool
    expected: int  # Tokens that a prefill engine has said it is saving.
    keys: Future[Keys | None] = field(init=False)
    arrived: float = field(default_factory=time.monotonic)
    computed: int = 0  # By this engine's steps, since it was last admitted.
    planned: int = 0  # Saves were last planned up to here.
    saved: int = 0  # The next save starts here.
    weights: Weights | None = None  # What computed all its KV. None if that is mixed or unknown.
    preemptions: int = -1  # How many it had had when that KV began.
    is_unconfirmed: bool = False  # The workers have yet to say which adapter its last step used.
    is_stitched: bool = False  # Its KV may be approximate, and is never saved.
    prefixes: PrefixScope | None = None  # Where its blocks are, in place of the engine's namespace.

    def give_up_loading(self) -> None:
        """Trying again could fail again, without end."""
        self.loads, self.planned, self.saved = False, 0, 0

    def namespace_or(self, shared: str) -> str:
        return shared if self.prefixes is None else self.prefixes.namespace

    def current_keys(self) -> Keys | None:
        return self.keys.result() if self.keys.done() else None

    def loadable_keys(self) -> Keys | None:
        keys = self.current_keys()
        return keys if keys is None or keys.adapter is None or keys.adapter.is_sure() else None


@dataclass
class Hit:
    start: int
    stop: int
    lease: kv.LeasedPrefix | None = None  # Dropping it ends the lease, without waiting.


@dataclass
class _Lookup:
    start: int
    deadline: float
    answer: Future[Hit | None] | None = None  # Its None means that the prefill is not there yet.
    hit: Hit | None = None
    offer: Hit | None = None


class Lookups:
    def __init__(
        self,
        engine: Engine,
        layout: kv.Layout,
        identity: Identity,
        settings: Settings,
        client: ReconnectingClient,
        counts: Counts,
    ) -> None:
        self._maker = KeyMaker(engine, layout)
        self._identity = identity
        self._alignment = layout.alignment
        self._settings = settings
        self._client = client
        self._counts = counts
        self._hashers = ThreadPoolExecutor(4, "tiffin-keys")
        self._askers = ThreadPoolExecutor(4, "tiffin-lookup")
        self._lookups: dict[str, _Lookup] = {}
        self._grace = _GRACE_SECONDS_PER_STEP

    def start_keys(self, tracked: Tracked) -> None:
        """Makes its keys, or makes them again."""
        self.take(tracked.request.request_id)
        # The namespace tells weights apart, and the blocks of a scope lie outside it.
        salt = "" if tracked.prefixes is None else self._identity.namespace
        tracked.keys = self._hashers.submit(
            self._maker.keys_of, tracked.request, self._identity.adapters, salt
        )

    def ask(self, tracked: Tracked, start: int, namespace: str) -> Hit | None:
        """The stored prefix beyond the engine's own `start` tokens. None: ask again later."""
        name = tracked.request.request_id
        lookup = self._lookups.get(name)
        # A lease from an earlier start holds all that a later one needs.
        if lookup is None or start < lookup.start:
            if lookup is None and len(self._lookups) >= _MAX_LOOKUPS:
                return None
            lookup = _Lookup(start, time.monotonic() + self._settings.lookup_timeout)
            self._lookups[name] = lookup
        if lookup.hit is None:
            lookup.hit = self._advance(tracked, lookup, namespace)
            if lookup.hit is None:
                return None
            self._counts.add(lookups=1)
        # An adapter's files may change while its request waits for blocks.
        if lookup.hit.stop > start and tracked.loadable_keys() is None:
            lookup.hit = Hit(start, start)
        lookup.offer = Hit(start, max(start, lookup.hit.stop), lookup.hit.lease)
        return lookup.offer

    def take(self, request_id: str) -> Hit | None:
        """End a request's lookup, and hand over what it was last offered."""
        lookup = self._lookups.pop(request_id, None)
        if lookup is not None and lookup.answer is not None:
            lookup.answer.cancel()
        return None if lookup is None else lookup.offer

    def submit(self, lookup: Callable[..., _Answer], *arguments: Any) -> Future[_Answer]:
        return self._askers.submit(lookup, *arguments)

    def is_done(self, future: Future[Any]) -> bool:
        """Waits for what is left of this step's grace."""
        if self._grace > 0 and not future.done():
            started = time.monotonic()
            wait([future], self._grace)
            self._grace -= time.monotonic() - started
        return future.done()

    def forget_all(self) -> None:
        for request_id in list(self._lookups):
            self.take(request_id)

    def next_step(self) -> None:
        self._grace = _GRACE_SECONDS_PER_STEP

    def close(self) -> None:
        self.forget_all()
        for pool in (self._hashers, self._askers):
            pool.shutdown(wait=False, cancel_futures=True)

    def _advance(self, tracked: Tracked, lookup: _Lookup, namespace: str) -> Hit | None:
        miss = Hit(lookup.start, lookup.start)
        if lookup.answer is None and self.is_done(tracked.keys):
            if (keys := tracked.current_keys()) is None:
                return miss
            prompt = keys.prompt(tracked.request)
            stop = min(len(prompt), tracked.request.get_max_cache_hit_length())
            stop -= stop % self._alignment
            if stop <= lookup.start:
                return miss
            patient = time.monotonic() < tracked.arrived + self._settings.handoff_timeout
            least = min(stop, tracked.expected) if patient else 0
            lookup.answer = self._askers.submit(
                self._lease, tracked.namespace_or(namespace), prompt, lookup.start, stop, least
            )
        if lookup.answer is not None and self.is_done(lookup.answer):
            answer, lookup.answer = lookup.answer, None
            if not isinstance(answer.exception(), tiffin.Error):
                lookup.deadline = time.monotonic() + self._settings.lookup_timeout
                return answer.result()
        elif time.monotonic() < lookup.deadline:
            return None
        if lookup.answer is not None:
            lookup.answer.cancel()
            lookup.answer = None
        self._counts.add(lookup_failures=1)
        return miss

    def _lease(
        self, namespace: str, prompt: kv.Prompt, start: int, stop: int, least: int
    ) -> Hit | None:
        limits: dict[str, Any] = {
            "start": start,
            "stop": stop,
            "timeout": self._settings.lookup_timeout,
        }
        with self._client.store(namespace) as store:
            cache = kv.Cache(store)
            if least > start and cache.match(prompt, **limits) < least:
                return None
            lease = cache.lease(prompt, _LEASE_SECONDS, **limits)
            return Hit(start, lease.tokens, lease)
