"""Runs a node with the document service as a child process of the engine."""

import contextlib
import ctypes
import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import tiffin

_PR_SET_PDEATHSIG = 1


@dataclass(frozen=True)
class ServiceNode:
    process: "subprocess.Popen[str]"
    address: str
    url: str
    page: str  # The page's URL, which includes the token if the node generated it.


@contextlib.contextmanager
def service_node(engine_url: str, engine_key: str, flags: list[str]) -> Iterator[ServiceNode]:
    """Run the node. Call this on the main thread, before any other thread has started."""
    folders = [sysconfig.get_path("scripts"), str(Path(sys.executable).parent), *os.get_exec_path()]
    program = shutil.which("tiffin", path=os.pathsep.join(folders))
    if program is None:
        raise tiffin.Unavailable("the tiffin command is not on the PATH; put it there")
    with tempfile.TemporaryDirectory(prefix="tiffin-engine-") as folder:
        address, key_file = f"{folder}/socket", Path(folder, "key")
        key_file.write_text(engine_key)
        command = [program, "serve", "--socket", address, *flags]
        command += ["--engine", engine_url, "--engine-key-file", str(key_file)]
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, text=True, preexec_fn=_exit_with_parent
        ) as process:
            try:
                lines = iter(process.stdout or ())
                ready, page = (re.search(r"https?://\S+", next(lines, "")) for _ in range(2))
                if ready is None or page is None:
                    raise tiffin.Unavailable("the node did not start; see its error above")
                yield ServiceNode(process, address, ready[0], page[0])
            finally:
                process.terminate()
                # After Ctrl-C, Popen's exit would not wait for the node's flush.
                process.wait()


def _exit_with_parent() -> None:
    """Have the kernel send SIGTERM when the parent exits, even if the parent is killed."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
