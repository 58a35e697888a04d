"""Helpers for network tests: a listening node, a TCP relay and a private network namespace."""

import contextlib
import inspect
import socket
import subprocess
import sys
import threading
from pathlib import Path

import tiffin
from processes import PROGRAM, Node

TOKEN = "7f3a-a token of some length-91c4"
# The addresses of the two interfaces that `in_own_network` creates.
NEAR, OTHER = "10.78.0.1", "10.78.1.1"


def write_token(folder):
    (folder / "token").write_text(TOKEN + "\n")
    return folder / "token"


def in_own_network(function, folder):
    """Runs `function(folder)` in a process that has an isolated network namespace."""
    steps = [
        "mount -t sysfs sysfs /sys",  # UCX finds the interfaces there.
        "ip link set lo up",
        "ip link add near up type veth peer name other",
        "ip link set other up",
        f"ip address add {NEAR}/24 dev near",
        f"ip address add {OTHER}/24 dev other",
        'exec "$@"',
    ]
    script = (
        f"import pathlib, sys\nsys.path.append({str(Path(inspect.getfile(function)).parent)!r})\n"
    )
    script += f"import {function.__module__} as tests\n"
    script += f"tests.{function.__name__}(pathlib.Path(sys.argv[1]))"
    command = ["unshare", "--net", "--mount", "sh", "-ec", "\n".join(steps), "sh"]
    command += [sys.executable, "-c", script, folder]
    subprocess.run(command, cwd=Path(__file__).parent, check=True, timeout=300)


@contextlib.contextmanager
def listening(folder, *flags, host="127.0.0.1", **options):
    """Yields a standalone node, with its `url` and a `local` client."""
    flags += ("--memory", "64MiB", "--listen", f"{host}:0")
    with Node(folder / "socket", *flags, **options) as node, tiffin.connect(node.address) as local:
        node.local = local
        node.port = int(local.stats()["network_address"].rpartition(":")[2])
        node.url = f"tcp://{host}:{node.port}"
        yield node


class Relay:
    """A TCP proxy that records traffic in `seen`, and corrupts any match of `corrupt_pattern`."""

    def __init__(self, port, host="127.0.0.1"):
        self.seen, self.corrupt_pattern = bytearray(), None
        self._target = host, port
        self._listener = socket.create_server((host, 0))
        self.url = f"tcp://{host}:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                ends = (
                    self._listener.accept()[0],
                    socket.create_connection(self._target),
                )
                for pair in (ends, ends[::-1]):
                    threading.Thread(target=self._forward, args=pair, daemon=True).start()

    def _forward(self, source, target):
        with contextlib.suppress(OSError), source:
            while data := source.recv(1 << 16):
                self.seen += data
                if self.corrupt_pattern and self.corrupt_pattern in data:
                    data = data.replace(self.corrupt_pattern, b"!" + self.corrupt_pattern[1:], 1)
                target.sendall(data)
            target.shutdown(socket.SHUT_RDWR)

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()


def listening_addresses(pid):
    """Returns the addresses that the process listens on, in /proc's hex form and without ports."""
    owned = set()
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            owned.add(str(link.readlink()))
    tables = [Path(f"/proc/{pid}/net/{name}") for name in ("tcp", "tcp6")]
    rows = [
        row.split() for table in tables if table.exists() for row in table.read_text().splitlines()
    ]
    return {
        row[1].split(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in owned
    }


def refusal(folder, *flags):
    """Returns the error output of a `tiffin serve` that must refuse to start."""
    command = [PROGRAM, "serve", "--socket", folder / "refused", "--memory", "1MiB", *flags]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode in (1, 2)
    return done.stderr
