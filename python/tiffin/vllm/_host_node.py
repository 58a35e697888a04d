"""Starts the node that one user's engines on a host share when no address is configured."""

import fcntl
import os
import shutil
import stat
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

import tiffin
from tiffin.vllm._log import log
from tiffin.vllm._settings import Settings

# A node accepts clients while it scans its disks, unless they may hold hard-pinned blocks.
_START_SECONDS = 120.0
_POLL_SECONDS = 0.02


def join_or_start(settings: Settings) -> str:
    """Return the address of this host's node. If none is running, the lock's holder starts it."""
    try:
        folder = _private_folder()
        address = str(folder / "node.sock")
        deadline = time.monotonic() + _START_SECONDS
        with (folder / "election.lock").open("w") as lock:
            while not _is_running(address, settings.timeout):
                if _try_lock(lock.fileno()):
                    # The previous holder of the lock may have just started it.
                    if not _is_running(address, settings.timeout):
                        _start(folder, address, settings, deadline)
                    break
                _sleep_or_time_out(deadline)
        return address
    except OSError as error:
        raise tiffin.Unavailable(f"cannot start a node: {error}; set `address`") from error


def _private_folder() -> Path:
    folder = Path(tempfile.gettempdir()) / f"tiffin-{os.getuid()}"
    folder.mkdir(mode=0o700, exist_ok=True)
    status = folder.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & 0o077:
        raise tiffin.Unavailable(
            f"{folder} is not private to this user; remove it, or set `address`"
        )
    return folder


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _is_running(address: str, timeout: float) -> bool:
    try:
        tiffin.connect(address, timeout).close()
    except tiffin.Unavailable:
        return False
    return True


def _sleep_or_time_out(deadline: float) -> None:
    if time.monotonic() > deadline:
        raise tiffin.Timeout(f"this host's node has not started within {_START_SECONDS:g} s")
    time.sleep(_POLL_SECONDS)


def _start(folder: Path, address: str, settings: Settings, deadline: float) -> None:
    search_path = [
        sysconfig.get_path("scripts"),
        str(Path(sys.executable).parent),
        *os.get_exec_path(),
    ]
    program = shutil.which("tiffin", path=os.pathsep.join(search_path))
    if program is None:
        raise tiffin.Unavailable("the tiffin command is not on the PATH; put it there")
    command = [program, "serve", "--socket", address, "--memory", settings.memory or "4GiB"]
    if settings.disk:
        command += [
            "--disk",
            str(Path(settings.disk).absolute()),
            "--disk-size",
            settings.disk_size,
        ]
    log_file = folder / "node.log"
    # The shell exits at once, so the node is not among the descendants that vLLM kills on exit.
    script = 'log=$1; shift; ("$@"; echo "tiffin: exited with $?") >"$log" 2>&1 </dev/null &'
    log_file.write_text("")
    subprocess.run(
        ["sh", "-c", script, "sh", log_file, *command], cwd="/", start_new_session=True, check=False
    )
    while not _is_running(address, settings.timeout):
        output = log_file.read_text(errors="replace")
        if "tiffin: exited" in output:
            raise tiffin.Unavailable(f"this host's node did not start: {' '.join(output.split())}")
        _sleep_or_time_out(deadline)
    log.info(
        "Tiffin: started a node on %s, which runs until `tiffin stop`; see %s", address, log_file
    )
