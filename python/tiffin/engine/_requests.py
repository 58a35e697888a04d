"""Parses and validates the body of a completion request."""

from dataclasses import dataclass
from typing import Any

from tiffin._document_request import DocumentRequest, parse_document_request
from tiffin.errors import InvalidArgument

_MAX_STOPS = 16
_KNOWN_FIELDS = {
    "cache_salt",
    "kv_transfer_params",
    "max_tokens",
    "model",
    "prompt",
    "repetition_penalty",
    "seed",
    "stop",
    "stream",
    "stream_options",
    "temperature",
    "top_k",
    "top_p",
    "user",
}


@dataclass(frozen=True)
class CompletionRequest:
    prompt: list[int]
    document_request: DocumentRequest
    uses_store: bool
    settings: dict[str, Any]  # Keyword arguments for `generate`.
    seed: int | None
    stops: list[str]


def parse_completion(
    body: dict[str, Any], prompt: Any, vocabulary: int, max_length: int
) -> CompletionRequest:
    if unknown := body.keys() - _KNOWN_FIELDS:
        raise InvalidArgument(f"this engine does not take {min(unknown)!r:.40}; leave it out")
    is_tokens = isinstance(prompt, list) and all(type(token) is int for token in prompt)
    if not is_tokens or not prompt or min(prompt) < 0 or max(prompt) >= vocabulary:
        raise InvalidArgument(f"prompt must be one text, or one list of tokens below {vocabulary}")
    answer_tokens = _read_number(body, "max_tokens", 16, 1, 2**31)
    if len(prompt) + answer_tokens > max_length:
        raise InvalidArgument(
            f"the prompt has {len(prompt)} tokens and max_tokens is {answer_tokens}, but the "
            f"model's length is {max_length}; shorten either"
        )
    stop = body.get("stop", [])
    stops = [stop] if isinstance(stop, str) else stop
    is_texts = isinstance(stops, list) and all(isinstance(text, str) and text for text in stops)
    if not is_texts or len(stops) > _MAX_STOPS:
        raise InvalidArgument(f"stop must be up to {_MAX_STOPS} strings, none of them empty")

    transfer = body.get("kv_transfer_params", {})
    if not isinstance(transfer, dict):
        raise InvalidArgument("kv_transfer_params must be an object")
    document_request = parse_document_request(transfer, len(prompt))
    # This engine has one shared cache, so a request that asks for isolation bypasses the cache.
    saves_separately = document_request.store or document_request.prefixes is not None
    skips = transfer.get("skip_load") or (transfer.get("skip_save") and not saves_separately)
    return CompletionRequest(
        prompt,
        document_request,
        uses_store=not (skips or "cache_salt" in body),
        settings={"max_new_tokens": answer_tokens, **_read_sampling(body)},
        seed=_read_number(body, "seed", 0, 0, 2**63 - 1) if "seed" in body else None,
        stops=stops,
    )


def _read_sampling(body: dict[str, Any]) -> dict[str, Any]:
    greedy_below = 1e-5  # As in vLLM.
    temperature = _read_number(body, "temperature", 1.0, 0, 2)
    top_p = _read_number(body, "top_p", 1.0, 0, 1)
    top_k = _read_number(body, "top_k", 0, -1, 2**31)
    penalty = _read_number(body, "repetition_penalty", 1.0, 0.01, 2)
    settings = {"do_sample": temperature >= greedy_below, "repetition_penalty": penalty}
    if settings["do_sample"]:
        settings |= {"temperature": temperature, "top_p": top_p, "top_k": max(top_k, 0)}
    return settings


def _read_number(
    body: dict[str, Any], name: str, default: float, minimum: float, maximum: float
) -> Any:
    """Return the validated field, converted to the type of `default`."""
    kind = type(default)
    value = body.get(name, default)
    if type(value) not in (int, kind) or not minimum <= value <= maximum:
        wanted = "a whole number" if kind is int else "a number"
        raise InvalidArgument(f"{name} is {value!r:.40}; give {wanted} from {minimum} to {maximum}")
    return kind(value)
