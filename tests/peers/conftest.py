"""Sets up the environment for the tests against LMCache and SGLang."""

import os

# Set before the peers are imported, and inherited by their commands.
os.environ.update(DO_NOT_TRACK="1", LMCACHE_TRACK_USAGE="false", HF_HUB_OFFLINE="1")
