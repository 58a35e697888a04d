"""All of the connector's dependencies on vLLM beyond its connector interface.

They cover vLLM's configuration, KV cache groups, block pool, block hashes and executor, and the
model's layers and adapters. The rest of the connector gets plain values from here, so this is the
package to review for each new vLLM release.
"""
