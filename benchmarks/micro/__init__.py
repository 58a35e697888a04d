"""Benchmarks that each measure one feature of Tiffin."""
