"""The `mooncake_client` command."""

from tiffin_mooncake.servers.memory_server import main

__all__ = ["main"]
