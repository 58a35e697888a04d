"""The `mooncake_client` command."""

from tiffin_mooncake.servers.lender import main

__all__ = ["main"]
