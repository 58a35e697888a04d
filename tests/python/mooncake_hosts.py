"""A pool whose hosts are network namespaces. This runs in the one that routes between them."""

import contextlib
import random
import subprocess
import sys

from masters import OURS, Master
from partitions import address, hosts
from pools import MIB, client, config, holders
from processes import eventually

ROUTER = "10.77.0.1"
WRITER = """
import random, sys
from pools import client
# "localhost" is what many configurations say, and no other host can dial that.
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


def main():
    with contextlib.ExitStack() as running:
        first, second = running.enter_context(hosts(2))
        master = running.enter_context(Master("--client_ttl=2", host=ROUTER))
        writer = running.enter_context(
            started([*first, sys.executable, "-c", WRITER, master.address])
        )
        flags = [f"--host={address(1)}", f"--master_server_address={master.address}"]
        lend = [*second, OURS / "mooncake_client", "--global_segment_size=8MB", *flags]
        running.enter_context(started(lend))
        store = running.enter_context(client(master.address, 0, host=ROUTER))

        assert master.gauge("master_total_capacity_bytes") == 16 * MIB
        assert store.get("from afar") == random.Random(0).randbytes(MIB)
        assert holders(store, "from afar")[0].startswith(f"{address(0)}:")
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
