"""Checks and benchmarks the GPU path, offline on a GPU host. See docs/gpu-kit.md."""
