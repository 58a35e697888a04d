"""Tests that what was invalidated or removed never comes back from the bucket."""

import threading

import pytest

import blocks
import tiffin
from bucket_nodes import await_index, await_uploads, stat
from buckets import s3_error
from processes import eventually


def uploaded_by_a_stopped_node(nodes, *namespaces):
    node = nodes.start()
    for name in namespaces:
        blocks.save(node.store.namespace(name), 1)
    node.stop()


def hold(proxy, kind):
    """Makes the proxy hold back requests of a kind. Returns the event that releases them."""
    released = threading.Event()
    proxy.fault = lambda request: request.kind == kind and not released.wait(30)
    return released


def test_an_invalidation_reaches_a_node_that_has_not_listed_it(nodes, bucket, proxy):
    uploaded_by_a_stopped_node(nodes, "gone", "kept")
    stale = nodes.start().store
    await_index(stale, 16)
    # A node that has none of the blocks invalidates them, and nobody can delete the pack yet.
    other = nodes.start().store
    released = hold(proxy, "list")
    other.namespace("gone").invalidate()
    assert len(bucket.packs()) == 2
    assert blocks.load(stale.namespace("gone"), 1) == 0
    assert blocks.load(stale.namespace("kept"), 1) == 8
    assert stale.stats()["reserved_bytes"] == 0
    released.set()
    assert eventually(lambda: len(bucket.packs()) == 1)

    blocks.save(other.namespace("gone"), 2)
    assert eventually(lambda: blocks.load(stale.namespace("gone"), 2) == 8)


def test_a_pack_that_arrives_after_the_invalidation_is_garbage(nodes, bucket, proxy):
    writer, other = nodes.start(), nodes.start().store
    released = hold(proxy, "upload")
    blocks.save(writer.store, 1)
    assert eventually(lambda: proxy.count("upload") == 1)
    other.invalidate()
    released.set()
    writer.stop()
    assert blocks.load(nodes.start().store, 1) == 0
    assert eventually(lambda: proxy.count("delete") > 0 and not bucket.packs())


def test_another_cluster_does_not_upload_its_old_copies_again(nodes, bucket, folder):
    disk = ("--disk", folder / "disk", "--disk-size", "64MiB")
    holder = nodes.start(*disk)
    blocks.save(holder.store, 1)
    holder.stop()
    nodes.start().store.invalidate()
    assert eventually(lambda: not bucket.packs())

    holder = nodes.start(*disk)
    assert blocks.load(holder.store, 1) == 8
    blocks.save(holder.store, 2)
    holder.stop()
    new = nodes.start().store
    await_index(new, 8)
    assert (blocks.load(new, 1), blocks.load(new, 2)) == (0, 8)


def test_a_disk_that_was_never_invalidated_fills_a_new_bucket_as_it_is_used(nodes, bucket, folder):
    disk = ("--disk", folder / "disk", "--disk-size", "64MiB")
    holder = nodes.start(*disk)
    blocks.save(holder.store, 1)
    holder.stop()
    bucket.delete(*bucket.packs())

    holder = nodes.start(*disk)
    assert blocks.load(holder.store, 1) == 8
    assert eventually(lambda: stat(holder.store, "uploaded_bytes") == 8 * blocks.PAGE_BYTES)


def test_a_read_that_an_invalidation_overtakes_stores_nothing(nodes, proxy):
    uploaded_by_a_stopped_node(nodes, "")
    store = nodes.start().store
    await_index(store, 8)
    has_read, released = threading.Event(), threading.Event()

    def delay_the_reply(request):
        response = proxy.forward(request)
        if request.kind == "read":
            has_read.set()
            released.wait(30)
        return response

    proxy.fault = delay_the_reply
    assert tiffin.kv.Cache(store).match(blocks.prompt(1)) == 8 * blocks.TOKENS
    assert has_read.wait(30)
    store.invalidate()
    released.set()
    assert eventually(lambda: stat(store, "read_bytes") > 8 * blocks.PAGE_BYTES)
    assert eventually(lambda: store.stats()["reserved_bytes"] == 0)
    assert (blocks.load(store, 1), store.stats()["puts"]) == (0, 0)


def test_an_invalidation_that_the_bucket_refuses_fails_and_is_completed_later(nodes, bucket, proxy):
    store = nodes.start().store
    blocks.save(store, 1)
    store.put("named", b"value")
    await_uploads(store)
    proxy.fault = lambda request: request.method == "PUT" and s3_error(503, "SlowDown")
    with pytest.raises(tiffin.Unavailable, match="could return from it; repeat the call"):
        store.invalidate()
    assert (store.get("named"), blocks.load(store, 1)) == (None, 0)
    proxy.fault = lambda request: None
    assert eventually(lambda: not bucket.packs())
    assert blocks.load(store, 1) == 0


def test_a_removed_block_does_not_return(nodes):
    node = nodes.start()
    blocks.save(node.store, 1)
    await_uploads(node.store)
    # Enough keys that the node serves them in parts, and a timeout shorter than its delay.
    keys = [blocks.prompt(1).keys(0)[4], *blocks.prompt(2, 500).keys(0)]
    assert node.store.blocks().remove_many(keys, timeout=1) == [True] + [False] * 500
    assert blocks.load(node.store, 1) == 4
    node.stop()
    assert blocks.load(nodes.start().store, 1) == 0


@pytest.mark.parametrize("how", ["salt", "nested"])
def test_a_set_of_namespaces_is_removed_by_a_node_that_has_none_of_them(nodes, bucket, how):
    writer = nodes.start()
    for name in ("team/a", "team/b"):
        blocks.save(writer.store.namespace(name).salted("customer"), 1)
    blocks.save(writer.store.namespace("teams").salted("other"), 1)
    writer.stop()
    store = nodes.start().store
    store.forget("customer") if how == "salt" else store.namespace("team").invalidate(nested=True)
    later = nodes.start().store
    assert eventually(lambda: blocks.load(later.namespace("teams").salted("other"), 1) == 8)
    assert blocks.load(later.namespace("team/a").salted("customer"), 1) == 0
    assert eventually(lambda: len(bucket.packs()) == 1)
    blocks.save(store.namespace("team/a").salted("customer"), 2)
    assert eventually(lambda: blocks.load(later.namespace("team/a").salted("customer"), 2) == 8)


def test_a_namespace_with_a_maximum_age_stays_out_of_the_bucket(nodes, bucket):
    node = nodes.start("--max-age", "team=1h")
    blocks.save(node.store.namespace("team/model"), 1)
    node.stop()
    assert not bucket.packs()
