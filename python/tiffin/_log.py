"""Forwards the C++ library's log to the logger "tiffin", on a daemon thread.

Each process starts its own thread at its first `open()` or `connect()`, also after a fork.
"""

import atexit
import logging
import os
import threading

from tiffin import _native

logger = logging.getLogger("tiffin")

_LEVELS = (logging.DEBUG, logging.INFO, logging.WARNING, logging.ERROR)  # By tiffin::LogLevel.
_MAX_EXIT_WAIT_SECONDS = 2.0

# Holds this process's thread, if it has one. `setdefault` is atomic, so no lock is needed.
_forwarder: dict[str, threading.Thread] = {}


def start_forwarding() -> None:
    """Start the thread, unless this process already has one."""
    if _forwarder:
        return
    thread = threading.Thread(target=_forward, name="tiffin-log", daemon=True)
    if _forwarder.setdefault("thread", thread) is not thread:
        return
    _native.open_log_queue()
    try:
        thread.start()
    except RuntimeError:  # The interpreter is exiting or is out of threads. The next call retries.
        _forwarder.clear()


def _forward() -> None:
    while batch := _native.wait_for_log():
        messages, dropped = batch
        for level, text in messages:
            logger.log(_LEVELS[level], "%s", text.decode(errors="backslashreplace"))
        if dropped:
            logger.warning("%d log messages were dropped: the handlers are too slow", dropped)


# Delivers the last messages. The thread must also end before the interpreter does: Python aborts if
# it stops a daemon thread in the middle of a write to sys.stderr.
def _stop_forwarding() -> None:
    thread = _forwarder.get("thread")
    if thread is not None and thread.is_alive():
        _native.close_log_queue()
        thread.join(_MAX_EXIT_WAIT_SECONDS)


atexit.register(_stop_forwarding)
os.register_at_fork(after_in_child=_forwarder.clear)
