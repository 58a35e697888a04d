"""Everything that the connector knows about vLLM beyond its connector interface.

That covers vLLM's configuration, its cache groups and block pool, its block hashes, its executor,
and the model's layers and adapters. The rest of the connector gets plain values from here, so this
is the package to review when vLLM has a new release.
"""
