"""Tests the metrics, the Grafana dashboard and `tiffin top`."""

import fcntl
import json
import os
import pty
import re
import struct
import subprocess
import termios
import time
import urllib.parse
import urllib.request

import pytest

import blocks
import tiffin
from clusters import free_port
from processes import PROGRAM, ROOT, eventually, python_process, running
from services import Service, make_certificate
from tiffin import kv

ODD_NAME = b'a"b\\c\nd\x1b[31m\xff'


class Metrics(dict):
    """Maps each series of an exposition, without the prefix `tiffin_`, to its value."""

    def __init__(self, text):
        samples = [line.rsplit(" ", 1) for line in text.splitlines() if not line.startswith("#")]
        super().__init__((name.removeprefix("tiffin_"), float(value)) for name, value in samples)
        assert len(self) == len(samples)

    def of(self, metric):
        """Returns the metric's nonzero series, keyed by their label values."""
        return {
            " ".join(re.findall('="(.*?)"', name)): value
            for name, value in self.items()
            if name.startswith(metric + "{") and value
        }


def metrics_of(store):
    return Metrics(store.metrics())


@pytest.fixture
def service(folder):
    flags = ("--disk", folder / "disk", "--disk-size", "64MiB", "--quota", "small=64KiB")
    listen = f"127.0.0.1:{free_port()}"
    with Service(folder, *flags, "--listen", listen, memory="8MiB") as node:
        node.remote = f"tcp://{listen}"
        yield node


@pytest.fixture
def local(service):
    with tiffin.connect(service.address, timeout=30) as store:
        yield store


def lease_and_load(store):
    memory = memoryview(bytearray(10 * blocks.PAGE_BYTES)).cast("B", [10, blocks.PAGE_BYTES])
    cache, prompt = kv.Cache(store), blocks.prompt(1, 10)
    with cache.lease(prompt) as prefix:
        cache.load(prompt, kv.Pages(blocks.LAYOUT, [[memory]]), [list(range(10))], lease=prefix)


def load(store):
    blocks.load(store, 1, 10)


def get_into(store):
    buffers = [bytearray(blocks.PAGE_BYTES) for _ in range(10)]
    store.blocks().get_many_into(blocks.prompt(1, 10).keys(), buffers)


@pytest.mark.parametrize("over_network", [False, True])
@pytest.mark.parametrize("look_up", [lease_and_load, load, get_into])
def test_three_in_memory_two_on_disk_and_five_absent(service, local, look_up, over_network):
    blocks.save(local, 1, 5)
    assert local.blocks().demote(blocks.prompt(1, 5).keys()[3:]) == [True, True]
    with tiffin.connect(service.remote if over_network else service.address) as store:
        look_up(store)
        stats = store.stats()
    assert (stats["memory_hits"], stats["disk_hits"], stats["misses"]) == (3, 2, 5)

    seen = Metrics(service.call("GET", "/metrics").content.decode())
    tokens = 0 if look_up is get_into else blocks.TOKENS
    for unit, each in ("keys", 1), ("bytes", blocks.PAGE_BYTES), ("tokens", tokens):
        for metric, expected in {
            "requested": {"memory": 10, "disk": 7, "remote": 5, "object_store": 5},
            "hit": {"memory": 3, "disk": 2},
            "missed": {"absent": 5},
        }.items():
            wanted = {label: count * each for label, count in expected.items() if each}
            assert seen.of(f"{metric}_{unit}_total") == wanted


@pytest.mark.parametrize("over_network", [False, True])
def test_misses_and_evictions_have_their_reasons(service, local, over_network):
    small = local.namespace("small")
    for key in "abc":
        small.put(key, bytes(30_000), pin=tiffin.Pin.NONE if key == "a" else tiffin.Pin.SOFT)
        local.flush()
    small.remove("b")
    blocks.save(local, 1, 4)
    local.blocks().remove(blocks.prompt(1, 4).keys()[1])
    with tiffin.connect(service.remote if over_network else service.address) as store:
        assert store.namespace("small").get_many(["a", "b", "never"]) == [None] * 3
        assert metrics_of(store).of("missed_keys_total") == {
            "evicted": 1,
            "removed": 1,
            "absent": 1,
        }
        assert blocks.load(store, 1, 4) == 1
        seen = metrics_of(store)
    assert seen.of("missed_tokens_total") == {"removed": 16, "stranded": 32}
    assert seen.of("evictions_total") == {"memory quota": 1, "disk quota": 1}
    assert seen["quota_evictions_total"] == seen["evicted_objects_total"] == 1
    assert seen.of("namespace_quota_bytes") == {"small": 65536}


def test_objects_evicted_from_memory_stay_on_disk(local):
    for number in range(24):
        local.put(str(number), bytes(1 << 20))
    seen = metrics_of(local)
    assert seen.of("evictions_total") == {"memory memory_full": 16}
    assert seen["evicted_objects_total"] == 0
    assert seen.of("arrival_bytes_total")["memory put"] == 24 << 20


@pytest.mark.parametrize("over_network", [False, True])
def test_calls_are_counted_by_operation_and_status(service, over_network):
    with tiffin.connect(service.remote if over_network else service.address) as store:
        before = store.stats()["calls"]
        store.put("key", b"value")
        for _ in range(100):
            store.exists("key")
        with pytest.raises(tiffin.InvalidArgument):
            store.get_into("key", bytearray(1))
        with pytest.raises(tiffin.Timeout):
            store.wait(["never"], timeout=0.01)
        with store.lease(["key"]), pytest.raises(tiffin.Leased):
            store.remove("key")
        waiting = store.submit_wait(["late"])
        assert eventually(lambda: store.stats()["waiting_calls"] == 1)
        time.sleep(0.07)
        store.put("late", b"value")
        waiting.result()
        seen, stats = metrics_of(store), store.stats()
    calls = seen.of("calls_total")
    calls.pop("list ok")  # The service lists its documents when it starts.
    assert calls == {
        "put ok": 2,
        "exists ok": 100,
        "get invalid_argument": 1,
        "wait timeout": 1,
        "wait ok": 1,
        "lease ok": 1,
        "remove leased": 1,
    }
    assert (stats["calls"] - before, stats["failed_calls"]) == (107, 3)
    # The 1st, 32nd, 63rd and 94th are timed, and each stands for the calls before it.
    assert seen.of("call_duration_seconds_count")["exists"] == (100 if over_network else 94)
    assert seen['call_duration_seconds_bucket{operation="wait",le="0.065536"}'] == 0
    assert seen['call_duration_seconds_bucket{operation="wait",le="+Inf"}'] == 1
    assert 0.07 < seen.of("call_duration_seconds_sum")["wait"] < 30


def test_the_counts_of_a_killed_client_stay(service, local):
    local.put("key", b"value")
    script = """
        store = tiffin.connect(sys.argv[1])
        print([store.get("key") for _ in range(7)], flush=True)
        time.sleep(60)
    """
    clients = local.stats()["clients"]
    with python_process(script, service.address):
        assert local.stats()["hits"] == 7
    assert eventually(lambda: local.stats()["clients"] == clients)
    assert metrics_of(local).of("calls_total")["get ok"] == local.stats()["hits"] == 7


def test_a_hit_on_another_node_is_remote(cluster):
    a, b = cluster.start(2)
    blocks.save(a, 1, 3)
    assert eventually(lambda: kv.Cache(b).match(blocks.prompt(1, 3)) == 48)
    assert kv.Cache(b).lease(blocks.prompt(1, 5)).tokens == 48
    seen = metrics_of(b)
    assert seen.of("hit_keys_total") == {"remote": 3}
    assert seen.of("hit_tokens_total") == {"remote": 48}
    assert seen.of("missed_keys_total") == {"absent": 2}
    assert metrics_of(a).of("hit_keys_total") == {}

    b.put("here", b"value")
    a.put("there", b"value")
    with tiffin.connect(f"tcp://{cluster.nodes[1].listen}") as remote:
        assert remote.get_many(["here", "there"]) == [b"value"] * 2
        assert metrics_of(remote).of("hit_keys_total") == {"memory": 1, "remote": 4}
    shown = top("--socket", cluster.nodes[1].address, "--once", "--interval", "0.05").stdout
    assert all(node.listen in shown for node in cluster.nodes)
    assert re.search(r"^remote +- +57\.1%", shown, re.MULTILINE)

    # Every numeric stat is exported under its own name, except the sums of labelled metrics.
    sums = {"hits", "memory_hits", "disk_hits", "remote_hits", "misses", "failed_calls", "pid"}
    sums.add("object_store_hits")
    exported = {name.partition("{")[0].removesuffix("_total") for name in seen}
    assert {name for name, value in b.stats().items() if isinstance(value, int)} - exported == sums


def test_promtool_accepts_the_metrics_whatever_namespaces_are_called(service, local):
    for name in ("", "é", ODD_NAME, ODD_NAME.replace(b"\n", b"\\x0a")):
        local.namespace(name).put("key", b"value")
    local.get("key")
    reply = service.call("GET", "/metrics")
    assert reply.headers["Content-Type"].startswith("text/plain; version=0.0.4")
    printed = subprocess.check_output([PROGRAM, "metrics", "--socket", service.address])
    for text in reply.content, printed:
        checked = subprocess.run(["promtool", "check", "metrics"], input=text, capture_output=True)
        assert (checked.returncode, checked.stderr) == (0, b"")
        seen = Metrics(text.decode())
        assert seen[r'namespace_objects{name="a\"b\\x5cc\\x0ad\\x1b[31m\\xff"}'] == 1
        assert sum(name.startswith("namespace_objects") for name in seen) == 5
    assert local.namespaces()[-1] == tiffin.NamespaceInfo(b"small", 0, 0, 0, 65536)


def test_the_routes_need_the_token(folder):
    (folder / "token").write_text("secret")
    with Service(folder, "--http-token-file", folder / "token") as service:
        for path in "/metrics", "/status", "/events":
            assert service.call("GET", path).status == 401
            assert (
                service.call("GET", path, headers={"Authorization": "Bearer secret"}).status == 200
            )


def test_prometheus_answers_every_query_of_the_dashboard(service, local, folder):
    dashboard = json.loads((ROOT / "deploy" / "grafana.json").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    queried = set(re.findall(r"tiffin_(\w+)", json.dumps(dashboard)))
    assert len(queried) > 20
    assert queried - {name.partition("{")[0] for name in metrics_of(local)} == set()

    certificate, key = make_certificate(folder, "node")
    (folder / "token").write_text("secret\n")
    service.stop()
    service.flags += ("--http-token-file", folder / "token")
    service.flags += ("--http-cert", certificate, "--http-key", key)
    service.start()
    job = {
        "job_name": "tiffin",
        "scheme": "https",
        "tls_config": {"ca_file": str(certificate)},
        "authorization": {"credentials_file": str(folder / "token")},
        "static_configs": [{"targets": [f"127.0.0.1:{service.port}"]}],
    }
    queries.append("tiffin_healthy == 1")
    config = {"global": {"scrape_interval": "500ms"}, "scrape_configs": [job]}
    (folder / "prometheus.yml").write_text(json.dumps(config))
    address = f"127.0.0.1:{free_port()}"
    command = ["prometheus", f"--config.file={folder}/prometheus.yml"]
    command += [f"--storage.tsdb.path={folder}/series", f"--web.listen-address={address}"]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def has_answer(query):
        filled = query.replace("$instance", ".*").replace("$__rate_interval", "1m")
        url = f"http://{address}/api/v1/query?{urllib.parse.urlencode({'query': filled})}"
        try:
            with direct.open(url) as reply:
                return any(row["value"][1] != "NaN" for row in json.load(reply)["data"]["result"])
        except OSError:
            return False

    def work():
        blocks.save(local, 1, 2)
        blocks.load(local, 1, 2)
        local.namespace("small").put(os.urandom(8), bytes(30_000))
        time.sleep(0.05)

    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as prometheus:
        try:
            with running(work):
                eventually(lambda: all(map(has_answer, queries)))
                assert [query for query in queries if not has_answer(query)] == []
        finally:
            prometheus.kill()


def top(*flags):
    return subprocess.run([PROGRAM, "top", *flags], capture_output=True, text=True)


def test_top_shows_ratio_throughput_tiers_namespaces_and_nodes(service, local):
    local.namespace(ODD_NAME).put("key", bytes(1 << 20))
    blocks.save(local, 1, 5)
    local.blocks().demote(blocks.prompt(1, 5).keys()[3:])
    load(local)
    with running(lambda: local.put("busy", bytes(4096), overwrite=True)):
        shown = top("--socket", service.address, "--once", "--interval", "0.5").stdout
    for line in (
        r"hit ratio, keys +- +50\.0%",
        r"hit ratio, tokens +- +50\.0%",
        r"read +0 B/s +80 KiB",
        r"written +[\d.]+ [KMG]iB/s",
        r"memory +\[#+ +\] .* of 8 MiB +- +30\.0%",
        r"disk .* 20\.0%",
        r"1 +1 MiB +1 MiB +- +" + re.escape(r'a"b\x5cc\x0ad\x1b[31m\xff'),
        r"0 +0 B +0 B +64 KiB +small",
        r"127\.0\.0\.1:\d+ .* alone",
    ):
        assert re.search(f"^{line}", shown, re.MULTILINE), shown
    assert "\x1b" not in shown
    refused = top("--socket", service.address, "--interval", "0")
    assert (refused.returncode, "give 0.05 to" in refused.stderr) == (2, True)


def test_top_fits_the_terminal_and_survives_a_restart(node):
    with tiffin.connect(node.address) as store:
        for number in range(40):
            store.namespace(str(number)).put("key", b"value")
    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    command = [PROGRAM, "top", "--socket", node.address, "--interval", "0.05"]

    def frame_with(expected):
        text, deadline = "", time.monotonic() + 30
        while not (found := [part for part in text.split("\x1b[H")[1:-1] if expected in part]):
            assert time.monotonic() < deadline, text[-2000:]
            text += os.read(screen, 65536).decode()
        return found[0]

    with subprocess.Popen(command, stdout=terminal) as process:
        os.close(terminal)
        try:
            frame = frame_with("objects 40,")
            assert frame.count("\n") == 23
            assert re.search(r"and 3\d more", frame)
            node.kill()
            frame_with("cannot connect")
            node.start()
            frame_with("objects 0,")
        finally:
            process.kill()
            os.close(screen)
