"""Runs the document service and its page, with a node and a small model."""

import argparse
import contextlib
import os
import secrets
import signal
import stat
import sys
import threading
from pathlib import Path

import tiffin
from tiffin.engine._node import ServiceNode, service_node
from tiffin.engine._server import EngineServer


def parse_arguments() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(
        "python -m tiffin.engine",
        description=__doc__,
        epilog="Other flags go to `tiffin serve`. Documents are kept in "
        "~/.local/share/tiffin/documents, or in the folder of --disk DIR --disk-size SIZE.",
        allow_abbrev=False,
    )

    def add(flag: str, default: object, help_text: str, kind: type = str) -> None:
        shown = help_text if default is None else f"{help_text} (default: {default})"
        parser.add_argument(flag, default=default, type=kind, help=shown)

    add("--model", "HuggingFaceTB/SmolLM2-360M-Instruct", "a Hugging Face model name, or a folder")
    add("--device", "cpu", "the device to run the model on")
    add("--http", "127.0.0.1:8080", "the address of the document service")
    add("--memory", "1GiB", "the node's memory")
    add("--address", None, "run only the engine, using the node at this socket")
    add("--port", 0, "the engine's port on loopback; 0 picks a free one", int)
    add("--key-file", None, "file with the API key; without it, only this user can connect", Path)
    arguments, node_flags = parser.parse_known_args()
    if arguments.address and node_flags:
        parser.error(f"{node_flags[0]} is not an engine flag, and --address starts no node")
    return arguments, ["--http", arguments.http, "--memory", arguments.memory, *node_flags]


def start(server: EngineServer, arguments: argparse.Namespace, address: str) -> None:
    print(f"Loading {arguments.model}", flush=True)
    store = tiffin.connect(address)
    # Importing PyTorch takes seconds, so it is delayed until the flags have been checked.
    from tiffin.engine._runner import ModelRunner

    name = arguments.model
    server.runner = ModelRunner(
        str(Path(name).expanduser()) if name.startswith("~") else name, arguments.device, store
    )
    threading.Thread(target=server.serve_forever, daemon=True).start()


def print_ready(node: ServiceNode) -> None:
    # Omit the token if the output is a file or systemd's socket, since others may read those logs.
    output = os.fstat(sys.stdout.fileno()).st_mode
    shows_token = "#" in node.page and (stat.S_ISCHR(output) or stat.S_ISFIFO(output))
    line = f"The service is ready: open {node.url}/ in a browser. Ctrl-C stops it."
    print(f"{line} With its token: {node.page}" if shows_token else line, flush=True)


def run(arguments: argparse.Namespace, node_flags: list[str]) -> None:
    key = arguments.key_file and arguments.key_file.expanduser().read_text("utf-8-sig").strip()
    if key == "":
        raise tiffin.InvalidArgument(f"{arguments.key_file} is empty; put a key in it")
    if arguments.address:
        server = EngineServer(arguments.port, key)
        start(server, arguments, arguments.address)
        print(f"The engine is ready on {server.url}", flush=True)
        threading.Event().wait()
    key = key or secrets.token_hex(32)
    server = EngineServer(arguments.port, key)
    with service_node(server.url, key, node_flags) as node:
        start(server, arguments, node.address)
        print_ready(node)
        if (status := node.process.wait()) != 0:
            raise tiffin.Unavailable(f"the node exited with status {status}")


def main() -> int:
    arguments, node_flags = parse_arguments()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            run(arguments, node_flags)
    except (tiffin.Error, OSError, ImportError, OverflowError, ValueError) as error:
        print(f"tiffin: {error}", file=sys.stderr, flush=True)
        return 1
    return 0


if __name__ == "__main__":
    # A plain exit would wait for the model's thread, which may be in a long prefill.
    os._exit(main())
