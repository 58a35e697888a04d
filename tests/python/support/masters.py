"""Runs real `mooncake_master` processes, from tiffin-mooncake (OURS) or from Mooncake (THEIRS)."""

import socket
import subprocess
import sys
import urllib.request
from pathlib import Path

from clusters import free_port
from processes import ROOT, eventually

OURS = Path(sys.executable).parent
THEIRS = ROOT / ".venv-mooncake" / "bin"


def listens(port, host="127.0.0.1"):
    with socket.socket() as probe:
        return probe.connect_ex((host, port)) == 0


def fetch(url, method="GET", body=None, tls=None):
    """Returns the status and the body."""
    handlers = urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=tls)
    opener = urllib.request.build_opener(*handlers)
    try:
        with opener.open(urllib.request.Request(url, body, method=method)) as response:
            return response.status, response.read()
    except urllib.error.HTTPError as error:
        return error.code, error.read()


def curl(url, *options, prefix=(), **process):
    """Returns the status, or 0 if there was no answer, and the body."""
    command = [*prefix, "curl", "-qsk", "--noproxy", "*", "-w", "%{http_code}", *options, url]
    output = subprocess.run(
        command, stdout=subprocess.PIPE, text=True, timeout=30, **process
    ).stdout
    return int(output[-3:]), output[:-3]


class Master:
    def __init__(self, *flags, programs=OURS, host="127.0.0.1", port=None):
        self.host, self.port = host, port or free_port()
        self.metadata_port, self.metrics_port = free_port(), free_port()
        self.address = f"{host}:{self.port}"
        self.metadata_url = f"http://{host}:{self.metadata_port}/metadata"
        self.command = [
            programs / "mooncake_master",
            f"--rpc_address={host}",
            f"--port={self.port}",
            "--enable_http_metadata_server=true",
            f"--http_metadata_server_host={host}",
            f"--http_metadata_server_port={self.metadata_port}",
            f"--metrics_host={host}",
            f"--metrics_port={self.metrics_port}",
            *flags,
        ]
        self.start()

    def start(self):
        self.process = subprocess.Popen(self.command)
        ports = (self.port, self.metadata_port, self.metrics_port)
        eventually(
            lambda: (
                self.process.poll() is not None or all(listens(port, self.host) for port in ports)
            )
        )
        assert self.process.poll() is None

    def kill(self):
        self.process.kill()
        self.process.wait()

    def get(self, path):
        """Returns the text at a path of the metrics port."""
        status, body = fetch(f"http://{self.host}:{self.metrics_port}{path}")
        assert status == 200, body
        return body.decode()

    def gauge(self, name):
        lines = self.get("/metrics").splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith(f"{name} "))

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill()
