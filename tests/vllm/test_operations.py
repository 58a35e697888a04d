"""Tests an operator's steps on real engines, in a cluster and behind the real `vllm-router`."""

import json
import urllib.error

import pytest

from fleet import MODEL, fleet  # noqa: F401
from processes import eventually
from servers import fetch
from tiffin.vllm._block_records import RECORD_PREFIX

pytestmark = pytest.mark.timeout(900)


@pytest.fixture(scope="module")
def fleet_options():
    return {
        # Without vLLM's own cache, every hit and every event is Tiffin's.
        "engine_flags": ["--no-enable-prefix-caching"],
        # A busy machine must cost neither a hit nor a member of the cluster.
        "node_flags": ["--liveness", "60"],
        "settings": {"timeout": 60, "lookup_timeout": 60},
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
    sent_bytes = fleet.cluster.counts("sent_bytes")
    with fleet.router() as router:
        # Ties always go to one engine, so only events can send a request to the other.
        default = destination(fleet, router, prompts[kept])
        (other,) = (engine for engine in fleet.engines if engine is not default)
        default.chat(near)
        other.chat(kept)
        assert_hits_on(other, kept)
        assert_hits_on(default, near)

        (name,) = (one.name for one in other.store.namespaces() if one.name.startswith(b"vllm/"))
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
    assert fleet.cluster.counts("sent_bytes") == sent_bytes
