"""`mooncake_client`: lends memory to the pool for as long as it runs."""

from contextlib import ExitStack
from http import HTTPStatus
from types import SimpleNamespace

from tiffin import Unavailable
from tiffin_mooncake.client import addresses
from tiffin_mooncake.client.arguments import parse_size
from tiffin_mooncake.client.store import MooncakeDistributedStore
from tiffin_mooncake.policy import POOL_PATH
from tiffin_mooncake.security import Security
from tiffin_mooncake.servers import command, web
from tiffin_mooncake.servers.flags import Flag
from tiffin_mooncake.values import boolean, integer, port

FLAGS = {
    "port": Flag(port, 50052, "What setup_dummy dials"),
    "host": Flag(str, "0.0.0.0", "This host's name or address"),
    "master_server_address": Flag(str, "127.0.0.1:50051", "The pool's mooncake_master"),
    "metadata_server": Flag(str, "", "Not needed: the master's roster stands in for it"),
    "global_segment_size": Flag(str, "4 GB", "The memory to lend"),
    "protocol": Flag(str, "tcp", "tcp or rdma"),
    "device_names": Flag(str, "", "Not honoured: set UCX_NET_DEVICES"),
    "enable_offload": Flag(boolean, False, "Adds a disk, in $MOONCAKE_OFFLOAD_FILE_STORAGE_PATH"),
    "tenant_id": Flag(str, "default", "The tenant of the clients that call setup_dummy"),
    "enable_http_server": Flag(boolean, False, "Serves /health"),
    "http_port": Flag(port, 9300, "The port for that"),
    "local_buffer_size": Flag(str),
    "start_offload_rpc_server": Flag(boolean),
    "threads": Flag(integer()),
}


def _start(given: SimpleNamespace, running: ExitStack) -> str:
    host = addresses.split(given.host)[0]
    certificate = Security.of_pool().certificate
    store = MooncakeDistributedStore()
    running.callback(_close, store)
    if store.setup(
        given.host,
        given.metadata_server,
        parse_size(given.global_segment_size, "--global_segment_size"),
        0,
        given.protocol,
        given.device_names,
        given.master_server_address,
        enable_ssd_offload=given.enable_offload,
        tenant_id=given.tenant_id,
    ):
        raise Unavailable("no memory is lent; see above for why")
    if given.enable_http_server:
        probes = running.enter_context(web.Server(host, given.http_port, "http_port"))
        probes.start({("GET", "/health"): lambda _: _health(store)})
    pool = web.as_json({"master": given.master_server_address, "tenant": given.tenant_id})
    server = running.enter_context(web.Server(host, given.port, "port", certificate))
    server.start({("POST", POOL_PATH): lambda _: pool})
    return addresses.join(host, server.port)


def _health(store: MooncakeDistributedStore) -> web.Response:
    if code := store.health_check():
        answer = web.as_json({"status": "master_unreachable", "code": code})
        return answer._replace(status=HTTPStatus.SERVICE_UNAVAILABLE)
    return web.as_json({"status": "healthy", "code": 0})


def _close(store: MooncakeDistributedStore) -> None:
    if store.close():
        raise Unavailable("not all that this client held was kept; see above for why")


def main() -> int:
    return command.run("mooncake_client", FLAGS, _start)
