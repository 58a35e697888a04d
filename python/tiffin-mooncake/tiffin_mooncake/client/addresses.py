"""Chooses a client's segment name, and the address on which its node listens."""

import contextlib
import ipaddress
import os
import random
import re
import socket

from tiffin import InvalidArgument, Unavailable
from tiffin_mooncake import values

_HOST_AND_PORT = re.compile(r"(?:\[(?P<bracketed>[^\]]+)\]|(?P<plain>[^:]*)):(?P<port>\d{1,5})")


def split(address: str) -> tuple[str, int | None]:
    if found := _HOST_AND_PORT.fullmatch(address):
        return found["bracketed"] or found["plain"], int(found["port"])
    return address.strip("[]"), None


def join(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def segment_name(hostname: str, resources: contextlib.ExitStack) -> str:
    """Return HOST:PORT. The port only makes the name unique, and `resources` keeps it bound."""
    host, given_port = split(hostname)
    if not host or not hostname.isprintable():
        raise InvalidArgument(f"local_hostname is {hostname!r}; give this host's name or address")
    if given_port is not None:
        return hostname
    placeholder = resources.enter_context(socket.socket())
    ports = _port_range("MC_STORE_CLIENT_{}_PORT", 12300, 14300)
    return join(host, _bind_within(placeholder, "127.0.0.1", ports, "give local_hostname a port"))


def listening_address(hostname: str, master: str) -> str:
    """Return HOST:PORT. The port is within MC_MIN_RPC_PORT and MC_MAX_RPC_PORT if set, or 0."""
    host = _listening_host(hostname, master)
    if not any(os.environ.get(f"MC_{end}_RPC_PORT") for end in ("MIN", "MAX")):
        return join(host, 0)
    ports = _port_range("MC_{}_RPC_PORT", 15000, 17000)
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
        return join(host, _bind_within(probe, host, ports, "raise MC_MAX_RPC_PORT"))


def _port_range(pattern: str, first: int, last: int) -> range:
    first = values.variable(pattern.format("MIN"), values.port, first)
    return range(first, values.variable(pattern.format("MAX"), values.port, last) + 1)


def _bind_within(unbound: socket.socket, host: str, ports: range, remedy: str) -> int:
    # A private generator leaves the application's global random state unchanged.
    for port in random.Random().sample(ports, len(ports)):
        with contextlib.suppress(OSError):
            unbound.bind((host, port))
            return port
    raise Unavailable(f"no port from {ports.start} to {ports.stop - 1} is free; {remedy}")


# Prefers the address of `hostname` if other hosts can reach it, and otherwise uses the source
# address of the route to `master`.
def _listening_host(hostname: str, master: str) -> str:
    if bound := os.environ.get("MC_TCP_BIND_ADDRESS"):
        if own := _own_address(bound):
            return own
        if bound not in ("0.0.0.0", "::"):
            raise InvalidArgument(f"MC_TCP_BIND_ADDRESS is {bound!r}; give this host's address")
    named = _own_address(split(hostname)[0])
    if named is not None and not ipaddress.ip_address(named).is_loopback:
        return named
    towards_master = _address_towards(split(master)[0])
    if towards_master is None and named is None:
        raise InvalidArgument(f"{hostname!r} is not this host; give local_hostname its address")
    return towards_master or named or ""


def _own_address(host: str) -> str | None:
    for family, address in _resolve(host):
        with contextlib.suppress(OSError), socket.socket(family) as probe:
            probe.bind((address, 0))
            return None if ipaddress.ip_address(address).is_unspecified else address
    return None


def _address_towards(host: str) -> str | None:
    # A datagram socket finds its route without sending anything.
    for family, address in _resolve(host):
        with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect((address, 1))
            return str(probe.getsockname()[0])
    return None


def _resolve(host: str) -> list[tuple[socket.AddressFamily, str]]:
    """Return the host's addresses, IPv4 first."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, ValueError):
        return []
    return sorted(((entry[0], str(entry[4][0])) for entry in found), key=lambda pair: pair[0])
