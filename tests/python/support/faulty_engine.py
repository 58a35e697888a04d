"""A fake inference engine that fails on demand. Its tokens are bytes, and its answer counts up."""

import contextlib
import hashlib
import itertools
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import tiffin
from tiffin._document_request import Report, parse_document_request


class FaultyEngine(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, port, address, tls=None):
        super().__init__(("127.0.0.1", port), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.address = address  # The node's socket. With None, the engine runs no connector.
        self.model = "one"
        self.weights = "first"
        self.key = None
        self.token_overrides = {}  # Maps a byte to another token than itself.
        self.turn_end = "(end)"
        self.roles = {"system", "user"}  # The roles that the chat template accepts.
        self.failure = None  # The status and body of every completion.
        self.truncates = False
        self.cannot_store = None  # If set, the reason to report for not storing a document.
        self.completions = []
        self.unpaused = threading.Event()  # Clear it to pause completions after their first token.
        self.unpaused.set()
        self.has_paused = threading.Event()  # Set once a completion has paused.
        self.sends_heartbeats = False  # Writing while paused lets it detect a disconnect.
        self.disconnects = 0
        self.before_save = lambda: None
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def prefill_count(self):
        requests = (body["kv_transfer_params"].get("tiffin", {}) for body in self.completions)
        return sum(request.get("store", False) for request in requests)

    def __exit__(self, *exception):
        self.unpaused.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send(200, {"data": [{"id": self.server.model, "max_model_len": 1000}]})

    def do_POST(self):
        engine = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if engine.key and self.headers["Authorization"] != f"Bearer {engine.key}":
            self.send(401, {"error": "Unauthorized"})
        elif self.path == "/tokenize":
            self.tokenize(body)
        elif engine.failure:
            self.send(*engine.failure)
        else:
            engine.completions.append(body)
            try:
                self.complete(body)
            except ConnectionError:
                engine.disconnects += 1

    def tokenize(self, body):
        turns = body.get("messages", ())
        if any(turn["role"] not in self.server.roles for turn in turns):
            self.send(400, {"error": {"message": "the template has no such role"}})
            return
        end = self.server.turn_end
        text = body.get("prompt") or "".join(f"({t['role']}){t['content']}{end}" for t in turns)
        tokens = [self.server.token_overrides.get(byte, byte) for byte in text.encode()]
        self.send(200, {"tokens": tokens, "max_model_len": 1000, "token_strs": None})

    def complete(self, body):
        self.send_response(200)
        self.end_headers()
        for number in range(body["max_tokens"]):
            self.event({"choices": [{"text": f"{number} ", "finish_reason": None}]})
            while not self.server.unpaused.wait(0.05):
                self.server.has_paused.set()
                if self.server.sends_heartbeats:
                    self.wfile.write(b": waiting\n\n")
        if self.server.truncates:
            return
        if self.server.address:
            with contextlib.suppress(tiffin.Error), tiffin.connect(self.server.address) as store:
                self.run_document_request(store, body)
        self.event({"choices": [{"text": "", "finish_reason": "length"}]})
        self.wfile.write(b"data: [DONE]\n\n")

    def run_document_request(self, store, body):
        engine = self.server
        request = parse_document_request(body["kv_transfer_params"], len(body["prompt"]))
        namespace = f"{engine.model} {engine.weights}"
        texts = [bytes(body["prompt"][start:stop]).decode() for start, stop in request.documents]
        kv = store.namespace(namespace)
        if request.store and engine.cannot_store:
            report = Report("exact", engine.cannot_store)
        elif request.store:
            kv.put(texts[0], b"kv")
            report = Report("exact", namespace=namespace, keys=texts)
        else:
            reused = [len(text) for text in itertools.takewhile(kv.get, texts)]
            reused += [0] * (len(texts) - len(reused))
            report = Report(request.mode, None, sum(reused), reused)
            if request.mode == "exact" and request.prefixes:
                report = self.save_prefix(store, request, bytes(body["prompt"]))
        report.publish(store, request)

    def save_prefix(self, store, request, prompt):
        """Saves the whole prompt as one block, whose value is the prompt's text."""
        blocks = store.namespace(request.prefixes.namespace).blocks()
        key = hashlib.sha256(prompt).digest()
        reused = len(prompt) if blocks.get(key) else 0
        with request.prefixes.saving(store) as may_save:
            if may_save:
                self.server.before_save()
                blocks.put(key, prompt)
        return Report("exact", None, reused, request.covered_by_prefix(reused))

    def event(self, chunk):
        self.wfile.write(f"data: {json.dumps(chunk)}\n\n".encode())

    def send(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

    def log_message(self, *arguments):
        pass
