"""Implements the commands `mooncake_master` and `mooncake_client`."""
