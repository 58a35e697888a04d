"""Each module is one part of the kit. Its `run(harness)` is called in a process of its own."""
