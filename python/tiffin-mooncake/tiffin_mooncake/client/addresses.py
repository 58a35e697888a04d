"""A client's name in the pool, and the address at which the others reach its memory."""

import contextlib
import ipaddress
import random
import re
import socket

from tiffin import InvalidArgument, Unavailable

_NAME_PORTS = range(12300, 14301)
_HOST_AND_PORT = re.compile(r"(?:\[(?P<bracketed>[^\]]+)\]|(?P<plain>[^:]*)):(?P<port>\d{1,5})")


def split(address: str) -> tuple[str, int | None]:
    if found := _HOST_AND_PORT.fullmatch(address):
        return found["bracketed"] or found["plain"], int(found["port"])
    return address.strip("[]"), None


def join(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def segment_name(hostname: str, resources: contextlib.ExitStack) -> str:
    """HOST:PORT. The port only makes the name unique; it is kept for as long as `resources`."""
    host, given_port = split(hostname)
    if not host or not hostname.isprintable():
        raise InvalidArgument(f"local_hostname is {hostname!r}; give this host's name or address")
    if given_port is not None:
        return hostname
    keeper = resources.enter_context(socket.socket())
    # The caller's own random numbers must not depend on this.
    for port in random.Random().sample(_NAME_PORTS, len(_NAME_PORTS)):
        with contextlib.suppress(OSError):
            keeper.bind(("127.0.0.1", port))
            return join(host, port)
    raise Unavailable("no port from 12300 to 14300 is free; give local_hostname a port")


def listening_address(hostname: str, master: str) -> str:
    """HOST:0. It is that of `hostname` if the others can use that, and else the way to `master`."""
    named = _own_address(split(hostname)[0])
    if named is not None and not ipaddress.ip_address(named).is_loopback:
        return join(named, 0)
    towards_master = _address_towards(split(master)[0])
    if towards_master is None and named is None:
        raise InvalidArgument(f"{hostname!r} is not this host; give local_hostname its address")
    return join(towards_master or named or "", 0)


def _own_address(host: str) -> str | None:
    for family, address in _resolve(host):
        with contextlib.suppress(OSError), socket.socket(family) as trial:
            trial.bind((address, 0))
            return None if ipaddress.ip_address(address).is_unspecified else address
    return None


def _address_towards(host: str) -> str | None:
    # A datagram socket finds its route without sending anything.
    for family, address in _resolve(host):
        with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as trial:
            trial.connect((address, 1))
            return str(trial.getsockname()[0])
    return None


def _resolve(host: str) -> list[tuple[socket.AddressFamily, str]]:
    """IPv4 first."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, ValueError):
        return []
    return sorted(((entry[0], str(entry[4][0])) for entry in found), key=lambda pair: pair[0])
