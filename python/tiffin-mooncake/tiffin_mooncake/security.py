"""Who gets into a pool. All of its processes share one token."""

import os
from dataclasses import dataclass
from functools import cached_property

from tiffin._native import read_token_file
from tiffin_mooncake import _native, values

_TOKEN_VARIABLE = "TIFFIN_MOONCAKE_TOKEN_FILE"


@dataclass(frozen=True)
class Security:
    token: bytes  # Empty if the pool is open to anyone.
    token_path: str
    plaintext: bool  # Values, and calls to etcd, may cross the network unencrypted.

    @classmethod
    def of_pool(cls) -> "Security":
        """Makes the user's token if there is none yet."""
        given = cls.of_running_node()
        if given.token or values.variable("TIFFIN_INSECURE", values.boolean, False):
            return cls(given.token, given.token_path, given.plaintext or not given.token)
        path = _native.default_token_path()
        return cls(_native.read_or_create_token(path), os.fsdecode(path), given.plaintext)

    @classmethod
    def of_running_node(cls) -> "Security":
        """With no token, Tiffin's client uses its own default."""
        path = values.variable(_TOKEN_VARIABLE, values.path, "")
        token = read_token_file(os.fsencode(path)) if path else b""
        return cls(token, path, values.variable("TIFFIN_PLAINTEXT", values.boolean, False))

    @cached_property
    def certificate(self) -> bytes:
        """With its key, in PEM. Both ends of a call to the master present it."""
        return _native.certificate_of(self.token) if self.token else b""

    def remedy(self) -> str:
        """For a caller whose token differs from the server's."""
        if not self.token:
            return "TIFFIN_INSECURE must be set for it too"
        return (
            f"if it runs on another host or as another user, copy its token file over "
            f"{self.token_path!r}, or name a copy in {_TOKEN_VARIABLE}"
        )
