"""Checks that all hosts of a multi-host engine use the same store.

Otherwise the scheduler would find only its own host's shard of each block, and never hit. Comparing
addresses cannot decide this, so each rank puts a marker key and the scheduler looks it up.
"""

import contextlib
import secrets
import socket
from collections.abc import Iterable

import tiffin
from tiffin._adapter.client import ReconnectingClient
from tiffin.vllm._log import log
from tiffin.vllm._messages import HandshakeMetadata

_KEY_PREFIX = "tiffin-rank/"


def this_host() -> str:
    return socket.gethostname()


def put_marker(client: ReconnectingClient, namespace: str) -> str:
    """Returns the marker's key, or an empty string if the node cannot be reached."""
    key = _KEY_PREFIX + secrets.token_hex(16)
    with contextlib.suppress(tiffin.Error), client.store(namespace) as store:
        store.put(key, b"1", pin=tiffin.Pin.SOFT)
        return key
    return ""


def check_one_store(
    ranks: Iterable[HandshakeMetadata], client: ReconnectingClient, namespace: str
) -> None:
    """Raises `InvalidArgument` if a rank provably uses a different store from this process."""
    ranks = list(ranks)
    keys = [rank.marker for rank in ranks if rank.marker]
    found: dict[str, object] = {}
    if keys:
        with contextlib.suppress(tiffin.Error), client.store(namespace) as store:
            found = dict(zip(keys, store.exists_many(keys), strict=True))
            store.remove_many(keys)
    if separate := {rank.host for rank in ranks if found.get(rank.marker) is False}:
        raise tiffin.InvalidArgument(
            f"the ranks on {', '.join(sorted(separate))} use another store than the scheduler on "
            f"{this_host()}; join the hosts' nodes in one cluster and set `address` to their "
            "socket, or set it to the tcp:// address of one node"
        )
    unchecked = {rank.host for rank in ranks if found.get(rank.marker) is not True} - {this_host()}
    if unchecked:
        log.warning(
            "Tiffin: a node did not answer, so it is not known whether the ranks on %s use the "
            "scheduler's store; there will be hits only if they do",
            ", ".join(sorted(unchecked)),
        )
