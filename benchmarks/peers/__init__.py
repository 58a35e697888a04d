"""Adds Mooncake, LMCache and Redis to the table of `tiffin bench`."""
