"""Restarts the chart's nodes one at a time, as a rollout does, while clients keep working."""

import contextlib
import itertools
import random
import time

import pytest
from charts import render
from pods import Ports, pod_of, secret

import blocks
import tiffin
from clusters import Etcd
from processes import eventually, running

SOCKET = "/run/tiffin/tiffin.sock"
PROMPTS = 200  # At 128 KiB each, more than a node's memory.


def value_of(key):
    return random.Random(key).randbytes(100)


class Client:
    """Works as an engine does: any failure of the store is a miss. Any other error is a bug."""

    def __init__(self, number, store):
        self.number, self.store = number, store
        self.random = random.Random(number)
        self.keys = itertools.count()
        self.hits, self.requests = 0, 0
        self.pins = []

    def serve_request(self):
        prompt = self.random.randrange(PROMPTS)
        with contextlib.suppress(tiffin.Error):
            hit = blocks.load(self.store, prompt)  # This checks each byte.
            self.hits += hit
            if hit < 8:
                blocks.save(self.store, prompt)
        self.requests += 1

    def store_pin(self):
        """Records the hard pins that the store acknowledges."""
        time.sleep(0.005)  # So that even a slow run cannot fill the nodes with pins.
        number = next(self.keys)
        key = f"{self.number}-{number}"
        with contextlib.suppress(tiffin.Error):
            if self.store.put(key, value_of(key), pin=tiffin.Pin.HARD, replicas=1 + number % 2):
                self.pins.append(key)


@pytest.mark.parametrize("disks", [["/var/lib/tiffin/disk"], []], ids=["disks", "no disks"])
def test_a_rolling_restart_under_load_loses_no_hard_pin(folder, disks):
    with contextlib.ExitStack() as stack:
        etcd = Etcd(folder)
        stack.callback(etcd.kill)
        values = {
            "tokenSecret": "token",
            "externalEtcd": {"endpoints": [etcd.url], "plaintext": True},
            "memory": "16Mi",
            "settings": {"max-objects": 200_000},
            "disk": {"paths": disks, "size": "64Mi"},
        }
        objects = render(folder, values) | {
            ("Secret", "token"): secret("token", {"token": "t" * 64})
        }
        ports = Ports()

        def start(number):
            # A new pod has a new file system, and keeps only the host's folders.
            pod = pod_of(folder, f"host-{number}", objects, "DaemonSet", "tiffin", ports)
            stack.enter_context(pod).wait_until_ready()
            return pod

        pods = [start(number) for number in range(3)]
        stores = [stack.enter_context(tiffin.connect(pod.path(SOCKET), timeout=60)) for pod in pods]

        def is_settled():
            return all([node.health for node in each.nodes()] == ["ok"] * 3 for each in stores)

        assert eventually(is_settled)
        for number, store in enumerate(stores):
            blocks.save(store, PROMPTS + number, pin=tiffin.Pin.HARD)
        # With an engine's timeout. They stay connected through all restarts.
        clients = [
            Client(number, stack.enter_context(tiffin.connect(pod.path(SOCKET), timeout=5)))
            for number, pod in enumerate(pods)
        ]

        def all_advance(count, among=clients):
            before = [count(client) for client in among]
            return eventually(lambda: all(map(int.__lt__, before, map(count, among))))

        loops = [loop for each in clients for loop in (each.serve_request, each.store_pin)]
        with running(*loops):
            for number in range(3):
                assert all_advance(lambda client: len(client.pins))
                pods[number].stop()
                # No call hangs, not even on the host without a node, and the others still hit.
                others = clients[:number] + clients[number + 1 :]
                assert all_advance(lambda client: client.requests)
                assert all_advance(lambda client: client.hits, others)
                assert all_advance(lambda client: len(client.pins), others)
                pods[number] = start(number)
            assert all_advance(lambda client: client.hits)

        assert eventually(is_settled)
        pins = [key for client in clients for key in client.pins]
        for store in stores:
            assert [key for key in pins if store.get(key) != value_of(key)] == []
            assert [blocks.load(store, PROMPTS + number) for number in range(3)] == [8] * 3
            assert store.stats()["hidden_objects"] == 0
        print(f"{len(pins)} hard pins, {sum(client.requests for client in clients)} requests")


def test_a_node_without_a_disk_hands_over_the_pins_that_it_takes_while_it_stops(cluster):
    writer, reader = cluster.start(2)
    keys, acknowledged = map(str, itertools.count()), []

    def put():
        with contextlib.suppress(tiffin.Error):
            if writer.put(key := next(keys), b"value", pin=tiffin.Pin.HARD, timeout=5):
                acknowledged.append(key)

    for _ in range(6):
        acknowledged.clear()
        with running(put):
            assert eventually(lambda: len(acknowledged) > 50)
            cluster.nodes[0].stop()
        assert [key for key in acknowledged if reader.get(key) is None] == []
        cluster.nodes[0].start()
        cluster.wait_until_healthy()
