"""Registers the connector with vLLM's connector factory."""

import contextlib

from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory


def register_by_name(connector: type) -> None:
    """`MultiConnector` looks up a child's class by name alone to decode the child's metrics.

    An unregistered name makes it raise, which stops the server.
    """
    with contextlib.suppress(ValueError):  # Already registered.
        KVConnectorFactory.register_connector(
            connector.__name__, connector.__module__, connector.__name__
        )
