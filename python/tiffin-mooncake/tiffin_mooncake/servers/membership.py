"""Stores the cluster's membership, behind the part of etcd's JSON gateway that Tiffin's nodes use.

Running nodes register again with a restarted master, so only disks' node records are persisted.
"""

import json
import secrets
import threading
import time
from base64 import b64decode, b64encode
from collections.abc import Callable
from dataclasses import asdict
from typing import Any, NamedTuple

from tiffin import InvalidArgument, Unavailable
from tiffin_mooncake.membership_client import DEFAULT_CLUSTER, key_of
from tiffin_mooncake.policy import POLICY_ENTRY, Policy
from tiffin_mooncake.servers import web
from tiffin_mooncake.servers.state import State

MAX_ENTRIES = 8192  # The limit on keys, and separately on leases.
MAX_ENTRY_BYTES = 65536
MAX_LEASE_SECONDS = 600

_MEMBERS = key_of(DEFAULT_CLUSTER, "members/").encode()
_DISK_NODE_RECORDS = key_of(DEFAULT_CLUSTER, "notes/disk-").encode()
_MALFORMED = (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError)
_Json = dict[str, Any]


class _Entry(NamedTuple):
    value: bytes
    revision: int
    lease: int


class _Lease(NamedTuple):
    seconds: int
    expiry: float


class MembershipStore:
    def __init__(self, policy: Policy, state: State | None) -> None:
        self._lock = threading.Lock()
        self._state = state
        self._leases: dict[int, _Lease] = {}
        self._next_check = 0.0
        # Starting from the clock ensures that no revision of an earlier master is reused.
        self._revision = time.time_ns()
        first = {
            **(state.entries if state else {}),
            key_of(DEFAULT_CLUSTER, POLICY_ENTRY): json.dumps(asdict(policy)),
        }
        self._entries = {
            key.encode(): _Entry(value.encode(), self._revision, 0) for key, value in first.items()
        }

    def routes(self) -> web.Routes:
        calls = {
            "/v3/kv/range": self._range,
            "/v3/kv/txn": self._transact,
            "/v3/lease/grant": self._grant,
            "/v3/lease/keepalive": self._keep_alive,
            "/v3/lease/revoke": self._revoke,
        }
        return {("POST", path): self._route(call) for path, call in calls.items()}

    def members(self) -> list[_Json]:
        with self._lock:
            self._expire()
            found = [entry for key, entry in self._entries.items() if key.startswith(_MEMBERS)]
        return [json.loads(entry.value) for entry in found]

    def _route(self, call: Callable[[_Json], _Json]) -> Callable[[web.Request], web.Response]:
        def serve(request: web.Request) -> web.Response:
            try:
                with self._lock:
                    self._expire()
                    reply = call(json.loads(request.body))
            except _MALFORMED as error:
                raise InvalidArgument(f"{error!r}; only Tiffin's nodes call this port") from None
            return web.as_json(reply)

        return serve

    def _header(self) -> _Json:
        return {"header": {"revision": str(self._revision)}}

    def _range(self, request: _Json) -> _Json:
        first = b64decode(request["key"])
        if "range_end" in request:
            end = b64decode(request["range_end"])
            keys = sorted(key for key in self._entries if first <= key < end)
        else:
            keys = [first] if first in self._entries else []
        pairs = [
            {
                "key": b64encode(key).decode(),
                "value": b64encode(self._entries[key].value).decode(),
                "mod_revision": str(self._entries[key].revision),
            }
            for key in keys[: int(request.get("limit", 0)) or None]
        ]
        return {**self._header(), "kvs": pairs, "count": str(len(keys))}

    def _transact(self, request: _Json) -> _Json:
        if not all(map(self._is_satisfied, request["compare"])):
            return self._header()
        changes = [self._change(each) for each in request["success"]]
        added = {key for key, entry in changes if entry and key not in self._entries}
        if len(self._entries) + len(added) > MAX_ENTRIES:
            raise Unavailable(
                f"the membership has {MAX_ENTRIES} keys, its limit; restart the master"
            )
        self._save(changes)
        self._revision += 1
        for key, entry in changes:
            if entry:
                self._entries[key] = entry
            else:
                self._entries.pop(key, None)
        return {**self._header(), "succeeded": True}

    # A change is made durable before it is acknowledged or visible to other clients.
    def _save(self, changes: list[tuple[bytes, _Entry | None]]) -> None:
        if self._state is None:
            return
        persisted = dict(self._state.entries)
        for key, entry in changes:
            if entry is None:
                persisted.pop(key.decode(), None)
            elif key.startswith(_DISK_NODE_RECORDS):
                persisted[key.decode()] = entry.value.decode()
        if persisted != self._state.entries:
            self._state.save(persisted)

    def _is_satisfied(self, condition: _Json) -> bool:
        entry = self._entries.get(b64decode(condition["key"]))
        actual, expected = entry.revision if entry else 0, int(condition["mod_revision"])
        return {"EQUAL": actual == expected, "GREATER": actual > expected}[condition["result"]]

    def _change(self, operation: _Json) -> tuple[bytes, _Entry | None]:
        if "request_delete_range" in operation:
            return b64decode(operation["request_delete_range"]["key"]), None
        put = operation["request_put"]
        key, value, lease = b64decode(put["key"]), b64decode(put["value"]), int(put["lease"])
        if len(key) + len(value) > MAX_ENTRY_BYTES or not isinstance(json.loads(value), dict):
            raise ValueError(f"an entry is a JSON object of up to {MAX_ENTRY_BYTES} bytes")
        if lease != 0 and lease not in self._leases:
            raise Unavailable("the lease has ended; take another")
        return key, _Entry(value, self._revision + 1, lease)

    def _grant(self, request: _Json) -> _Json:
        if len(self._leases) >= MAX_ENTRIES:
            raise Unavailable(f"the membership has {MAX_ENTRIES} leases, its limit; try again")
        lease, seconds = secrets.randbits(62) + 1, min(int(request["TTL"]), MAX_LEASE_SECONDS)
        self._leases[lease] = _Lease(seconds, time.monotonic() + seconds)
        return {**self._header(), "ID": str(lease)}

    def _keep_alive(self, request: _Json) -> _Json:
        lease = int(request["ID"])
        seconds = self._leases[lease].seconds if lease in self._leases else 0
        if seconds > 0:
            self._leases[lease] = _Lease(seconds, time.monotonic() + seconds)
        return {"result": {**self._header(), "TTL": str(seconds)}}

    def _revoke(self, request: _Json) -> _Json:
        self._revoke_all({int(request["ID"])} & self._leases.keys())
        return self._header()

    def _expire(self) -> None:
        now = time.monotonic()
        if now >= self._next_check:
            self._next_check = now + 0.1
            self._revoke_all(
                {number for number, lease in self._leases.items() if lease.expiry <= now}
            )

    def _revoke_all(self, leases: set[int]) -> None:
        if not leases:
            return
        self._revision += 1
        self._leases = {key: lease for key, lease in self._leases.items() if key not in leases}
        self._entries = {
            key: entry for key, entry in self._entries.items() if entry.lease not in leases
        }
