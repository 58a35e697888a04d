"""The processes `mooncake_master` and `mooncake_client`."""
