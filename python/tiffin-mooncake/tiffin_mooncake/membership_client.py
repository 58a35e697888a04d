"""A client of the server that stores the cluster's membership: `mooncake_master` or etcd."""

import json
import os
from base64 import b64decode, b64encode
from dataclasses import asdict, dataclass
from typing import Any

from tiffin import InvalidArgument, Unavailable
from tiffin._native import read_token_file
from tiffin_mooncake import _native, values
from tiffin_mooncake.security import Security

DEFAULT_CLUSTER = "mooncake"


def key_of(cluster: str, name: str) -> str:
    return f"/tiffin/{cluster}/{name}"


@dataclass(frozen=True)
class MembershipClient:
    """Every field but `cluster` is passed to C++ as the field of EtcdOptions with that name."""

    urls: list[str]
    name: str
    allow_plaintext: bool
    cluster: str = DEFAULT_CLUSTER
    shared_certificate: bytes = b""
    ca_file: bytes = b""
    cert_file: bytes = b""
    key_file: bytes = b""
    user: str = ""
    password: bytes = b""

    @classmethod
    def of_master(cls, address: str, security: Security) -> "MembershipClient":
        url = f"{'https' if security.token else 'http'}://{address}"
        return cls([url], "the master", not security.token, shared_certificate=security.certificate)

    @classmethod
    def of_etcd(cls, endpoints: str, cluster: str, security: Security) -> "MembershipClient":
        def file(name: str) -> bytes:
            return os.fsencode(values.variable(f"TIFFIN_ETCD_{name}", values.path, ""))

        servers = endpoints.removeprefix("etcd://").replace(",", ";").split(";")
        scheme = "https" if file("CA") or file("CERT") else "http"
        urls = [
            server if "://" in server else f"{scheme}://{server}"
            for server in filter(None, map(str.strip, servers))
        ]
        if not urls:
            raise InvalidArgument("no address of etcd is given; give HOST:PORT;HOST:PORT")
        password_file = file("PASSWORD_FILE")
        return cls(
            urls,
            "etcd",
            security.plaintext or values.variable("TIFFIN_ETCD_PLAINTEXT", values.boolean, False),
            cluster,
            ca_file=file("CA"),
            cert_file=file("CERT"),
            key_file=file("KEY"),
            user=os.environ.get("TIFFIN_ETCD_USER", ""),
            password=read_token_file(password_file) if password_file else b"",
        )

    def post(self, path: str, request: object) -> dict[str, Any]:
        text = _native.post(asdict(self), path, json.dumps(request))
        try:
            return dict(json.loads(text))
        except (TypeError, ValueError):
            raise Unavailable(f"{self.urls[0]} is not {self.name}; check the address") from None

    def read(self, name: str) -> list[dict[str, Any]]:
        """Return the entry called `name`, or all entries under it if it ends with a slash."""
        key = key_of(self.cluster, name)
        request = {"key": _encoded(key)}
        if key.endswith("/"):
            request["range_end"] = _encoded(key[:-1] + "0")
        pairs = self.post("/v3/kv/range", request).get("kvs", [])
        try:
            return [dict(json.loads(b64decode(pair["value"]))) for pair in pairs]
        except (LookupError, TypeError, ValueError):
            raise Unavailable(f"{self.name} has no JSON object at {key!r}; delete it") from None

    def write(self, name: str, entry: dict[str, Any]) -> None:
        key = key_of(self.cluster, name)
        self.post("/v3/kv/put", {"key": _encoded(key), "value": _encoded(json.dumps(entry))})


def _encoded(text: str) -> str:
    return b64encode(text.encode()).decode()
