"""Starts nodes that share a bucket."""

import contextlib
import itertools

import tiffin
from buckets import KEYS, environment
from processes import Node, eventually


class BucketNodes(contextlib.ExitStack):
    """Each node is new and empty, and reaches the bucket through `proxy`."""

    def __init__(self, folder, bucket, proxy):
        super().__init__()
        self.folder, self.bucket, self.proxy = folder, bucket, proxy
        self._numbers = itertools.count()

    def start(self, *flags, memory="32MiB", variables=KEYS, endpoint=None):
        """Returns a node, with a client as its `store`, and its log's text as `log()`."""
        name = self.folder / f"node-{next(self._numbers)}"
        log = name.with_suffix(".log")
        with log.open("w") as file:
            node = Node(
                name,
                *("--memory", memory, "--object-store", self.bucket.url, *flags),
                env=environment(endpoint or self.proxy.url, variables),
                stderr=file,
            )
        self.enter_context(node)
        node.store = self.enter_context(tiffin.connect(node.address, timeout=30))
        node.log = log.read_text
        return node

    def join(self, cluster, count):
        """Starts members of a cluster, and returns their clients."""
        flags = ("--object-store", self.bucket.url)
        return cluster.start(count, *flags, env=environment(self.proxy.url))


def stat(store, name):
    return store.stats()[f"object_store_{name}"]


def await_uploads(store):
    assert eventually(lambda: stat(store, "backlog_bytes") == 0)


def await_index(store, blocks):
    assert eventually(lambda: stat(store, "available") and stat(store, "blocks") == blocks)
