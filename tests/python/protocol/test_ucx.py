"""Tests UCX over its TCP and shared-memory transports. The latter fetches messages as RDMA does."""

import os
import socket
import subprocess

import pytest

import tiffin
from networks import NEAR, TOKEN, in_own_network, listening, listening_addresses, write_token
from processes import eventually, run_python

UCX = ("--transport", "ucx", "--plaintext")
SHARED_MEMORY = "posix,sysv,cma"

# Counts the bytes that this process reads straight from another's memory.
READ_COUNTER = """
#define _GNU_SOURCE
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>
long fetched;
ssize_t process_vm_readv(pid_t pid, const struct iovec* to, unsigned long tos,
                         const struct iovec* from, unsigned long froms, unsigned long flags) {
  ssize_t count = syscall(SYS_process_vm_readv, pid, to, tos, from, froms, flags);
  fetched += count;
  return count;
}
"""


def counts(node):
    stats = node.local.stats()
    return stats["ucx_links"], stats["ucx_fallbacks"]


def test_a_paged_read_is_fetched_from_the_nodes_memory(folder):
    counter = folder / "counter.so"
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-o", counter, "-"],
        input=READ_COUNTER,
        text=True,
        check=True,
    )
    script = """
        import ctypes, random
        fetched = ctypes.c_long.in_dll(ctypes.CDLL(sys.argv[2]), "fetched")
        remote = tiffin.connect(sys.argv[1], 30, plaintext=True)
        remote.put("opens the connection", b"v")
        # One message a page; more pages than one list of sizes holds; several pages a message.
        for page, count in ((32768, 64), (16384, 1100), (1024, 5000)):
            value = random.Random(page).randbytes(page * count)
            memory = memoryview(bytearray(2 * len(value)))
            pages = [memory[at : at + page] for at in range(0, len(memory), 2 * page)]
            remote.put("whole", value, overwrite=True)
            fetched.value = 0
            assert remote.get_into("whole", pages) == len(value)
            assert fetched.value == len(value), (page, fetched.value)
            assert b"".join(pages) == value
            assert bytes(memory).count(0) == len(value) + value.count(0)
            remote.put("paged", pages, overwrite=True)
            assert remote.get("paged") == value
            remote.remove_many(["whole", "paged"])
    """
    settings = {"UCX_TLS": SHARED_MEMORY, "UCX_RNDV_THRESH": "8k"}
    with listening(folder, *UCX, env=os.environ | settings) as node:
        run_python(script, node.url, counter, LD_PRELOAD=str(counter), **settings)
        assert counts(node)[1] == 0


@pytest.mark.parametrize("transports", ["tcp", SHARED_MEMORY])
def test_nothing_is_written_after_a_read_has_timed_out(folder, transports):
    script = """
        import signal, threading
        node, size = int(sys.argv[2]), 48 << 20
        remote = tiffin.connect(sys.argv[1], 30, plaintext=True)
        remote.put("key", b"v" * size)

        def stop_the_node_in_mid_read(buffer):
            while buffer[0] == 0:
                pass
            os.kill(node, signal.SIGSTOP)

        for _ in range(50):
            buffer = bytearray(size)
            stopper = threading.Thread(target=stop_the_node_in_mid_read, args=[buffer], daemon=True)
            stopper.start()
            try:
                remote.get_into("key", buffer, timeout=1)
            except tiffin.Error:
                break
            stopper.join()
            os.kill(node, signal.SIGCONT)
        else:
            raise AssertionError("no read was interrupted")
        stopper.join()
        buffer[:] = bytes(size)
        os.kill(node, signal.SIGCONT)
        with tiffin.connect(sys.argv[1], 30, plaintext=True) as again:
            assert again.get("key") == b"v" * size
        assert buffer == bytes(size)
    """
    with listening(folder, *UCX, env=os.environ | {"UCX_TLS": transports}) as node:
        run_python(script, node.url, node.process.pid, UCX_TLS=transports)
        assert node.local.remove("key")
        assert eventually(lambda: node.local.stats()["retired_bytes"] == 0)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"TIFFIN_PLAINTEXT": "0"}, "the caller did not ask for UCX"),
        ({"TIFFIN_UCX_LIBRARY": "/absent/libucp.so"}, "cannot load UCX"),
        ({"UCX_TLS": SHARED_MEMORY}, "UCX cannot reach the other end"),
    ],
)
def test_a_fallback_to_tcp_is_logged_and_counted(folder, settings, reason):
    script = """
        remote = tiffin.connect(sys.argv[1], 30)
        assert remote.put("key", b"v") and remote.get("key") == b"v"
    """
    environment = os.environ | {"UCX_TLS": "tcp"}
    with (
        (folder / "log").open("w") as log,
        listening(folder, *UCX, env=environment, stderr=log) as node,
    ):
        run_python(script, node.url, **{"TIFFIN_PLAINTEXT": "1", **settings})
        assert counts(node) == (0, 1)
        assert "\ntiffin_ucx_fallbacks_total 1\n" in node.local.metrics()
    assert "uses TCP instead of UCX" in (folder / "log").read_text()
    assert reason in (folder / "log").read_text()


def check_interfaces_and_an_unresponsive_fabric(folder):
    os.environ.update(UCX_TLS="tcp", UCX_TCP_PORT_RANGE="30000-30099")
    near = socket.inet_aton(NEAR)[::-1].hex().upper()
    with listening(folder, *UCX, "--token-file", write_token(folder), host=NEAR) as node:
        with tiffin.connect(node.url, 30, TOKEN) as encrypted:
            assert encrypted.put("key", b"v")
            assert listening_addresses(os.getpid()) == set()
        with tiffin.connect(node.url, 30, TOKEN, plaintext=True) as remote:
            assert remote.get("key") == b"v"
            assert counts(node) == (1, 1)
            assert listening_addresses(os.getpid()) == {near}
            assert listening_addresses(node.process.pid) == {near}

        # What is sent to UCX's ports now goes to a neighbour that does not exist.
        for command in (
            "neighbour add 10.78.0.9 lladdr 02:00:00:00:00:09 dev near",
            "route add default via 10.78.0.9 table 7",
            "rule add priority 2 lookup local",
            "rule delete priority 0",
            "rule add priority 1 ipproto tcp dport 30000-30099 lookup 7",
        ):
            subprocess.run(["ip", *command.split()], check=True)
        with tiffin.connect(node.url, 30, TOKEN, plaintext=True) as remote:
            assert remote.get("key") == b"v"
            assert counts(node) == (1, 2)


@pytest.mark.root
def test_ucx_uses_one_interface_and_falls_back_to_tcp_if_its_packets_are_lost(folder):
    in_own_network(check_interfaces_and_an_unresponsive_fabric, folder)
