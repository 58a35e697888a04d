"""`mooncake_client`: lends memory to the pool for as long as it runs."""

from contextlib import ExitStack
from types import SimpleNamespace

from tiffin import Unavailable
from tiffin_mooncake.client import addresses
from tiffin_mooncake.client.arguments import parse_size
from tiffin_mooncake.client.store import MooncakeDistributedStore
from tiffin_mooncake.policy import MASTER_PATH
from tiffin_mooncake.servers import flags, web
from tiffin_mooncake.servers.flags import Flag, boolean, port

_FLAGS = {
    "port": Flag(port, 50052, "What setup_dummy dials"),
    "host": Flag(str, "0.0.0.0", "This host's name or address"),
    "master_server_address": Flag(str, "127.0.0.1:50051", "The pool's mooncake_master"),
    "metadata_server": Flag(str, "", "Not needed: the master's roster stands in for it"),
    "global_segment_size": Flag(str, "4 GB", "The memory to lend"),
    "protocol": Flag(str, "tcp", "tcp or rdma"),
    "device_names": Flag(str, "", "Not honoured: set UCX_NET_DEVICES"),
    "enable_offload": Flag(boolean, False, "Adds a disk, in $MOONCAKE_OFFLOAD_FILE_STORAGE_PATH"),
}


def _start(given: SimpleNamespace, running: ExitStack) -> str:
    store = MooncakeDistributedStore()
    running.callback(store.close)
    if store.setup(
        given.host,
        given.metadata_server,
        parse_size(given.global_segment_size, "--global_segment_size"),
        0,
        given.protocol,
        given.device_names,
        given.master_server_address,
        enable_ssd_offload=given.enable_offload,
    ):
        raise Unavailable("no memory is lent; see above for why")
    master = web.as_json({"master": given.master_server_address})
    host = addresses.split(given.host)[0]
    serving = web.serving(host, given.port, "port", {("GET", MASTER_PATH): lambda _: master})
    return addresses.join(host, running.enter_context(serving))


def main() -> int:
    return flags.run("mooncake_client", _FLAGS, _start)
