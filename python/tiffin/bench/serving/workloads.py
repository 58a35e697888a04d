"""Generates the requests of a run. The same settings always give the same prompts and times."""

import hashlib
import heapq
import itertools
import json
import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from tiffin.bench.serving import datasets
from tiffin.bench.serving.records import Record, json_lines
from tiffin.errors import InvalidArgument

MAX_TOKENS = 1 << 22
_MAX_CHARACTERS = 1 << 30
_MAX_SECONDS = 7 * 86400
_MOONCAKE_BLOCK_TOKENS = 512
_DEFAULT_OUTPUT_TOKENS = 32
_BYTES_PER_TOKEN = 3  # A low estimate, so that code and Chinese also stay near the token limit.
# Each word, with its leading space, is one token in common vocabularies, so no tokenizer is needed.
_COMMON_WORDS = """
    time year way day man world life hand part child eye place work week case point home water room
    area money story fact month book job word side kind head house friend power hour game line end
    law car city name team idea body back face level door health art war party result change reason
    girl air force good new first last long great little old right big high small large next early
    young few bad same make know take see come think look want give use find tell ask feel try call
"""
_WORDS = _COMMON_WORDS.split()


@dataclass(frozen=True)
class Settings:
    workload: str
    data: Path | None
    requests: int
    rate: float | None
    speed: float | None
    seed: int
    output_tokens: int | None
    max_input_tokens: int
    passage_tokens: int
    turns: int
    documents: int
    retrieved: int
    block_tokens: int | None


@dataclass(frozen=True)
class Request:
    turns: tuple[str, ...]  # User and assistant messages alternate; the last is the user's.
    output_tokens: int = _DEFAULT_OUTPUT_TOKENS
    due: float = 0.0  # Seconds into a phase.


def words(key: str, count: int) -> str:
    """Return `count` random words. For one key, a shorter text is a prefix of a longer one."""
    return "".join(f" {word}" for word in random.Random(key).choices(_WORDS, k=count))


def _passage(name: str, settings: Settings) -> str:
    """Return a text with a fact in it, so that the answer to `_question` depends on cached KV."""
    key, half = f"{settings.seed} {name}", settings.passage_tokens // 2
    fact = f"The code of {name} is {random.Random(key).randrange(1000, 10_000)}."
    rest = words(f"{key} rest", settings.passage_tokens - half)
    return f"{words(key, half).lstrip()}. {fact}{rest}.\n"


def _question(name: str) -> str:
    return f"What is the code of {name}?"


def _chat(settings: Settings) -> Iterator[Request]:
    """Earlier answers are scripted, so that no prompt depends on an engine's output."""
    histories: list[tuple[str, ...]] = [()] * math.ceil(settings.requests / settings.turns)
    for turn, chat in itertools.product(range(settings.turns), range(len(histories))):
        name = f"note {chat}.{turn}"
        turns = (*histories[chat], _passage(name, settings) + _question(f"note {chat}.{turn // 2}"))
        yield Request(turns)
        length = settings.output_tokens or _DEFAULT_OUTPUT_TOKENS
        histories[chat] = (*turns, words(f"{settings.seed} {name} answer", length).lstrip())


def _rag(settings: Settings) -> Iterator[Request]:
    if settings.retrieved > settings.documents:
        raise InvalidArgument("--retrieved is more than --documents; lower it")
    generator = random.Random(f"{settings.seed} rag")
    while True:
        # A draw without replacement, in which the n-th document has the weight 1/n.
        chosen = heapq.nsmallest(
            settings.retrieved,
            range(1, settings.documents + 1),
            key=lambda rank: generator.expovariate(1 / rank),
        )
        names = [f"document {rank}" for rank in chosen]
        passages = "".join(_passage(name, settings) for name in names)
        yield Request((passages + _question(generator.choice(names)),))


def _traced(record: Record, settings: Settings) -> Request:
    ids = record.fields.get("hash_ids")
    if not isinstance(ids, list) or not all(type(block) is int for block in ids):
        record.reject_field("hash_ids", "a list of integers")
    size = settings.block_tokens or _MOONCAKE_BLOCK_TOKENS
    if record.has("input_length"):
        length = int(record.number("input_length", 1, MAX_TOKENS))
    elif settings.block_tokens is None:
        record.reject("there is no input_length; give --block-tokens, the engine's block size")
    else:
        length = len(ids) * size or record.reject_field("hash_ids", "at least one")
    if len(ids) not in (length // size, math.ceil(length / size)):
        record.reject(
            f"{length} tokens do not make {len(ids)} blocks of {size}; "
            "give the trace's own size as --block-tokens"
        )
    # A partial block with no id is shared with no other request.
    names = [*ids, f"{record.fields['timestamp']} {length} {ids[-1:]}"]
    length = min(length, settings.max_input_tokens)
    text = "".join(
        words(f"{settings.seed} block {name}", min(size, length - start))
        for start, name in zip(range(0, length, size), names, strict=False)
    )
    if not record.has("output_length"):
        return Request((text,))
    return Request((text,), int(record.number("output_length", 0, MAX_TOKENS)) or 1)


def _trace(settings: Settings) -> Iterator[Request]:
    def time_of(record: Record) -> float:
        return record.number("timestamp", 0, 2**53)

    earliest = heapq.nsmallest(settings.requests, json_lines(_data(settings)), key=time_of)
    if earliest and not (settings.speed or settings.rate) and 1e9 <= time_of(earliest[0]) < 1e10:
        earliest[0].reject(
            "the timestamp looks like Unix seconds; give --speed 0.001 if so, or --speed 1 for ms"
        )
    for record in earliest:
        seconds = (time_of(record) - time_of(earliest[0])) / 1000
        yield replace(_traced(record, settings), due=seconds / (settings.speed or 1))


def _sampled(settings: Settings) -> Iterator[Request]:
    read = datasets.imdb if settings.workload == "imdb" else datasets.longbench
    generator = random.Random(f"{settings.seed} samples")
    for context, question in heapq.nsmallest(
        settings.requests, read(_data(settings)), key=lambda _: generator.random()
    ):
        kept = context.encode(errors="replace")[: settings.max_input_tokens * _BYTES_PER_TOKEN]
        # The prompt starts with the seed, so runs with different seeds share no cached prefix.
        yield Request((f"Text {settings.seed}:\n{kept.decode(errors='ignore')}\n\n{question}",))


def _data(settings: Settings) -> Path:
    if settings.data is None:
        raise InvalidArgument(f"the workload {settings.workload} reads files; name them in --data")
    return settings.data


WORKLOADS: dict[str, Callable[[Settings], Iterator[Request]]] = {
    "chat": _chat,
    "rag": _rag,
    "trace": _trace,
    "longbench": _sampled,
    "imdb": _sampled,
}


def plan(settings: Settings) -> list[Request]:
    """Return the requests of one phase, in the order in which they are due."""
    if settings.data and settings.workload in ("chat", "rag"):
        raise InvalidArgument("--data needs --workload trace, longbench or imdb")
    keeps_times = settings.workload == "trace" and settings.rate is None
    if settings.speed and not keeps_times:
        raise InvalidArgument("--speed is for a trace at its own times; give only --rate")
    arrivals = random.Random(f"{settings.seed} arrivals")
    requests, due, characters = [], 0.0, 0
    for request in itertools.islice(WORKLOADS[settings.workload](settings), settings.requests):
        if keeps_times:
            due = request.due
        characters += sum(map(len, request.turns))
        if characters > _MAX_CHARACTERS or due > _MAX_SECONDS:
            raise InvalidArgument("a phase would send over 1 GiB or last a week; lower --requests")
        requests.append(
            Request(request.turns, settings.output_tokens or request.output_tokens, due)
        )
        due += arrivals.expovariate(settings.rate or 1)
    if not requests:
        raise InvalidArgument(f"{settings.data} has no records; give a file that has some")
    return requests


def digest(requests: list[Request], api: str) -> str:
    state = hashlib.sha256(api.encode())
    for request in requests:
        state.update(
            json.dumps([request.turns, request.output_tokens, f"{request.due:.3f}"]).encode()
        )
    return state.hexdigest()[:16]
