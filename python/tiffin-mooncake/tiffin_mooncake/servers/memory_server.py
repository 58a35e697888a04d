"""Implements `mooncake_client`, which adds its memory to the cluster for as long as it runs."""

from contextlib import ExitStack
from http import HTTPStatus
from types import SimpleNamespace

from tiffin import Unavailable
from tiffin_mooncake.client import addresses
from tiffin_mooncake.client.arguments import parse_size
from tiffin_mooncake.client.store import MooncakeDistributedStore
from tiffin_mooncake.policy import CLUSTER_INFO_PATH
from tiffin_mooncake.security import Security
from tiffin_mooncake.servers import command, web
from tiffin_mooncake.servers.flags import Flag
from tiffin_mooncake.values import boolean, integer, port

FLAGS = {
    "port": Flag(port, 50052, "The port that setup_dummy connects to"),
    "host": Flag(str, "0.0.0.0", "This host's name or address"),
    "master_server_address": Flag(str, "127.0.0.1:50051", "The cluster's mooncake_master"),
    "metadata_server": Flag(str, "", "Not needed: the master keeps the membership"),
    "global_segment_size": Flag(str, "4 GB", "The memory to add to the cluster"),
    "protocol": Flag(str, "tcp", "tcp or rdma"),
    "device_names": Flag(str, "", "Not honoured: set UCX_NET_DEVICES"),
    "enable_offload": Flag(boolean, False, "Adds a disk, in $MOONCAKE_OFFLOAD_FILE_STORAGE_PATH"),
    "tenant_id": Flag(str, "default", "The tenant of the clients that call setup_dummy"),
    "enable_http_server": Flag(boolean, False, "Serves /health"),
    "http_port": Flag(port, 9300, "The port of /health"),
    "local_buffer_size": Flag(str),
    "start_offload_rpc_server": Flag(boolean),
    "threads": Flag(integer()),
}


def _start(options: SimpleNamespace, running: ExitStack) -> str:
    host = addresses.split(options.host)[0]
    certificate = Security.of_cluster().certificate
    store = MooncakeDistributedStore()
    running.callback(_close, store)
    if store.setup(
        options.host,
        options.metadata_server,
        parse_size(options.global_segment_size, "--global_segment_size"),
        0,
        options.protocol,
        options.device_names,
        options.master_server_address,
        enable_ssd_offload=options.enable_offload,
        tenant_id=options.tenant_id,
    ):
        raise Unavailable("this client could not join the cluster; the cause is printed above")
    if options.enable_http_server:
        health_server = running.enter_context(web.Server(host, options.http_port, "http_port"))
        health_server.start({("GET", "/health"): lambda _: _health(store)})
    cluster = web.as_json({"master": options.master_server_address, "tenant": options.tenant_id})
    server = running.enter_context(web.Server(host, options.port, "port", certificate))
    server.start({("POST", CLUSTER_INFO_PATH): lambda _: cluster})
    return addresses.join(host, server.port)


def _health(store: MooncakeDistributedStore) -> web.Response:
    if code := store.health_check():
        response = web.as_json({"status": "master_unreachable", "code": code})
        return response._replace(status=HTTPStatus.SERVICE_UNAVAILABLE)
    return web.as_json({"status": "healthy", "code": 0})


def _close(store: MooncakeDistributedStore) -> None:
    if store.close():
        raise Unavailable("some of this client's data was lost; the cause is printed above")


def main() -> int:
    return command.run("mooncake_client", FLAGS, _start)
