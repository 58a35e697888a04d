"""Checks and benchmarks of the GPU path, which run offline on a GPU host. See docs/gpu-kit.md."""
