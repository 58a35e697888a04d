"""A mock OpenAI-compatible server that simulates a prefix cache and an external store.

A token is a word. An answer is a digest of its prompt, so only a fault can change it.
"""

import contextlib
import hashlib
import json
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

BLOCK = 16


class MockEngine(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, **behaviour):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.has_store = self.honors_salt = self.counts_hits = self.has_metrics = True
        self.store_corrupts = False
        self.key = None
        self.reset_route, self.busy_resets = "/reset_prefix_cache", 0
        # Called with the handler and the request's body. Returns whether it has responded.
        self.intercept = lambda handler, body: False
        assert behaviour.keys() <= vars(self).keys()
        vars(self).update(behaviour)
        self.prefix_cache, self.store, self.counters = set(), set(), Counter()
        self.bodies, self.resets = [], 0
        self.lock, self.closing = threading.Lock(), threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.005,)).start()
        return self

    def __exit__(self, *exception):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def prefill(self, tokens, salt):
        """Returns how many tokens came from its own cache, and how many from the store."""
        keys, key = [], salt if self.honors_salt else None
        for end in range(BLOCK, len(tokens) + 1, BLOCK):
            keys.append(key := hash((key, *tokens[end - BLOCK : end])))
        with self.lock:
            own = BLOCK * len(self.prefix_cache.intersection(keys))
            loaded = BLOCK * len(self.store.intersection(keys) - self.prefix_cache)
            self.prefix_cache.update(keys)
            self.store.update(keys if self.has_store else ())
            self.counters.update(
                prompt_tokens=len(tokens), prefix_cache_hits=own, external_prefix_cache_hits=loaded
            )
        return own, loaded


def is_warm_up(body):
    return body["max_tokens"] == 2


def prompt_of(body):
    return body.get("prompt") or " ".join(turn["content"] for turn in body["messages"])


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def handle(self):
        with contextlib.suppress(ConnectionError):
            super().handle()

    def answer(self, status, value, **headers):
        data = (value if isinstance(value, str) else json.dumps(value)).encode()
        self.send_response(status)
        for name, text in {"Content-Length": len(data), **headers}.items():
            self.send_header(name, text)
        self.end_headers()
        self.wfile.write(data)

    def start_stream(self):
        self.send_response(200)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()

    def chunk(self, data):
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))

    def event(self, value):
        """Sends an event in two chunks, split inside a multi-byte character if there is one."""
        data = f"data: {json.dumps(value, ensure_ascii=False)}\r\n\r\n".encode()
        cut = data.find("é".encode()) + 1 or 9
        self.chunk(data[:cut])
        self.chunk(data[cut:])

    def rejects_key(self):
        given = self.headers["Authorization"]
        if is_wrong := self.server.key and given != f"Bearer {self.server.key}":
            self.answer(401, {"error": {"message": f"bad key: {given}"}})
        return is_wrong

    def do_GET(self):
        if self.rejects_key():
            return
        if self.path == "/v1/models":
            self.answer(200, {"data": [{"id": "mock"}]})
        elif self.path == "/metrics" and self.server.has_metrics:
            # Report two engine ranks, each with half of every count.
            lines = [
                f'vllm:{name}_total{{engine="{rank}",model_name="a b"}} {count / 2:e}'
                for name, count in {"prompt_tokens": 0, **self.server.counters}.items()
                for rank in range(2)
            ]
            self.answer(200, "\n".join(["# TYPE vllm:prompt_tokens_total counter", *lines]))
        else:
            self.answer(404, "")

    def do_POST(self):
        data = self.rfile.read(int(self.headers["Content-Length"]))
        if self.rejects_key():
            return
        if self.path == self.server.reset_route:
            self.reset()
        elif self.path in ("/v1/completions", "/v1/chat/completions"):
            self.server.bodies.append(body := json.loads(data))
            if is_warm_up(body) or not self.server.intercept(self, body):
                self.complete(body)
        else:
            self.answer(404, "")

    def reset(self):
        engine = self.server
        is_idle, engine.busy_resets = engine.busy_resets <= 0, engine.busy_resets - 1
        if is_idle:
            engine.prefix_cache.clear()
            engine.resets += 1
        if self.path == "/flush_cache":
            self.answer(200 if is_idle else 400, "Cache flushed.")
        else:
            self.answer(200, {"success": is_idle})

    def complete(self, body):
        prompt, chats = prompt_of(body), "chat" in self.path
        own, loaded = self.server.prefill(prompt.split(), body.get("cache_salt"))
        is_corrupt = loaded and self.server.store_corrupts
        digest = hashlib.sha256(prompt.encode()).hexdigest()
        pieces = ["é", *digest[is_corrupt and 1 :]][: body["max_tokens"]]
        self.start_stream()
        self.chunk(b": keep-alive\n\n")
        if chats:
            self.event({"choices": [{"delta": {"role": "assistant", "content": ""}}]})
        for piece in pieces:
            self.event({"choices": [{"delta": {"content": piece}} if chats else {"text": piece}]})
        self.event({"choices": [{"finish_reason": "length"}]})
        usage = {"prompt_tokens": len(prompt.split()), "completion_tokens": len(pieces)}
        if self.server.counts_hits:
            usage["prompt_tokens_details"] = {"cached_tokens": own + loaded}
        self.event({"choices": [], "usage": usage})
        self.chunk(b"data: [DONE]\n\n")
        self.chunk(b"")
