"""Tests the `tiffin` command's object subcommands, startup errors and shutdown."""

import json
import subprocess
from importlib.metadata import version

import pytest

import tiffin
from clusters import free_port
from processes import PROGRAM


def tiffin_command(*arguments, data=b"", expect=0):
    done = subprocess.run([PROGRAM, *map(str, arguments)], input=data, capture_output=True)
    assert done.returncode == expect, done.stderr
    return done.stdout if expect == 0 else done.stderr.decode()


def test_put_get_ls_and_rm(node, folder):
    at = ("--socket", node.address)
    value = bytes(range(256)) * 10_000 + b"\r\n"
    tiffin_command("put", *at, "line\nbreak", "--pin", "hard", data=value)
    assert "--overwrite" in tiffin_command("put", *at, "line\nbreak", data=b"other", expect=1)
    assert tiffin_command("get", *at, "line\nbreak") == value
    assert tiffin_command("ls", *at).split() == [b"2560002", b"hard", rb"line\x0abreak"]

    tiffin_command("get", *at, "line\nbreak", folder / "file")
    assert "not in the store" in tiffin_command("get", *at, "absent", folder / "file", expect=1)
    tiffin_command("put", *at, "--namespace", "other", "copy", folder / "file")
    assert tiffin.connect(node.address).namespace("other").get("copy") == value

    assert json.loads(tiffin_command("stats", *at, "--json"))["objects"] == 2
    assert b"64 MiB" in tiffin_command("stats", *at)
    assert "1 of 2 keys" in tiffin_command("rm", *at, "line\nbreak", "absent", expect=1)
    assert tiffin_command("rm", *at, "--namespace", "other", "--all") == b"removed 1 objects\n"
    assert "whole store" in tiffin_command("put", *at, "endless", "/dev/zero", expect=2)


def test_sigterm_exits_cleanly_and_leaves_no_file(node, folder):
    node.process.terminate()
    assert node.process.wait() == 0
    assert list(folder.iterdir()) == []
    assert "tiffin serve" in tiffin_command("stats", "--socket", node.address, expect=1)


def test_a_second_node_is_refused_and_names_the_first(node):
    error = tiffin_command("serve", "--socket", node.address, "--memory", "1MiB", expect=1)
    assert f"pid {node.process.pid}" in error
    assert tiffin.connect(node.address).put("key", b"v")


def test_more_memory_than_there_is_fails_at_the_start(folder):
    error = tiffin_command("serve", "--socket", folder / "socket", "--memory", "100TiB", expect=2)
    assert "the host has" in error or "the cgroup limit" in error
    assert "ask for less memory" in error
    assert list(folder.iterdir()) == []
    with pytest.raises(tiffin.InvalidArgument, match="ask for less memory"):
        tiffin.open(memory="100TiB")


def test_the_version_is_that_of_the_package():
    assert tiffin_command("--version").decode().split() == ["tiffin", version("tiffin")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "no prompts"),
        (b'{"prompt": "a"}\nplain text', "prompts:2: give one JSON request"),
        (b'{"text": "a"}', '"prompt" or "messages"'),
        ('{"prompt": "a"}'.encode("utf-16"), "in UTF-8"),
        (b'{"prompt": ' + b"[" * 100_000 + b"]" * 100_000 + b"}", "give one JSON request"),
    ],
    ids=range(5),
)
def test_warm_checks_its_file_before_it_sends_anything(folder, content, message):
    (folder / "prompts").write_bytes(content)
    command = [PROGRAM, "warm", folder / "prompts", "--engine", f"http://127.0.0.1:{free_port()}"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2
    assert message in done.stderr
