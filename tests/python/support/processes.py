"""Runs real nodes and Python clients in other processes, and polls for conditions."""

import contextlib
import os
import signal
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

PROGRAM = str(Path(sys.executable).with_name("tiffin"))
SUPPORT = Path(__file__).parent
ROOT = SUPPORT.parents[2]


class Node:
    def __init__(self, address, *flags, prefix=(), **popen_options):
        self.prefix = prefix
        self.address = str(address)
        self.flags = flags
        self.popen_options = popen_options
        self.start()

    def start(self):
        command = [*self.prefix, PROGRAM, "serve", "--socket", self.address, *map(str, self.flags)]
        self.process = subprocess.Popen(
            command, stdout=subprocess.PIPE, text=True, **self.popen_options
        )
        with self.process.stdout as output:
            line = output.readline()
        if "ready" not in line:
            self.kill()
        assert "ready" in line

    def kill(self):
        self.process.kill()
        self.process.wait()

    def stop(self):
        self.process.terminate()
        assert self.process.wait() == 0

    def pause(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitpid(self.process.pid, os.WUNTRACED)

    def resume(self):
        self.process.send_signal(signal.SIGCONT)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill()


def _python(script, arguments):
    prelude = "import os, sys, time, tiffin\n"
    return [sys.executable, "-c", prelude + textwrap.dedent(script), *map(str, arguments)]


def run_python(script, *arguments, **environment):
    """Returns what the script printed."""
    done = subprocess.run(
        _python(script, arguments),
        env={**os.environ, "PYTHONPATH": str(ROOT / "tests"), **environment},
        cwd=SUPPORT,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


@contextlib.contextmanager
def python_process(script, *arguments):
    """Yields the process once it has printed a line, which is stored as its `first_line`."""
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    options |= {
        "cwd": SUPPORT,
        "env": {**os.environ, "PYTHONPATH": str(ROOT / "tests")},
    }
    with subprocess.Popen(_python(script, arguments), **options) as process:
        try:
            process.first_line = process.stdout.readline().strip()
            assert process.first_line
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def running(*loops):
    """Repeats each function on a thread of its own, and raises what any of them raised."""
    stop, failures = threading.Event(), []

    def repeat(loop):
        try:
            while not stop.is_set():
                loop()
        except BaseException as failure:
            failures.append(failure)

    threads = [threading.Thread(target=repeat, args=(loop,)) for loop in loops]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        stop.set()
        for thread in threads:
            thread.join()
    if failures:
        raise failures[0]


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.005)
    return True
