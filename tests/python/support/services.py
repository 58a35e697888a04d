"""Runs a node with the document service, and wraps its HTTP routes for tests."""

import contextlib
import functools
import http.client
import json
import os
import re
import subprocess
import sys
from dataclasses import dataclass

import jsonschema

import tiffin
from clusters import free_port
from processes import PROGRAM, ROOT, Node

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OTHER_UID = 4321
RECORDS = "tiffin-documents"
ASSETS = ROOT / "src/apps/rag/assets"
OPENAPI = json.loads((ASSETS / "openapi.json").read_text())
SAMPLES = json.loads((ASSETS / "samples.json").read_text())


@dataclass
class Reply:
    status: int
    headers: http.client.HTTPMessage
    content: bytes

    @functools.cached_property
    def json(self):
        return json.loads(self.content)

    def expect(self, status):
        assert self.status == status, self.content
        return self.json

    def error_message(self, status):
        return self.expect(status)["error"]["message"]


class Service(Node):
    def __init__(self, folder, *flags, port=None, memory="64MiB", **options):
        self.port = port or free_port()
        listen = ("--http", f"127.0.0.1:{self.port}")
        if "--engine" in flags and "--disk" not in flags:
            flags = (*flags, *disk_flags(folder))
        super().__init__(folder / "socket", "--memory", memory, *listen, *flags, **options)

    @contextlib.contextmanager
    def open_request(self, method, path, body=None, headers=None):
        """Sends the request, and yields the connection before its response is read."""
        content = json.dumps(body).encode() if isinstance(body, dict) else body
        with contextlib.closing(
            http.client.HTTPConnection("127.0.0.1", self.port, 120)
        ) as connection:
            connection.request(method, path, content, headers or {})
            yield connection

    def call(self, method, path, body=None, headers=None):
        """Returns the reply, after validating it against the OpenAPI description."""
        with self.open_request(method, path, body, headers) as connection:
            response = connection.getresponse()
            reply = Reply(response.status, response.headers, response.read())
        route = "/documents/{id}" if path.startswith("/documents/") else path.partition("?")[0]
        if operation := OPENAPI["paths"].get(route, {}).get(method.lower()):
            _check_against_openapi(reply, operation["responses"])
        return reply

    def add(self, text, title=None):
        return self.call("POST", "/documents", {"title": title, "text": text}).expect(201)

    def upload(self, content, name="notes.txt", content_type="application/octet-stream"):
        head = (
            f'--edge\r\nContent-Disposition: form-data; name="file"; filename="{name}"\r\n'
            f"Content-Type: {content_type}\r\n\r\n"
        )
        body = head.encode() + content + b"\r\n--edge--\r\n"
        return self.call(
            "POST", "/documents", body, {"Content-Type": "multipart/form-data; boundary=edge"}
        )

    def delete(self, document):
        return self.call("DELETE", f"/documents/{document['id']}").expect(200)

    def documents(self):
        return self.call("GET", "/documents").expect(200)["documents"]

    def infer(self, documents, **fields):
        return self.call("POST", "/infer", question(documents, **fields))

    def ask(self, documents, **fields):
        return self.infer(documents, **fields).expect(200)

    @contextlib.contextmanager
    def stream(self, documents, **fields):
        """Yields an iterator of each event's name and data."""
        with self.open_request(
            "POST", "/infer", question(documents, stream=True, **fields)
        ) as connection:
            response = connection.getresponse()
            assert response.headers["Content-Type"] == "text/event-stream", response.read()
            yield _events(response)

    def records(self, prefix=""):
        """Returns the header and payload of each of the service's records."""
        listing = [PROGRAM, "ls", prefix, "--socket", self.address, "--namespace", RECORDS]
        keys = re.findall(r"\w+/\w+", subprocess.check_output(listing, text=True))
        with tiffin.connect(self.address) as store:
            parts = [store.namespace(RECORDS).get(key).split(b"\n", 1) for key in keys]
        return [(json.loads(header), payload) for header, payload in parts]


def disk_flags(folder, size="16MiB"):
    return "--disk", folder / "disk", "--disk-size", size


def service_of(engine, folder, *flags, **options):
    return Service(folder, "--engine", f"127.0.0.1:{engine.server_port}/v1/", *flags, **options)


def make_certificate(folder, name, subject=None):
    """Returns the files of a self-signed certificate for 127.0.0.1, and of its key.

    The default subject has no common name, which etcd would take for the name of a user.
    """
    certificate, key = folder / f"{name}.crt", folder / f"{name}.key"
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
    names = ["-subj", subject or f"/O={name}", "-addext", "subjectAltName=IP:127.0.0.1"]
    command = ["openssl", *request.split(), *names, "-out", certificate, "-keyout", key]
    subprocess.run(command, check=True, capture_output=True)
    return certificate, key


def call_as_other_user(port, path, *headers):
    """Returns the status that another user of this host gets."""
    command = ["curl", "-qs", "--noproxy", "*", "-o", os.devnull, "-w", "%{http_code}"]
    command += [*(f"-H{header}" for header in headers), f"http://127.0.0.1:{port}{path}"]
    return int(subprocess.check_output(command, user=OTHER_UID, cwd="/"))


def question(documents, task=SAMPLES["task"], max_tokens=6, **fields):
    ids = [document["id"] for document in documents]
    return {"doc_ids": ids, "task": task, "gen_params": {"max_tokens": max_tokens}, **fields}


@contextlib.contextmanager
def engine_process(*flags, **options):
    """Yields `python -m tiffin.engine` once it is ready, with its ready line as `ready`."""
    command = [sys.executable, "-m", "tiffin.engine", "--model", SMOL, *map(str, flags)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options) as process:
        try:
            process.ready = next((line for line in process.stdout if "ready" in line), None)
            assert process.ready
            yield process
        finally:
            process.terminate()


def _events(response):
    while line := response.readline():
        name = line.decode().removeprefix("event: ").strip()
        data = json.loads(response.readline().removeprefix(b"data: "))
        assert response.readline() == b"\n"
        yield name, data


def _check_against_openapi(reply, responses):
    described = responses["default" if reply.status in (401, 403) else str(reply.status)]
    if "$ref" in described:
        described = OPENAPI["components"]["responses"][described["$ref"].rpartition("/")[2]]
    kind = reply.headers.get_content_type()
    schema = described["content"][kind]["schema"]
    jsonschema.Draft202012Validator({**schema, "components": OPENAPI["components"]}).validate(
        reply.json if kind == "application/json" else reply.content.decode()
    )
