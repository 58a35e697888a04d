"""Benchmarks that are not part of the tiffin package. Run `python -m benchmarks --help`."""
