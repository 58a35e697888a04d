"""vLLM's registry of connectors."""

import contextlib

from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory


def register_by_name(connector: type) -> None:
    """`MultiConnector` looks up a child's class by its name alone to decode the child's metrics.

    For a name that is not in the registry it raises, which stops the server.
    """
    with contextlib.suppress(ValueError):  # It is there already.
        KVConnectorFactory.register_connector(
            connector.__name__, connector.__module__, connector.__name__
        )
