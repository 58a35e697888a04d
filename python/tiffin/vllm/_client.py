"""The connector's client. Without an `address` it uses this host's node, starting it if needed."""

from functools import partial

from tiffin._adapter.client import ReconnectingClient
from tiffin.vllm._host_node import join_or_start
from tiffin.vllm._log import rate_limited
from tiffin.vllm._settings import Settings


class ConnectorClient(ReconnectingClient):
    def __init__(self, settings: Settings) -> None:
        start_node = None if settings.address else partial(join_or_start, settings)
        super().__init__(settings, rate_limited, start_node, settings.gpu_direct)
