"""Sends HTTP requests to the engine. It uses no proxy and follows no redirect."""

import contextlib
import http.client
import json
import re
import ssl
import time
import urllib.parse
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tiffin.bench.serving.workloads import Request
from tiffin.errors import Error, InvalidArgument, Unavailable

_MAX_ANSWER_BYTES = 256 << 20
_METRIC = re.compile(
    r"^([\w:]+)(?:\{.*\})? +([0-9.]+(?:[eE][+-]?\d+)?)(?: +\d+)?\s*$", re.MULTILINE
)


@dataclass
class Outcome:
    """The result of a request. Times are seconds since it was due; unreported counts are None."""

    sent: float = 0.0
    first_token: float = 0.0
    ended: float = 0.0
    text: str = ""
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int | None = None
    error: str | None = None


class Engine:
    """A thread-safe client for the engine. Each call opens its own connection."""

    def __init__(
        self, url: str, key: str | None, timeout: float, use_chat_api: bool, extra: dict[str, Any]
    ) -> None:
        try:
            parts = urllib.parse.urlsplit(url)
            self._host, self._port = parts.hostname or "", parts.port
            is_plain = re.fullmatch(r"https?://[!-~]+", url) and not re.search("[@?#]", url)
        except ValueError:
            is_plain = False
        if not is_plain or not self._host:
            raise InvalidArgument("give --url as http://HOST:PORT or https://HOST[:PORT][/PATH]")
        if key is not None and not re.fullmatch("[!-~]+", key):
            raise InvalidArgument("the API key is not one word of ASCII; give only the key")
        self.url, self.timeout, self.model = url, timeout, ""
        self._tls = ssl.create_default_context() if parts.scheme == "https" else None
        self._root = parts.path.rstrip("/").removesuffix("/v1")
        self._key, self._use_chat_api, self._extra = key, use_chat_api, extra

    def call(self, method: str, route: str) -> tuple[int, str]:
        deadline = time.monotonic() + self.timeout
        with self._exchange(method, route, None, deadline) as (status, lines):
            return status, "".join(lines)

    def describe_error(self, status: int, body: str) -> str:
        """Describe an HTTP error response, with the API key redacted."""
        with contextlib.suppress(ValueError, LookupError, TypeError, RecursionError):
            body = str(json.loads(body)["error"]["message"])
        if self._key:
            body = body.replace(self._key, "KEY")
        remedy = "; give its key by --key-file or --key-variable" if status == 401 else ""
        return f"HTTP {status}: {' '.join(body.split())[:300]}{remedy}"

    def first_model(self) -> str:
        status, body = self.call("GET", "/v1/models")
        if status != 200:
            raise Unavailable(f"{self.url} lists no models: {self.describe_error(status, body)}")
        try:
            return str(json.loads(body)["data"][0]["id"])
        except (ValueError, LookupError, TypeError, RecursionError):
            raise Unavailable(f"{self.url} lists no models; give --model") from None

    def counters(self) -> dict[str, float]:
        """Return the engine's Prometheus metrics, if any, each summed over its labels."""
        sums: dict[str, float] = defaultdict(float)
        with contextlib.suppress(Error, ValueError):
            status, body = self.call("GET", "/metrics")
            for name, value in _METRIC.findall(body if status == 200 else ""):
                sums[name] += float(value)
        return dict(sums)

    def complete(self, request: Request, due: float, salt: str | None = None) -> Outcome:
        """Send a request that was due at monotonic time `due`. A failure goes in the outcome."""
        outcome = Outcome(sent=time.monotonic() - due)
        route = "/v1/chat/completions" if self._use_chat_api else "/v1/completions"
        body = json.dumps(self._body(request, salt)).encode()
        try:
            with self._exchange("POST", route, body, due + self.timeout) as (status, lines):
                if status != 200:
                    raise Unavailable(self.describe_error(status, "".join(lines)))
                self._read_stream(lines, outcome, due)
        except Error as error:
            outcome.error = str(error)
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
            outcome.error = "the stream has an event that is not in OpenAI's format"
        outcome.ended = time.monotonic() - due
        return outcome

    def _body(self, request: Request, salt: str | None) -> dict[str, Any]:
        body: dict[str, Any] = {"model": self.model, "max_tokens": request.output_tokens}
        body |= {"temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
        turns = [(("user", "assistant")[i % 2], text) for i, text in enumerate(request.turns)]
        if self._use_chat_api:
            body["messages"] = [{"role": role, "content": text} for role, text in turns]
        else:
            body["prompt"] = "".join(f"{role}: {text}\n" for role, text in turns) + "assistant:"
        return body | self._extra | ({"cache_salt": salt} if salt else {})

    def _read_stream(self, lines: Iterator[str], outcome: Outcome, due: float) -> None:
        has_finished = False
        for line in lines:
            field, _, data = line.partition(":")
            if field != "data" or data.strip() in ("", "[DONE]"):
                continue
            event = json.loads(data)
            if event.get("error"):
                raise Unavailable(f"the stream failed after {self.describe_error(200, data)}")
            for choice in event.get("choices") or ():
                delta = choice.get("delta") or {}
                reasoning = delta.get("reasoning") or delta.get("reasoning_content") or ""
                text = reasoning + (choice.get("text") or delta.get("content") or "")
                has_finished |= bool(choice.get("finish_reason"))
                if choice.get("finish_reason") in ("abort", "error"):
                    raise Unavailable(
                        f"the engine ended the answer with '{choice['finish_reason']}'"
                    )
                if not outcome.first_token and (text or has_finished):
                    outcome.first_token = time.monotonic() - due
                outcome.text += text
            if usage := event.get("usage"):
                details = usage.get("prompt_tokens_details") or {}
                outcome.prompt_tokens = _count(usage.get("prompt_tokens"))
                outcome.output_tokens = _count(usage.get("completion_tokens"))
                outcome.cached_tokens = _count(details.get("cached_tokens"))
        if not has_finished:
            raise Unavailable("the answer was cut short, or was not streamed")

    @contextlib.contextmanager
    def _exchange(
        self, method: str, route: str, body: bytes | None, deadline: float
    ) -> Iterator[tuple[int, Iterator[str]]]:
        """Send a request, and yield the response's status and its lines."""

        def seconds_left() -> float:
            if (left := deadline - time.monotonic()) <= 0:
                raise TimeoutError
            return left

        def lines() -> Iterator[str]:
            size, rest = 0, b""
            while not response.isclosed():
                sock.settimeout(seconds_left())
                if not (piece := response.read1(1 << 16)):
                    break
                if (size := size + len(piece)) > _MAX_ANSWER_BYTES:
                    raise Unavailable("the response is over 256 MiB")
                *whole, rest = (rest + piece).split(b"\n")
                yield from (line.decode(errors="replace") + "\n" for line in whole)
            yield rest.decode(errors="replace")

        headers = {"Content-Type": "application/json"}
        if self._key:
            headers["Authorization"] = f"Bearer {self._key}"
        try:
            connection = (
                http.client.HTTPSConnection(
                    self._host, self._port, timeout=seconds_left(), context=self._tls
                )
                if self._tls
                else http.client.HTTPConnection(self._host, self._port, seconds_left())
            )
            with contextlib.closing(connection):
                connection.request(method, self._root + route, body, headers)
                sock = connection.sock
                sock.settimeout(seconds_left())
                with connection.getresponse() as response:
                    yield response.status, lines()
        except TimeoutError:
            raise Unavailable(
                f"no complete response within --timeout, {self.timeout:g} s"
            ) from None
        except (OSError, http.client.HTTPException, UnicodeError) as error:
            cause = getattr(error, "strerror", None) or type(error).__name__
            raise Unavailable(f"the connection to {self.url} failed: {cause}") from None


def _count(value: object) -> int | None:
    return value if type(value) is int and 0 <= value < 2**53 else None
