"""Runs the same workloads on Tiffin, its peers and hardware baselines, and tabulates them."""
