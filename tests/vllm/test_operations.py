"""Tests an operator's steps on real engines, in a cluster and behind the real `vllm-router`."""

import json
import signal
import subprocess
import urllib.error

import pytest

from fleet import MODEL, fleet  # noqa: F401
from processes import PROGRAM, eventually, running
from servers import fetch
from tiffin.vllm._block_records import RECORD_PREFIX

pytestmark = pytest.mark.timeout(900)

TOKEN = "the-token-of-the-team"
TENANTS = f"""
[team]
tokens = ["{TOKEN}"]
quota = "{{quota}}"
"""


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """The tenants' file, the engines' token, and the log of the engines and routers."""
    folder = tmp_path_factory.mktemp("operations")
    (folder / "tenants").write_text(TENANTS.format(quota="64MiB"))
    (folder / "token").write_text(TOKEN)
    return folder


@pytest.fixture(scope="module")
def fleet_options(files):
    with (files / "log").open("a") as log:
        yield _fleet_options(files, log)


def _fleet_options(files, log):
    return {
        "output": log,
        # Without vLLM's own cache, every hit and every event is Tiffin's.
        "engine_flags": ["--no-enable-prefix-caching"],
        # A busy machine must cost neither a hit nor a member of the cluster.
        "node_flags": ["--liveness", "60", "--tenants", files / "tenants"],
        "settings": {"timeout": 60, "lookup_timeout": 60}
        | {"namespace": "team/vllm", "token_file": str(files / "token"), "memory": "1GiB"},
    }


def text_of(name):
    return f"{name}: " + "a question that fills several blocks. " * 5


def tokens_of(engine, text):
    body = {"model": MODEL, "messages": [{"role": "user", "content": text}]}
    return json.loads(fetch(engine.port, "/tokenize", body))["tokens"]


def chosen(fleet, before):  # noqa: F811
    """The engine that got the one request since `fleet.requests()` gave `before`."""
    assert eventually(lambda: sum(fleet.requests()) == sum(before) + 1)
    counts = zip(fleet.engines, fleet.requests(), before, strict=True)
    return next(engine for engine, now, then in counts if now > then)


def destination(fleet, router, ids):  # noqa: F811
    """Where a prompt is sent. The API server refuses the request, so its engine stays idle."""
    before = fleet.requests()
    with pytest.raises(urllib.error.HTTPError, match="400"):
        router.complete(ids, max_tokens=1 << 20)
    return chosen(fleet, before)


def test_the_router_sends_requests_to_their_prefix(fleet):  # noqa: F811
    def comes_to_prefer(engine, text):
        return eventually(lambda: destination(fleet, router, prompts[text]) is engine)

    def assert_hits_on(engine, text):
        assert comes_to_prefer(engine, text)
        before = fleet.requests()
        usage = router.chat(text)["usage"]
        assert chosen(fleet, before) is engine
        assert (
            usage["prompt_tokens_details"]["cached_tokens"] == (len(prompts[text]) - 1) // 16 * 16
        )

    near, kept, removed = texts = list(map(text_of, ("near", "kept", "removed")))
    prompts = {text: tokens_of(fleet.engines[0], text) for text in texts}
    with fleet.router() as router:
        # Ties always go to one engine, so only events can send a request to the other.
        default = destination(fleet, router, prompts[kept])
        (other,) = (engine for engine in fleet.engines if engine is not default)
        default.chat(near)
        other.chat(kept)
        assert_hits_on(other, kept)
        assert_hits_on(default, near)

        (name,) = (
            one.name for one in other.store.namespaces() if one.name.startswith(b"team/vllm/")
        )
        space = other.store.namespace(name)
        blocks = space.blocks()
        earlier = set(blocks.keys())
        other.chat(removed)
        assert comes_to_prefer(other, removed)
        assert all(blocks.remove_many(list(set(blocks.keys()) - earlier), force=True))
        assert comes_to_prefer(default, removed)

        assert eventually(lambda: len(space.keys(RECORD_PREFIX)) == 2)
        other.kill()
        other.store.flush()
        assert any(blocks.demote(list(earlier)))
        disk_hits = other.store.stats()["disk_hits"]
        other.start()
        other.wait_until_ready()
        # A new router knows only what the restarted engine has published.
        with fleet.router() as new_router:
            assert eventually(
                lambda: destination(fleet, new_router, prompts[kept]) is other and new_router.hits()
            )
        assert_hits_on(other, kept)
        assert other.store.stats()["disk_hits"] > disk_hits
    assert fleet.cluster.counts("remote_hits") == [0, 0]


def command(*arguments, node=None):
    arguments += ("--socket", node.address) if node else ()
    done = subprocess.run([PROGRAM, *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def cache_report(engine, text, params=None, **fields):
    params = {"tiffin_explain": True, **(params or {})}
    response = engine.complete(text, kv_transfer_params=params, **fields)
    return response["kv_transfer_params"]["tiffin_cache"]


def long_text(name):
    """A prompt of 321 tokens, which is enough to measure a prefill."""
    return f"{name}: ".ljust(321, ".")


def save(engine, text, **fields):
    cache_report(engine, text, **fields)
    assert eventually(lambda: cache_report(engine, text, **fields)["loaded_tokens"] == 320)


def test_it_explains_itself(fleet, files):  # noqa: F811
    first, second = fleet.engines
    log = (files / "log").read_text()
    assert all(f"uses the node at {engine.node.address}" in log for engine in fleet.engines)
    assert "is in the namespace team/vllm/" in log
    assert "the setting `memory` is not applied" in log
    assert cache_report(first, long_text("explained"))["reason"] == "absent"
    save(first, long_text("explained"))
    assert cache_report(first, long_text("explained"))["tiers"] == {"memory": 320}
    assert cache_report(second, long_text("explained"))["tiers"] == {"remote": 320}
    assert (
        "did you mean 'skip_save'"
        in cache_report(first, long_text("typo"), {"skip_saev": 1})["error"]
    )
    assert cache_report(first, long_text("typo"), {"skip_save": True})["loaded_tokens"] == 0

    lines = command("namespaces", node=second.node).splitlines()
    (row,) = (line for line in lines if line.startswith("team/vllm/"))
    assert all(text in row for text in ("%", "2 layers", "float32"))

    def has_saved_time():
        cache_report(first, long_text("explained"))
        lines = first.store.metrics().splitlines()
        return any(
            line.startswith("tiffin_namespace_saved") and float(line.split()[-1]) for line in lines
        )

    assert eventually(has_saved_time)
    assert first.counter("vllm:tiffin_refused_requests_total") == 1


def test_a_warmed_prompt_outlasts_a_lower_quota(fleet, files):  # noqa: F811
    first, second = fleet.engines
    lines = [
        json.dumps({"prompt": long_text("retained")}),
        "",
        json.dumps({"body": {"messages": [{"role": "user", "content": text_of("chat")}]}}),
    ]
    (files / "prompts").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    warm = ("warm", files / "prompts", "--engine")
    assert "321 tokens, 0 in the engine's cache, 0 from Tiffin" in command(
        *warm, first.url, "--retain", "system", "--ttl", "30m"
    )
    # Each block has an object for each of two heads.
    chat_blocks = len(tokens_of(first, text_of("chat"))) // 16
    assert eventually(
        lambda: f" {2 * (20 + chat_blocks)} " in command("retained", node=second.node)
    )

    def set_quota(quota):
        (files / "tenants").write_text(TENANTS.format(quota=quota))
        for node in fleet.cluster.nodes:
            node.process.send_signal(signal.SIGHUP)

    def used_bytes():
        return {one.name: one.quota_bytes for one in first.store.namespaces()}[b"team"], sum(
            one.disk_bytes for engine in fleet.engines for one in engine.store.namespaces()
        )

    set_quota("2MiB")
    assert eventually(lambda: used_bytes()[0] == 2 << 20)
    for number in range(12):
        first.complete(long_text(number))
    assert eventually(lambda: used_bytes()[1] <= 2 << 20)
    assert cache_report(first, long_text(0), {"skip_save": True})["loaded_tokens"] < 320
    assert "320 from Tiffin" in command(*warm, second.url, "--no-save")
    set_quota("64MiB")
    assert "released" in command("release", "system", "--remove", node=second.node)
    assert cache_report(second, long_text("retained"))["loaded_tokens"] == 0


def test_a_customer_is_forgotten_and_a_team_removed(fleet):  # noqa: F811
    first, second = fleet.engines
    text = long_text("private")
    for engine, salt in ((first, "customer"), (second, "other")):
        save(engine, text, cache_salt=salt)
    assert command("forget", "--salt", "customer", node=second.node) == "removed 40 objects\n"
    for engine in fleet.engines:
        hits = [
            cache_report(engine, text, {"skip_save": True}, cache_salt=salt)["loaded_tokens"]
            for salt in ("customer", "other")
        ]
        assert hits == [0, 320]
    command("rm", "--all", "--namespace", "team", node=first.node)
    assert command("ls", "--blocks", "--namespace", "team", node=first.node) == ""


def test_a_rolling_restart_fails_no_request(fleet):  # noqa: F811
    text = long_text("restart")
    expected = fleet.engines[0].complete(text, max_tokens=4)["choices"][0]["text"]
    hits = {engine: [] for engine in fleet.engines}

    def loop_of(engine):
        def request():
            response = engine.complete(text, max_tokens=4)
            assert response["choices"][0]["text"] == expected
            hits[engine].append(response["kv_transfer_params"]["tiffin_cache"]["loaded_tokens"])

        return request

    with running(*map(loop_of, fleet.engines)):
        for engine in fleet.engines:
            engine.node.stop()
            assert eventually(lambda: hits[engine][-1:] == [0])  # noqa: B023
            engine.node.start()
            fleet.cluster.wait_until_healthy()
            assert eventually(lambda: hits[engine][-1] == 320)  # noqa: B023
