"""Tests a cluster whose hosts are network namespaces. This script runs in the routing namespace.

The hosts share one file system, and so the token.
"""

import contextlib
import random
import socket
import subprocess
import sys

from masters import OURS, Master, curl
from mooncake_clients import MIB, client, config, replica_addresses
from partitions import address, hosts
from processes import eventually

ROUTER = "10.77.0.1"
ALL_PROTOCOLS = 3
WRITER = """
import random, sys
from mooncake_clients import client
# Many configurations give "localhost", which no other host can connect to.
with client(sys.argv[1], host="localhost") as store:
    assert store.put("from afar", random.Random(0).randbytes(1 << 20)) == 0
    print(flush=True)
    sys.stdin.read()
"""


@contextlib.contextmanager
def started(command):
    """Yields the process once it has printed a line."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=sys.path[0], **pipes) as process:
        try:
            assert process.stdout.readline()
            yield process
        finally:
            process.kill()


def check_access_from_other_hosts(master, elsewhere):
    metrics = f"http://{ROUTER}:{master.metrics_port}"
    assert curl(f"{master.metadata_url}?key=a")[0] == 404
    assert curl(f"{master.metadata_url}?key=a", prefix=elsewhere)[0] == 403
    assert curl(f"{metrics}/metrics", prefix=elsewhere)[0] == 403
    assert curl(f"{metrics}/health", prefix=elsewhere)[0] == 200
    assert curl(f"{metrics}/get_all_segments", prefix=elsewhere) == (200, "hidden\n")


def captured(interface, call):
    """Returns the bytes of all packets that cross the interface during `call`."""
    with socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(ALL_PROTOCOLS)) as tap:
        tap.bind((interface, 0))
        call()
        tap.setblocking(False)
        packets = []
        with contextlib.suppress(BlockingIOError):
            while True:
                packets.append(tap.recv(1 << 16))
        return b"".join(packets)


def check_encryption(store):
    value = b"a value to recognise" * 100
    assert store.put("secret", value, config(replica_num=2)) == 0
    seen = captured("to0", lambda: (store.health_check(), store.upsert("secret", value)))
    assert len(seen) > len(value)
    assert [text for text in (b"recognise", b"secret", b"/v3/") if text in seen] == []


def main():
    with contextlib.ExitStack() as running:
        first, second = running.enter_context(hosts(2))
        master = running.enter_context(Master("--client_ttl=2", host=ROUTER))
        writer = running.enter_context(
            started([*first, sys.executable, "-c", WRITER, master.address])
        )
        flags = [f"--host={address(1)}", f"--master_server_address={master.address}"]
        memory_server = [*second, OURS / "mooncake_client", "--global_segment_size=8MB", *flags]
        running.enter_context(started(memory_server))
        store = running.enter_context(client(master.address, 0, host=ROUTER))

        assert master.gauge("master_total_capacity_bytes") == 16 * MIB
        assert store.get("from afar") == random.Random(0).randbytes(MIB)
        assert replica_addresses(store, "from afar")[0].startswith(f"{address(0)}:")
        check_access_from_other_hosts(master, first)
        check_encryption(store)
        values = {f"key-{at}": random.Random(at).randbytes(MIB) for at in range(12)}
        for key, value in values.items():
            assert store.put(key, value, config(with_hard_pin=True)) == 0
        assert store.get_batch(list(values)) == list(values.values())
        assert store.batch_remove(list(values), force=True) == [0] * 12

        assert store.put("twice", b"value", config(replica_num=2)) == 0
        writer.kill()
        assert eventually(lambda: master.get("/get_all_segments").count("\n") == 1)
        assert store.get("twice") == b"value"
        assert (store.upsert("twice", b"new"), store.get("twice")) == (0, b"new")


if __name__ == "__main__":
    main()
