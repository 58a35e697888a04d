"""Tests the commands that are given no socket: how they find a node, examine it and stop it."""

import json
import os
import subprocess

import pytest

import tiffin
from processes import PROGRAM, Node, python_process


@pytest.fixture(autouse=True)
def own_temporary_folder(folder, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.delenv("TIFFIN_SOCKET", raising=False)


def run(*arguments, expect=0):
    done = subprocess.run([PROGRAM, *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == expect, done.stderr
    return done.stdout + done.stderr


def pid_found():
    return json.loads(run("stats", "--json"))["pid"]


def findings(*flags, expect=0):
    output = subprocess.run([PROGRAM, "doctor", "--json", *flags], capture_output=True, text=True)
    assert output.returncode == expect, output.stderr
    rows = json.loads(output.stdout)["findings"]
    return "\n".join(f"{row['level']} {row['check']}: {row['finding']}" for row in rows)


def test_a_node_without_flags_is_found_and_stopped(folder):
    assert "this user runs no node" in run("stats", expect=1)
    with subprocess.Popen([PROGRAM, "serve", "--memory=4MiB"], stdout=subprocess.PIPE) as node:
        try:
            assert f"{folder}/tiffin-{os.getuid()}/node.sock" in node.stdout.readline().decode()
            with Node(folder / "other", "--memory", "4MiB"):
                assert pid_found() == node.pid
                assert "objects 0" in run("top", "--once", "--interval=0.05")
                assert "stopped the node" in run("stop")
                assert node.poll() == 0
        finally:
            node.kill()


def test_the_only_node_is_found_on_any_socket_and_two_are_not_guessed_between(folder):
    with Node(folder / "first", "--memory", "4MiB") as first:
        assert pid_found() == first.process.pid
        with Node(folder / "second", "--memory", "4MiB") as second:
            assert f"--socket: {first.address}, {second.address}" in run("stop", expect=2)
            first.kill()
            assert pid_found() == second.process.pid


def test_a_folder_that_others_can_enter_is_refused(folder):
    (folder / f"tiffin-{os.getuid()}").mkdir(mode=0o755)
    assert "is not private to this user" in run("stats", expect=2)
    assert "is not private to this user" in run("serve", expect=2)


def test_stop_waits_for_the_flush_and_loses_no_pin_unless_forced(folder):
    disk = ("--disk", folder / "disk", "--disk-size", "16MiB")
    with Node(folder / "socket", "--memory", "4MiB", *disk) as node:
        tiffin.connect(node.address).put("key", b"value", pin=tiffin.Pin.HARD)
        run("stop")
        assert node.process.poll() == 0
        node.start()
        assert run("get", "key") == "value"
    with Node(folder / "socket", "--memory", "4MiB") as node:
        tiffin.connect(node.address).put("key", b"value", pin=tiffin.Pin.HARD)
        assert "1 hard-pinned objects" in run("stop", expect=1)
        assert run("get", "key") == "value"
        run("stop", "--force")
        assert node.process.poll() == 1


def test_stop_leaves_a_program_with_an_embedded_node_alone(folder):
    script = "s = tiffin.open(memory='4MiB', socket=sys.argv[1]); print(1, flush=True); input()"
    with python_process(script, folder / "socket") as program:
        assert "stop that program" in run("stop", "--socket", folder / "socket", expect=2)
        assert program.poll() is None
    assert "over the network" in run("stop", "--address", "tcp://127.0.0.1:1", expect=2)


def test_doctor_examines_the_live_node_and_not_its_own_defaults(folder, cluster):
    assert "ok socket" in findings()
    first, _ = cluster.start(2, disk="16MiB")
    cluster.nodes[1].kill()
    assert f"(pid {cluster.nodes[0].process.pid})" in (report := findings())
    for expected in ("ok memory: 0 B of 32 MiB", "of 16 MiB are in use", "nothing has been stored"):
        assert expected in report
    assert f"warning cluster: {cluster.nodes[1].listen} is " in report
    assert "standalone" not in report
    cluster.wait_until_healthy(0)
    first.put("key", b"value")
    assert "note use: values are stored, but none has been read" in findings()
    assert f"{cluster.nodes[1].listen} is offline" in findings()
    assert " offline " in run("cluster")
    listed = [json.loads(run("cluster", "--json", *more)) for more in ([], ["--offline"])]
    assert list(map(len, listed)) == [1, 2]
