"""Holds the code of the benchmark's client processes.

The clients also run in the peers' virtual environments, where Tiffin is not installed. This package
therefore imports nothing from its parents, and imports each system only where it is used.
"""
