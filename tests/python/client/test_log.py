"""Tests that the C++ library's log reaches Python's `logging`."""

import logging
import re

import tiffin
from processes import eventually, run_python

OPEN_WITH_DISK = """
    import logging, threading
    def open_with_disk(name):
        tiffin.open("1MiB", f"{sys.argv[1]}/{name}", "16MiB").close()
"""


def test_an_embedded_store_logs_its_disk_at_info(folder, caplog):
    def records():
        return [record for record in caplog.records if f"disk '{folder}" in record.getMessage()]

    caplog.set_level(logging.INFO, "tiffin")
    with tiffin.open("1MiB"), tiffin.open("1MiB", folder, "16MiB"):
        assert eventually(records)
    assert [(record.name, record.levelno) for record in records()] == [("tiffin", logging.INFO)]


def test_ordinary_use_prints_nothing(folder):
    script = """
    os.dup2(1, 2)
    with tiffin.open("1MiB") as store:
        for _ in range(20):
            tiffin.connect(store.address).close()
        open_with_disk("disk")
    """
    assert run_python(OPEN_WITH_DISK + script, folder) == ""


def test_each_process_starts_its_own_thread_on_first_use_and_drains_it_at_exit(folder):
    script = """
    logging.basicConfig(level=logging.INFO, stream=sys.stdout)
    assert threading.active_count() == 1
    tiffin.open("1MiB").close()
    if os.fork() == 0:
        assert threading.active_count() == 1
        sys.exit(open_with_disk("child"))
    assert os.wait()[1] == 0
    open_with_disk("parent")
    """
    output = run_python(OPEN_WITH_DISK + script, folder)
    assert re.findall(r"INFO:tiffin:disk '.*/(\w+)'", output) == ["child", "parent"]


def test_a_blocked_handler_delays_no_store_and_dropped_messages_are_counted(folder):
    script = """
    import socket
    entered, released, messages = threading.Event(), threading.Event(), []
    class Blocking(logging.Handler):
        def emit(self, record):
            entered.set()
            released.wait()
            messages.append(record.getMessage())
    logging.basicConfig(level=logging.INFO, handlers=[Blocking()])
    open_with_disk("disk")
    entered.wait()
    with tiffin.open("1MiB", socket=f"{sys.argv[1]}/embedded") as store:
        for _ in range(1100):  # The node logs one warning for each malformed request.
            with socket.socket(socket.AF_UNIX) as client:
                client.connect(store.address)
                client.sendall(b"\\xff" * 64)
                assert client.recv(4096)
        assert store.put("key", b"value")
    released.set()
    while not messages or "were dropped" not in messages[-1]:
        time.sleep(0.01)
    print(len(messages) - 2 + int(messages[-1].split()[0]))
    """
    assert run_python(OPEN_WITH_DISK + script, folder) == "1100"
