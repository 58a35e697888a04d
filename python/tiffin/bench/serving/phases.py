"""Sends the requests once in each phase, and empties the engine's own cache before each."""

import json
import secrets
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from tiffin.bench.serving.client import Engine, Outcome
from tiffin.bench.serving.workloads import Request, words
from tiffin.errors import Timeout, Unavailable

PHASES = ("cold", "warm", "uncached")
# The routes of vLLM and SGLang. Neither affects the store, and both fail while blocks are in use.
_RESET_ROUTES = ("/reset_prefix_cache", "/flush_cache")
_PROMPT_COUNTERS = ("vllm:prompt_tokens_total", "sglang:prompt_tokens_total")
_STORE_COUNTER = "vllm:external_prefix_cache_hits_total"
_HIT_COUNTERS = ("vllm:prefix_cache_hits_total", _STORE_COUNTER, "sglang:cached_tokens_total")
_WARM_UP_TOKENS = 32


@dataclass(frozen=True)
class Phase:
    name: str
    seconds: float
    client_cpu_seconds: float
    hit_ratio: float | None
    store_hit_ratio: float | None
    outcomes: list[Outcome]


@dataclass(frozen=True)
class Drain:
    settle_seconds: float
    resets: bool
    command: str | None


def run_phases(
    engine: Engine, requests: list[Request], names: list[str], drain: Drain, concurrency: int
) -> list[Phase]:
    """Run the named phases. If the engine fails between phases, return the completed ones."""
    phases: list[Phase] = []
    for name in names:
        try:
            if phases:
                _log("draining")
                time.sleep(drain.settle_seconds)
            _empty_own_cache(engine, drain)
            _warm_up(engine)
        except (Unavailable, Timeout) as error:
            if not phases:
                raise
            _log(f"the {name} phase cannot start: {error!s}")
            break
        _log(f"{name} phase: {len(requests)} requests over {requests[-1].due:.0f} s")
        phases.append(_run_phase(engine, requests, name, concurrency))
    return phases


def printable(text: str) -> str:
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _log(progress: str) -> None:
    print(f"tiffin: {printable(progress)}", file=sys.stderr, flush=True)


def _await(engine: Engine, condition: Callable[[Engine], bool], failure: str) -> None:
    deadline = time.monotonic() + engine.timeout
    while not condition(engine):
        if time.monotonic() > deadline:
            raise Timeout(f"{failure} within --timeout, {engine.timeout:g} s")
        time.sleep(0.2)


def _empty_own_cache(engine: Engine, drain: Drain) -> None:
    if drain.command:
        try:
            subprocess.run(drain.command, shell=True, check=True, stdout=2, timeout=engine.timeout)
        except subprocess.SubprocessError as error:
            raise Unavailable(f"--drain-command failed: {error}") from None
        _await(engine, _is_up, "the engine did not come back")
    elif drain.resets:
        _await(
            engine, _reset, "the engine is in use by others, or saving: it did not reset its cache"
        )


def _is_up(engine: Engine) -> bool:
    try:
        return engine.call("GET", "/v1/models")[0] < 500
    except Unavailable:
        return False


def _reset(engine: Engine) -> bool:
    for route in _RESET_ROUTES:
        status, body = engine.call("POST", route)
        if status == 200:
            try:
                return bool(json.loads(body)["success"])
            except (ValueError, LookupError, TypeError, RecursionError):
                return True
        if (route, status) == ("/flush_cache", 400):
            return False
        if status not in (404, 405, 501):
            raise Unavailable(f"POST {route} failed: {engine.describe_error(status, body)}")
    raise Unavailable(
        "the engine has no route that empties its prefix cache. Start vLLM with "
        "VLLM_SERVER_DEV_MODE=1, or restart the engine in a --drain-command, "
        "or give --no-reset if it has no such cache"
    )


def _warm_up(engine: Engine) -> None:
    """Send a request that shares no block with any other, since an engine's first is slow."""
    request = Request((words(secrets.token_hex(), _WARM_UP_TOKENS),), output_tokens=2)
    if error := engine.complete(request, time.monotonic()).error:
        raise Unavailable(f"a short request failed: {error}")


def _run_phase(engine: Engine, requests: list[Request], name: str, concurrency: int) -> Phase:
    before, futures = engine.counters(), []
    senders = ThreadPoolExecutor(concurrency)
    start, cpu_start = time.monotonic(), time.process_time()
    for request in requests:
        time.sleep(max(0, start + request.due - time.monotonic()))
        salt = secrets.token_hex(16) if name == "uncached" else None
        futures.append(senders.submit(engine.complete, request, start + request.due, salt))
    senders.shutdown()
    seconds, cpu_seconds = time.monotonic() - start, time.process_time() - cpu_start
    outcomes = [future.result() for future in futures]
    deltas = {counter: n - before.get(counter, 0) for counter, n in engine.counters().items()}
    if not before:
        deltas = {}

    def share_of_prompts(*counters: str) -> float | None:
        prompts = sum(deltas.get(counter, 0) for counter in _PROMPT_COUNTERS)
        hits = [deltas[counter] for counter in counters if counter in deltas]
        return sum(hits) / prompts if hits and prompts > 0 else None

    counted = [outcome for outcome in outcomes if outcome.prompt_tokens and not outcome.error]
    hit_ratio = share_of_prompts(*_HIT_COUNTERS)
    # SGLang leaves the count out when it is zero.
    if any(outcome.cached_tokens is not None for outcome in counted):
        cached = sum(outcome.cached_tokens or 0 for outcome in counted)
        hit_ratio = cached / sum(outcome.prompt_tokens or 0 for outcome in counted)
    return Phase(name, seconds, cpu_seconds, hit_ratio, share_of_prompts(_STORE_COUNTER), outcomes)
