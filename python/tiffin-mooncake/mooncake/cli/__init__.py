"""The `mooncake_master` command."""

from tiffin_mooncake.servers.master import main

__all__ = ["main"]
