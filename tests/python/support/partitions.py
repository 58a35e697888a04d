"""Runs fault scenarios on a cluster whose hosts are network namespaces.

This program runs in a namespace of its own, which routes between the hosts. Its clients therefore
reach every node, even a partitioned one, which must refuse them by itself.
"""

import contextlib
import json
import os
import random
import subprocess
import sys
import time
from pathlib import Path

import blocks
import tiffin
from chaos import TIMEOUT, Recorder
from clusters import LIVENESS, Cluster, Etcd
from processes import ROOT, eventually, running

ETCD = 3  # The number of etcd's host. The nodes are on hosts 0 to 2.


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
    recorder, generator = Recorder(cluster), random.Random(seed)
    faults = ["kill", "pause", "isolate", "split", "etcd"] * 2
    lengths = [0.5] * 5 + [LIVENESS + 1.5] * 5
    with running(*recorder.loops(generator)):
        for fault, seconds in generator.sample(list(zip(faults, lengths, strict=True)), 10):
            time.sleep(0.7)
            inject_fault(cluster, recorder, fault, generator.randrange(3), seconds)
        cluster.wait_until_healthy()
        healed = len(recorder.calls)
        assert eventually(lambda: len(recorder.calls) > healed + 1000)
    cluster.wait_until_healthy()
    recorder.read_every_key()
    report = recorder.report()
    if report["violations"]:
        history = {"calls": recorder.calls, "outages": recorder.outages}
        report["history"] = str(ROOT / f"build/chaos-history-{seed}.json")
        Path(report["history"]).write_text(json.dumps(history, default=bytes.decode))
    print(json.dumps(report))


def inject_fault(cluster, recorder, fault, victim, seconds):
    node = cluster.nodes[victim]
    others = [host for host in range(3) if host != victim]
    if fault == "kill":
        recorder.kill(victim)
        time.sleep(seconds)
        node.start()
    elif fault == "pause":
        node.pause()
        time.sleep(seconds)
        node.resume()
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
