"""Starts a real S3 server, and a proxy that injects faults in front of it."""

import contextlib
import http.client
import http.server
import itertools
import os
import subprocess
import threading
import urllib.parse
from dataclasses import dataclass

import boto3
import botocore.auth
import botocore.awsrequest
import botocore.config
import botocore.credentials

from clusters import free_port
from processes import ROOT, eventually

MINIO = ROOT / ".conda-s3/bin/minio"
ACCESS_KEY, SECRET_KEY = "tiffin-test", "secret/of+the=test"
# Keeps a node from the user's own AWS files, and from a cloud host's metadata service.
ISOLATED = {
    "AWS_CONFIG_FILE": "/nonexistent",
    "AWS_SHARED_CREDENTIALS_FILE": "/nonexistent",
    "AWS_EC2_METADATA_DISABLED": "true",
}
KEYS = {"AWS_ACCESS_KEY_ID": ACCESS_KEY, "AWS_SECRET_ACCESS_KEY": SECRET_KEY}


def environment(endpoint, variables=KEYS):
    """Returns the environment of a node that reaches nothing but `endpoint`."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
    return kept | ISOLATED | {"AWS_ENDPOINT_URL": endpoint} | variables


class Server:
    def __init__(self, folder, region="us-east-1"):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.region = region
        settings = {
            "MINIO_ROOT_USER": ACCESS_KEY,
            "MINIO_ROOT_PASSWORD": SECRET_KEY,
            "MINIO_SITE_REGION": region,
            "MINIO_BROWSER": "off",
            "MINIO_UPDATE": "off",
            "HOME": str(folder),
        }
        command = [MINIO, "server", "--quiet", "--address", f"127.0.0.1:{self.port}", folder / "s3"]
        self.process = subprocess.Popen(command, env=settings, stderr=subprocess.DEVNULL)
        self.s3 = self.client("s3")
        self._numbers = itertools.count()
        assert eventually(self._is_ready)

    def client(self, service):
        config = botocore.config.Config(proxies={}, retries={"total_max_attempts": 1})
        session = boto3.Session(ACCESS_KEY, SECRET_KEY, region_name=self.region)
        return session.client(service, endpoint_url=self.url, config=config)

    def new_bucket(self):
        name = f"bucket-{next(self._numbers)}"
        self.s3.create_bucket(Bucket=name)
        return Bucket(self, name)

    def _is_ready(self):
        with (
            contextlib.suppress(OSError),
            contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection,
        ):
            connection.request("GET", "/minio/health/cluster")
            return connection.getresponse().status == 200
        return False

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.kill()
        self.process.wait()


class Bucket:
    """Keys are relative to the prefix that the nodes use."""

    PREFIX = "team/cache/"

    def __init__(self, server, name):
        self.server = server
        self.name = name
        self.url = f"s3://{name}/{self.PREFIX}"

    def sizes(self, folder=""):
        listed = self.server.s3.list_objects_v2(Bucket=self.name, Prefix=self.PREFIX + folder)
        assert not listed["IsTruncated"]
        contents = listed.get("Contents", [])
        return {each["Key"].removeprefix(self.PREFIX): each["Size"] for each in contents}

    def packs(self):
        """Newest first."""
        return self.sizes("v1/packs/")

    def get(self, key):
        return self.server.s3.get_object(Bucket=self.name, Key=self.PREFIX + key)["Body"].read()

    def put(self, key, body):
        self.server.s3.put_object(Bucket=self.name, Key=self.PREFIX + key, Body=bytes(body))

    def delete(self, key):
        self.server.s3.delete_object(Bucket=self.name, Key=self.PREFIX + key)


@dataclass
class Request:
    method: str
    path: str
    headers: dict
    body: bytes

    @property
    def kind(self):
        if "list-type" in self.path and "epochs" not in self.path:
            return "list"
        if "/packs/" not in self.path:
            return "metadata"
        if self.method != "GET":
            return "upload" if self.method == "PUT" else "delete"
        return "table" if self.headers["range"].startswith("bytes=0-") else "read"


@dataclass
class Response:
    status: int
    body: bytes = b""
    headers: tuple = ()
    cut_at: int | None = None  # The connection closes after this many bytes of the body.


def s3_error(status, code):
    body = f"<Error><Code>{code}</Code><Message>Injected\nfault</Message></Error>"
    return Response(status, body.encode())


class MockServer(http.server.ThreadingHTTPServer):
    """Replies with what `respond` returns for a `Request`. `requests` lists those so far."""

    request_queue_size = 128

    def __init__(self, respond, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.respond = respond
        self.requests = []
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()


class Proxy(MockServer):
    """Forwards requests, unless `fault` returns a `Response` for one. `fault` may block."""

    def __init__(self, server, tls=None):
        self.upstream = server
        self.fault = lambda request: None
        super().__init__(lambda request: self.fault(request) or self.forward(request), tls)

    def forward(self, request):
        upstream = http.client.HTTPConnection("127.0.0.1", self.upstream.port)
        with contextlib.closing(upstream):
            upstream.request(request.method, request.path, request.body or None, request.headers)
            reply = upstream.getresponse()
            headers = [each for each in reply.getheaders() if each[0].lower() != "content-length"]
            headers = [each for each in headers if each[0].lower() != "transfer-encoding"]
            return Response(reply.status, reply.read(), tuple(headers))

    def in_small_pages(self, request, keys=2):
        """A fault. The server checks the node's signature, and then pages the listing itself."""
        if request.kind != "list" or self.forward(request).status != 200:
            return None
        signed = botocore.awsrequest.AWSRequest(
            "GET", f"{self.upstream.url}{request.path}&max-keys={keys}"
        )
        credentials = botocore.credentials.Credentials(ACCESS_KEY, SECRET_KEY)
        botocore.auth.S3SigV4Auth(credentials, "s3", self.upstream.region).add_auth(signed)
        url = urllib.parse.urlsplit(signed.url)
        return self.forward(Request("GET", f"{url.path}?{url.query}", dict(signed.headers), b""))

    def count(self, kind):
        return sum(request.kind == kind for request in self.requests)


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        # A node hangs up on a request that it has given up, and tests kill nodes.
        with contextlib.suppress(OSError):
            super().handle()

    def serve(self):
        headers = {name.lower(): value for name, value in self.headers.items()}
        body = self.rfile.read(int(headers.get("content-length", 0)))
        request = Request(self.command, self.path, headers, body)
        self.server.requests.append(Request(self.command, self.path, headers, body[:4096]))
        response = self.server.respond(request)
        self.send_response_only(response.status)
        for name, value in (*response.headers, ("Content-Length", len(response.body))):
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(response.body[: response.cut_at])
        self.close_connection = response.cut_at is not None

    do_GET = do_PUT = do_POST = do_DELETE = serve  # noqa: N815
