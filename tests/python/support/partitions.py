"""Runs fault scenarios on a cluster whose hosts are network namespaces.

This program runs in a namespace of its rng, which routes between the hosts. Its clients therefore
reach every node, even a partitioned one, which must refuse them by itself.
"""

import contextlib
import itertools
import json
import os
import random
import subprocess
import sys
import time
from pathlib import Path

import blocks
import tiffin
from clusters import LIVENESS, Cluster, Etcd
from history import Call, violations
from processes import eventually, running

ETCD = 3  # The number of etcd's host. The nodes are on hosts 0 to 2.
TIMEOUT = 0.5


def ip(command):
    subprocess.run(["ip", *command.split()], check=True)


def address(host):
    return f"10.77.{host}.2"


@contextlib.contextmanager
def hosts(count):
    """Yields, for each host, the command prefix that runs a program there."""
    ip("link set lo up")
    Path("/proc/sys/net/ipv4/ip_forward").write_text("1")
    names = [f"tiffin-test-{os.getpid()}-{host}" for host in range(count)]
    with contextlib.ExitStack() as cleanup:
        for host, name in enumerate(names):
            ip(f"netns add {name}")
            cleanup.callback(ip, f"netns delete {name}")
            ip(f"link add to{host} up type veth peer name out netns {name}")
            ip(f"address add 10.77.{host}.1/24 dev to{host}")
            ip(f"-n {name} address add {address(host)}/24 dev out")
            for device in ("lo", "out"):
                ip(f"-n {name} link set {device} up")
            ip(f"-n {name} route add default via 10.77.{host}.1")
        yield [("nsenter", f"--net=/run/netns/{name}") for name in names]


@contextlib.contextmanager
def partition(host, others):
    """Silently drops all packets between `host` and `others`."""
    pairs = [pair for other in others for pair in ((host, other), (other, host))]
    rules = [f"from {address(source)} to {address(target)} blackhole" for source, target in pairs]
    for rule in rules:
        ip(f"rule add {rule}")
    yield
    for rule in rules:
        ip(f"rule delete {rule}")


def fails_in_time(call):
    started = time.monotonic()
    try:
        call(timeout=TIMEOUT)
    except (tiffin.Unavailable, tiffin.Timeout):
        return time.monotonic() - started < TIMEOUT + 1
    return False


def isolation(cluster):
    a, b, c = cluster.stores
    b.put_many(["replaced", "untouched"], [b"old"] * 2)
    b.put("copied", b"old", replicas=2)
    blocks.save(b, 1)
    blocks.save(b.namespace("retired"), 2)
    with partition(1, [0, 2, ETCD]):
        assert fails_in_time(lambda **options: a.remove("replaced", **options))
        assert a.get("copied") == b"old"
        assert a.put("replaced", b"new", overwrite=True)
        a.namespace("retired").invalidate()
        assert fails_in_time(lambda **options: b.get("replaced", **options))
        assert fails_in_time(lambda **options: b.put("replaced", b"lost", **options))
        assert b.stats()["cluster_health"] == "fenced"
        assert blocks.load(b, 1) == 8
    cluster.wait_until_healthy()
    assert b.get_many(["replaced", "untouched"]) == c.get_many(["replaced", "untouched"])
    assert b.get_many(["replaced", "untouched"]) == [b"new", b"old"]
    assert (blocks.load(c, 1), blocks.load(b.namespace("retired"), 2)) == (8, 0)

    # Both still reach etcd, so both stay members, and neither can change the other's keys.
    with partition(1, [0]):
        assert fails_in_time(lambda **options: a.remove("untouched", **options))
        assert c.get("untouched") == b"old"
    assert a.remove("untouched")


def chaos(cluster, seed):
    calls, values = [], itertools.count()

    def random_call(store, generator):
        key, value = f"key-{generator.randrange(12)}", None
        kind = generator.choice(["get"] * 6 + ["put", "overwrite", "overwrite", "remove"])
        start, outcome = time.monotonic(), None
        with contextlib.suppress(tiffin.Unavailable, tiffin.Timeout):
            if kind == "get":
                value = store.get(key, timeout=TIMEOUT)
                outcome = True
            elif kind == "remove":
                outcome = store.remove(key, timeout=TIMEOUT)
            else:
                value = b"%d," % next(values) * generator.choice([1, 5000])
                options = {"replicas": generator.choice([1, 2]), "overwrite": kind == "overwrite"}
                outcome = store.put(key, value, timeout=TIMEOUT, **options)
        calls.append(Call(key, kind, value, start, time.monotonic(), outcome))
        time.sleep(0.004)

    remote = [tiffin.connect(f"tcp://{node.listen}", insecure=True) for node in cluster.nodes]
    generator = random.Random(seed)
    loops = [
        lambda store=store, rng=random.Random(generator.random()): random_call(store, rng)  # noqa: B008
        for store in (*cluster.stores, *cluster.stores, *remote)
    ]
    faults = ["kill", "pause", "isolate", "split", "etcd"] * 2
    lengths = [0.5] * 5 + [LIVENESS + 1.5] * 5
    with running(*loops):
        for fault, seconds in generator.sample(list(zip(faults, lengths, strict=True)), 10):
            time.sleep(0.7)
            inject_fault(cluster, fault, generator.randrange(3), seconds)
        cluster.wait_until_healthy()
        healed = len(calls)
        assert eventually(lambda: len(calls) > healed + 1000)
    report = {
        "violations": [text[:600] for text in violations(calls)[:5]],
        "hits": sum(call.kind == "get" and call.value is not None for call in calls),
        "writes": sum(call.kind != "get" and call.outcome is True for call in calls),
        "failures": sum(call.outcome is None for call in calls),
        "longest_seconds": max(call.end - call.start for call in calls),
    }
    print(json.dumps(report))


def inject_fault(cluster, fault, victim, seconds):
    node = cluster.nodes[victim]
    others = [host for host in range(3) if host != victim]
    if fault in ("kill", "pause"):
        (node.kill if fault == "kill" else node.pause)()
        time.sleep(seconds)
        (node.start if fault == "kill" else node.resume)()
    else:
        with partition(
            victim, {"isolate": [*others, ETCD], "split": others[:1], "etcd": [ETCD]}[fault]
        ):
            time.sleep(seconds)


def main(folder, scenario, *arguments):
    with hosts(4) as prefixes:
        etcd = Etcd(Path(folder), host=address(ETCD), prefix=prefixes[ETCD])
        with Cluster(Path(folder), etcd) as cluster:
            for host in range(3):
                cluster.add("--insecure", disk="64MiB", ip=address(host), prefix=prefixes[host])
            cluster.wait_until_healthy()
            {"isolation": isolation, "chaos": chaos}[scenario](cluster, *arguments)


if __name__ == "__main__":
    main(*sys.argv[1:])
