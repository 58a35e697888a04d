"""The engine's HTTP server, which uses vLLM's formats and listens only on loopback."""

import contextlib
import hmac
import json
import logging
import select
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import TYPE_CHECKING, Any

from tiffin.engine._peer import is_from_own_user
from tiffin.engine._requests import CompletionRequest
from tiffin.errors import InvalidArgument

if TYPE_CHECKING:
    from tiffin.engine._detokenizer import Detokenizer
    from tiffin.engine._runner import ModelRunner

_MAX_BODY_BYTES = 32 << 20
_MAX_CONNECTIONS = 128

_log = logging.getLogger("tiffin")


class EngineServer(ThreadingHTTPServer):
    """Binds its port when constructed. Set `runner` before serving.

    Without a key, only processes of this user can connect.
    """

    request_queue_size = _MAX_CONNECTIONS
    runner: "ModelRunner"

    def __init__(self, port: int, key: str | None) -> None:
        super().__init__(("127.0.0.1", port), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.key = key
        # Requests run in order of arrival on one thread, which keeps PyTorch's thread pool warm.
        self.model_thread = ThreadPoolExecutor(1)
        self._connection_slots = threading.Semaphore(_MAX_CONNECTIONS)

    def verify_request(self, request: Any, client_address: Any) -> bool:
        return self._connection_slots.acquire(blocking=False)

    def finish_request(self, request: Any, client_address: Any) -> None:
        try:
            with contextlib.suppress(ConnectionError, TimeoutError):
                super().finish_request(request, client_address)
        finally:
            self._connection_slots.release()


class _HttpError(Exception):
    def __init__(self, status: HTTPStatus, message: str) -> None:
        super().__init__(message)
        self.status = status


class _Handler(BaseHTTPRequestHandler):
    server: EngineServer
    timeout = 30
    disable_nagle_algorithm = True
    _is_streaming = False

    def do_GET(self) -> None:
        try:
            self._route()
        except _HttpError as error:
            self._send_error(error.status, str(error))
        except InvalidArgument as error:
            self._send_error(HTTPStatus.BAD_REQUEST, str(error))
        except (ConnectionError, TimeoutError):
            raise
        except Exception as error:
            _log.exception("tiffin: the engine failed")
            self._send_error(HTTPStatus.INTERNAL_SERVER_ERROR, f"{type(error).__name__}: {error}")

    def do_POST(self) -> None:
        self.do_GET()

    def log_message(self, *_: Any, **__: Any) -> None:
        pass

    def _route(self) -> None:
        runner = self.server.runner
        content = self._read_content()
        self._authorize()
        match self.command, self.path:
            case "GET", "/health":
                self._send({})
            case "GET", "/v1/models":
                card = {"id": runner.name, "object": "model", "max_model_len": runner.max_length}
                # The service infers from the owner that this engine has no KV cache of its own.
                self._send({"object": "list", "data": [{**card, "owned_by": "tiffin"}]})
            case "POST", "/tokenize":
                self._send(runner.tokenize(self._parse(content)))
            case "POST", "/v1/completions":
                body = self._parse(content)
                self.server.model_thread.submit(
                    self._complete, runner.parse_request(body), body
                ).result()
            case _:
                routes = "GET /health and /v1/models, and POST /tokenize and /v1/completions"
                raise _HttpError(HTTPStatus.NOT_FOUND, f"this engine has only {routes}")

    def _authorize(self) -> None:
        host = self.headers.get("Host", "").partition(":")[0]
        if "Origin" in self.headers or host not in ("127.0.0.1", "localhost"):
            raise _HttpError(HTTPStatus.FORBIDDEN, "web pages may not call this engine")
        key = self.server.key
        if key is None and not is_from_own_user(self.connection):
            message = "only the engine's own user can connect; use --key-file to allow others"
            raise _HttpError(HTTPStatus.UNAUTHORIZED, message)
        given = self.headers.get("Authorization", "").encode("latin-1")
        if key is not None and not hmac.compare_digest(given, f"Bearer {key}".encode()):
            raise _HttpError(HTTPStatus.UNAUTHORIZED, "send 'Authorization: Bearer KEY'")

    def _read_content(self) -> bytes:
        length = self.headers.get("Content-Length", "0")
        if not length.isdecimal() or int(length) > _MAX_BODY_BYTES:
            message = f"send up to {_MAX_BODY_BYTES} bytes, with a Content-Length"
            raise _HttpError(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, message)
        return self.rfile.read(int(length))

    def _parse(self, content: bytes) -> dict[str, Any]:
        try:
            body = {name: value for name, value in json.loads(content).items() if value is not None}
        except (ValueError, AttributeError, RecursionError) as error:
            raise InvalidArgument("the body is not a JSON object; send one") from error
        served = self.server.runner.name
        if body.get("model", served) != served:
            raise _HttpError(HTTPStatus.NOT_FOUND, f"this engine serves only the model {served}")
        return body

    def _complete(self, request: CompletionRequest, body: dict[str, Any]) -> None:
        streams = bool(body.get("stream"))
        envelope = {
            "id": f"cmpl-{uuid.uuid4().hex}",
            "object": "text_completion",
            "created": int(time.time()),
            "model": self.server.runner.name,
        }
        pieces: list[str] = []

        def chunk(text: str, finish_reason: str | None = None) -> dict[str, Any]:
            choice = {"index": 0, "text": text, "logprobs": None, "finish_reason": finish_reason}
            return {**envelope, "choices": [choice]}

        def emit(text: str) -> None:
            self._check_connected()
            if streams:
                self._send_event(json.dumps(chunk(text)))
            else:
                pieces.append(text)

        self._check_connected()
        detokenizer = self.server.runner.complete(request, emit)
        last = chunk(
            "".join(pieces) + detokenizer.remaining_text(),
            "stop" if detokenizer.has_stopped else "length",
        )
        usage = _usage(request, detokenizer)
        if not streams:
            self._send({**last, "usage": usage})
            return
        self._send_event(json.dumps(last))
        options = body.get("stream_options")
        if isinstance(options, dict) and options.get("include_usage"):
            self._send_event(json.dumps({**envelope, "choices": [], "usage": usage}))
        self._send_event("[DONE]")

    def _check_connected(self) -> None:
        watch = select.poll()
        watch.register(self.connection, select.POLLRDHUP)
        if watch.poll(0):
            raise ConnectionError("the client has disconnected")

    def _send(self, body: dict[str, Any], status: HTTPStatus = HTTPStatus.OK) -> None:
        content = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def _send_event(self, data: str) -> None:
        if not self._is_streaming:
            self._is_streaming = True
            self.send_response(HTTPStatus.OK)
            self.send_header("Content-Type", "text/event-stream")
            self.end_headers()
        self.wfile.write(f"data: {data}\n\n".encode())

    def _send_error(self, status: HTTPStatus, message: str) -> None:
        error = {"error": {"message": message, "type": status.phrase, "code": status.value}}
        if self._is_streaming:
            self._send_event(json.dumps(error))
        else:
            self._send(error, status)


def _usage(request: CompletionRequest, detokenizer: "Detokenizer") -> dict[str, int]:
    return {
        "prompt_tokens": len(request.prompt),
        "completion_tokens": len(detokenizer.tokens),
        "total_tokens": len(request.prompt) + len(detokenizer.tokens),
    }
