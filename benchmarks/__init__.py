"""Holds the benchmarks that are not in the tiffin package. See `python -m benchmarks --help`."""
