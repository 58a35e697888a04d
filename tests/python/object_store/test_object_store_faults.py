"""Tests that a failing bucket gives misses and a log line, and never a wrong byte or a stall."""

import dataclasses
import itertools
import random
import threading

import pytest

import blocks
import tiffin
from bucket_nodes import await_index, await_uploads, stat
from buckets import Response, s3_error
from processes import eventually

HEAD_BYTES = 288 + 8 * 24
RECORD_BYTES = 48 + blocks.PAGE_BYTES


@pytest.fixture
def reader(nodes):
    """A new node on a bucket with two prompts."""
    old = nodes.start()
    blocks.save(old.store, 1)
    blocks.save(old.store, 2)
    old.stop()
    node = nodes.start()
    await_index(node.store, 16)
    return node


@pytest.mark.parametrize(
    ("kind", "response", "logged"),
    [
        ("read", s3_error(503, "SlowDown"), "HTTP 503 SlowDown (Injected\\x0afault); lower"),
        ("read", s3_error(400, "ExpiredToken"), "check the AWS credentials"),
        ("read", Response(200, b"the whole object"), "ignores byte ranges"),
        # If this passed as "no marker", an invalidation could go unseen.
        ("metadata", Response(404, b"<html>a proxy's page</html>"), "epoch: HTTP 404"),
    ],
)
def test_a_refused_read_is_a_miss_and_pauses_the_tier(reader, proxy, kind, response, logged):
    proxy.fault = lambda request: request.kind == kind and response
    assert blocks.load(reader.store, 1) == 0
    assert logged in reader.log()
    assert reader.store.stats()["reserved_bytes"] == 0
    proxy.fault = lambda request: None
    assert eventually(lambda: blocks.load(reader.store, 1) == 8)


def test_a_bucket_that_hangs_stalls_neither_calls_nor_a_stop(reader, proxy):
    released = threading.Event()
    proxy.fault = lambda request: not released.wait(60)
    with tiffin.connect(reader.address, timeout=1) as store:
        assert blocks.load(store, 1) == 0
        blocks.save(store, 3)
        assert blocks.load(store, 3) == 8
        assert eventually(lambda: "no progress for 2 s" in reader.log())
        assert tiffin.kv.Cache(store).match(blocks.prompt(2)) == 0
    reader.stop()
    released.set()


def test_requests_that_fail_once_are_repeated_and_reads_resume(reader, proxy):
    attempts = {kind: itertools.count() for kind in ("read", "upload")}

    def fail_first(request):
        if request.kind not in attempts or next(attempts[request.kind]) > 0:
            return None
        if request.kind == "upload":
            return s3_error(500, "InternalError")
        return dataclasses.replace(proxy.forward(request), cut_at=50_000)

    proxy.fault = fail_first
    assert blocks.load(reader.store, 1) == 8
    assert stat(reader.store, "read_bytes") == 8 * RECORD_BYTES
    blocks.save(reader.store, 3)
    await_uploads(reader.store)
    assert stat(reader.store, "uploaded_bytes") == 8 * blocks.PAGE_BYTES
    assert stat(reader.store, "errors") == 0


def test_puts_go_on_while_uploads_fail(nodes, proxy):
    node = nodes.start(memory="16MiB")
    proxy.fault = lambda request: request.kind == "upload" and s3_error(503, "SlowDown")
    for number in range(40):
        blocks.save(node.store, number, 64)
        assert blocks.load(node.store, number, 64) == 64
    assert eventually(lambda: "cannot upload a pack: HTTP 503" in node.log())
    assert stat(node.store, "backlog_bytes") <= 19 << 20
    proxy.fault = lambda request: None
    await_uploads(node.store)
    assert stat(node.store, "uploaded_bytes") > 0 < stat(node.store, "skipped_bytes")


def test_a_node_starts_while_its_bucket_is_down_and_trusts_no_broken_listing(reader, nodes, proxy):
    def cut_listing(request):
        whole = proxy.forward(request)
        return (
            Response(200, whole.body[: len(whole.body) // 2]) if request.kind == "list" else whole
        )

    proxy.fault = cut_listing
    node = nodes.start()
    assert eventually(lambda: "listing is malformed" in node.log())
    assert blocks.load(node.store, 1) == 0
    proxy.fault = proxy.in_small_pages
    assert eventually(lambda: blocks.load(node.store, 1) == 8)
    assert eventually(lambda: "can be listed again" in node.log())


def test_a_damaged_pack_never_gives_a_wrong_byte(nodes, bucket):
    """Each namespace has one pack, which is damaged in its own way."""
    generator = random.Random(7)
    fields = [HEAD_BYTES + 3 * RECORD_BYTES + offset for offset in (0, 8, 24, 40, 44, 45, 46, 47)]
    flips = [0, 8, 16, 20, 24, 32, 40, 288, 304, 308, *fields]
    flips += [generator.randrange(HEAD_BYTES, HEAD_BYTES + 8 * RECORD_BYTES) for _ in range(8)]
    names = [f"n{number:02}" for number in range(len(flips) + 4)]
    old = nodes.start()
    for number, name in enumerate(names):
        blocks.save(old.store.namespace(name), number)
    old.stop()
    packs = {bucket.get(key)[33:36].decode(): key for key in bucket.packs()}
    bodies = [bytearray(bucket.get(packs[name])) for name in names]
    expected = []
    for body, offset in zip(bodies, flips, strict=False):
        body[offset] ^= 1
        expected.append(max(0, (offset - HEAD_BYTES) // RECORD_BYTES))
    first, second = (
        slice(HEAD_BYTES + n * RECORD_BYTES, HEAD_BYTES + (n + 1) * RECORD_BYTES) for n in (1, 2)
    )
    swapped = bodies[-1]
    swapped[first], swapped[second] = swapped[second], swapped[first]
    bodies[-2] = bodies[-2][:-1]
    bodies[-3] = b""
    bodies[-4] = bodies[-1]  # Another namespace's pack under this one's name.
    for name, body in zip(names, bodies, strict=True):
        bucket.put(packs[name], body)

    node = nodes.start()
    assert eventually(lambda: stat(node.store, "packs") and not stat(node.store, "unread_packs"))
    hits = [blocks.load(node.store.namespace(name), number) for number, name in enumerate(names)]
    assert hits == [*expected, 0, 0, 0, 1]
    assert "is corrupt" in node.log()
    assert node.store.stats()["reserved_bytes"] == 0

    # The engine computes the missing blocks, which repairs the bucket.
    blocks.save(node.store.namespace(names[-1]), len(names) - 1)
    node.stop()
    repaired = nodes.start().store.namespace(names[-1])
    assert eventually(lambda: blocks.load(repaired, len(names) - 1) == 8)


@pytest.mark.parametrize("change", ["deleted", "truncated"])
def test_a_pack_that_changes_after_it_was_indexed_is_a_miss(reader, bucket, change):
    (key,) = bucket.packs()
    if change == "deleted":
        bucket.delete(key)
    else:
        bucket.put(key, bucket.get(key)[:5000])
    assert blocks.load(reader.store, 1) == 0
    assert tiffin.kv.Cache(reader.store).match(blocks.prompt(1)) == 0


def test_a_corrupt_size_limit_stops_uploads_and_deletes_nothing(reader, nodes, bucket):
    reader.stop()
    bucket.put("v1/metadata/size-limit", b"1")
    node = nodes.start()
    assert eventually(lambda: blocks.load(node.store, 1) == 8)
    blocks.save(node.store, 3)
    node.stop()
    assert "size-limit is corrupt" in node.log()
    assert len(bucket.packs()) == 1
