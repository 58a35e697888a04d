"""Tests the log that `tiffin serve` prints on standard error."""

import fcntl
import json
import os
import re
import socket
import subprocess
from datetime import datetime, timedelta, timezone
from pathlib import Path

import pytest

import tiffin
from clusters import free_port
from processes import PROGRAM, Node

TIME = r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}Z"


def log_of(folder, *flags, **variables):
    """Returns the log of a node that writes one warning, and info lines from start to stop."""
    flags = ("--memory", "1MiB", "--disk", folder / "disk", "--disk-size", "4MiB", *flags)
    env = {**os.environ, "TIFFIN_COLOUR": "red", **variables}
    with (folder / "log").open("w") as log, Node(folder / "s", *flags, stderr=log, env=env) as node:
        node.stop()
    return (folder / "log").read_text().splitlines()


def cause_a_warning(node):
    """Sends a malformed frame, and returns when the node has replied with an error."""
    with socket.socket(socket.AF_UNIX) as client:
        client.settimeout(30)
        client.connect(node.address)
        client.sendall(b"\xff" * 64)
        assert client.recv(4096)


def test_a_text_line_has_the_utc_time_and_the_level(folder):
    warning, info, started, stopping, stopped = log_of(folder, TZ="XYZ-9")
    assert re.fullmatch(f"{TIME} warning ignored: TIFFIN_COLOUR is not a setting.*", warning)
    assert re.fullmatch(f"{TIME} info disk '.*", info)
    assert re.fullmatch(f"{TIME} info Tiffin [0-9.]+ \\(pid \\d+\\) serves {folder}/s", started)
    assert stopping.endswith(f" info stopping, on SIGTERM from pid {os.getpid()}")
    assert stopped.endswith(" info stopped")
    logged_at = datetime.strptime(info.split()[0], "%Y-%m-%dT%H:%M:%S.%f%z")
    assert abs(datetime.now(timezone.utc) - logged_at) < timedelta(minutes=10)


def test_the_level_comes_from_a_flag_a_variable_or_the_config(folder):
    def levels(*flags, **variables):
        return {line.split()[1] for line in log_of(folder, *flags, **variables)}

    (folder / "tiffin.toml").write_text('log-level = "error"')
    assert levels("--log-level", "debug") >= {"info", "warning"}
    assert levels(TIFFIN_LOG_LEVEL="warning") == {"warning"}
    assert levels("--config", folder / "tiffin.toml") == set()


def test_a_json_line_is_valid_whatever_bytes_the_message_has(folder):
    variable = os.fsdecode(b'TIFFIN_"\\\n\xff{}%v')
    lines = log_of(folder, TIFFIN_LOG_FORMAT="json", **{variable: "1"})
    entries = [json.loads(line) for line in lines]
    assert [entry["level"] for entry in entries] == ["warning"] * 2 + ["info"] * 4
    assert all(list(entry) == ["time", "level", "message"] for entry in entries)
    assert all(re.fullmatch(TIME, entry["time"]) for entry in entries)
    assert r'TIFFIN_"\x5c\x0a\xff{}%v' in entries[1]["message"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [(("--socket-mode", "9"), "not a mode"), (("--memroy", "1"), "unknown flag")],
)
def test_the_final_error_follows_the_format(flags, cause):
    def error(*more):
        done = subprocess.run([PROGRAM, "serve", *flags, *more], capture_output=True, text=True)
        assert (done.returncode, done.stdout) == (2, "")
        assert cause in done.stderr
        return done.stderr

    assert error().startswith("tiffin: ")
    assert json.loads(error("--log-format", "json"))["level"] == "error"


def test_a_node_survives_a_closed_pipe(folder):
    reader, writer = os.pipe()
    os.close(reader)
    env = {**os.environ, "TIFFIN_COLOUR": "red"}
    with (
        os.fdopen(writer, "w") as log,
        Node(folder / "s", "--memory", "1MiB", stderr=log, env=env) as node,
    ):
        cause_a_warning(node)
        node.stop()


def test_without_standard_error_the_log_goes_into_no_other_file(folder):
    with Node(
        folder / "s", "--memory", "1MiB", prefix=("sh", "-c", 'exec "$@" 2>&-', "sh")
    ) as node:
        assert Path(f"/proc/{node.process.pid}/fd/2").samefile(os.devnull)


def test_a_full_pipe_drops_whole_lines_and_does_not_stall_the_node(folder):
    flags = ("--memory", "1MiB", "--log-format", "json")
    with Node(folder / "s", *flags, stderr=subprocess.PIPE) as node, node.process.stderr as log:
        fcntl.fcntl(log, fcntl.F_SETPIPE_SZ, 4096)
        for _ in range(100):
            cause_a_warning(node)
        with tiffin.connect(node.address) as store:
            assert store.put("key", b"value")
        fcntl.fcntl(log, fcntl.F_SETPIPE_SZ, 65536)
        cause_a_warning(node)
        node.stop()
        _, *messages, _, _ = [json.loads(line)["message"] for line in log]  # Less start and stop.
    dropped = re.fullmatch(r"(\d+) log messages were dropped.*", messages[-2])
    assert int(dropped[1]) + len(messages) - 1 == 101


def test_doctor_prints_plain_messages(folder):
    flags = ("--memory", "1MiB", "--http", "127.0.0.1:0", "--engine", f"127.0.0.1:{free_port()}")
    env = {**os.environ, "XDG_DATA_HOME": str(folder), "TIFFIN_LOG_FORMAT": "json"}
    done = subprocess.run([PROGRAM, "doctor", *flags], env=env, capture_output=True, text=True)
    assert done.stderr.startswith(f"tiffin: documents are kept in '{folder}/")
