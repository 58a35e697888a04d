"""What stands behind `mooncake.store` and its commands. Nothing here is public."""
