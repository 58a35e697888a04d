"""test_shipping.py runs this where only Python and the wheel exist. Arguments: COMMAND FOLDER."""

import importlib.util
import json
import subprocess
import sys
import urllib.request
from pathlib import Path

import tiffin

command, folder = sys.argv[1], Path(sys.argv[2])
assert not importlib.util.find_spec("torch")
assert not importlib.util.find_spec("numpy")
socket, value = str(folder / "socket"), bytes(range(256)) * 4096
flags = ["--socket", socket, "--memory", "8MiB", "--disk", folder / "disk", "--disk-size", "64MiB"]


def serve(job):
    arguments = [command, "serve", *flags, "--http", "127.0.0.1:0"]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True) as node:
        try:
            (url,) = (word for word in node.stdout.readline().split() if word.startswith("http:"))
            with tiffin.connect(socket, timeout=60) as store:
                job(store, url.rstrip("/"))
        finally:
            node.terminate()
    assert node.returncode == 0


def fill(store, url):
    assert all(store.put(str(key), value[key:]) for key in range(16))
    with urllib.request.urlopen(url + "/") as page:
        assert b"<title>Tiffin" in page.read()
    with urllib.request.urlopen(url + "/documents") as documents:
        assert json.load(documents)["documents"] == []


def read_from_disk(store, url):
    assert all(store.get(str(key)) == value[key:] for key in range(16))
    assert store.stats()["disk_hits"] == 16
    assert subprocess.check_output([command, "get", "--socket", socket, "3"]) == value[3:]


subprocess.run([command, "doctor", *flags], check=True)
serve(fill)
serve(read_from_disk)
with tiffin.open(memory="8MiB", disk=folder / "disk", disk_size="64MiB", timeout=60) as embedded:
    assert embedded.get("5") == value[5:]
print("finished")
