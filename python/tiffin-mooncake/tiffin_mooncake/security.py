"""Finds the token that all of a cluster's processes share, and the certificate derived from it."""

import os
from dataclasses import dataclass
from functools import cached_property

from tiffin._native import read_token_file
from tiffin_mooncake import _native, values

_TOKEN_VARIABLE = "TIFFIN_MOONCAKE_TOKEN_FILE"


@dataclass(frozen=True)
class Security:
    token: bytes  # Empty if the cluster is open to anyone.
    token_path: str
    plaintext: bool  # Values, and calls to etcd, may cross the network unencrypted.

    @classmethod
    def of_cluster(cls) -> "Security":
        """For a cluster of Mooncake clients. Creates the user's token if there is none yet."""
        configured = cls.of_running_node()
        if configured.token or values.variable("TIFFIN_INSECURE", values.boolean, False):
            return cls(
                configured.token,
                configured.token_path,
                configured.plaintext or not configured.token,
            )
        path = _native.default_token_path()
        return cls(_native.read_or_create_token(path), os.fsdecode(path), configured.plaintext)

    @classmethod
    def of_running_node(cls) -> "Security":
        """For a running Tiffin node. If no token is set, Tiffin's client uses its own default."""
        path = values.variable(_TOKEN_VARIABLE, values.path, "")
        token = read_token_file(os.fsencode(path)) if path else b""
        return cls(token, path, values.variable("TIFFIN_PLAINTEXT", values.boolean, False))

    @cached_property
    def certificate(self) -> bytes:
        """The certificate and its key, in PEM. The master and its clients all present it."""
        return _native.certificate_of(self.token) if self.token else b""

    def remedy(self) -> str:
        """Return the advice for a client whose token differs from the server's."""
        if not self.token:
            return "TIFFIN_INSECURE must be set for the server too"
        return (
            f"if it runs on another host or as another user, copy its token file over "
            f"{self.token_path!r}, or name a copy in {_TOKEN_VARIABLE}"
        )
