"""Each module is one part of the kit, with a function `run(rig)`. It runs in its own process."""
