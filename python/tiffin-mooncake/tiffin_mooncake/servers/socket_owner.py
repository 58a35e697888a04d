"""Finds the local user at the other end of a TCP connection, from the kernel's socket tables."""

import contextlib
import ipaddress
import struct
from pathlib import Path

_TABLES = (Path("/proc/net/tcp"), Path("/proc/net/tcp6"))
_Endpoint = tuple[ipaddress.IPv4Address | ipaddress.IPv6Address, int]


def local_user(caller: tuple[str, int], server: tuple[str, int]) -> int | None:
    """Return the uid that owns the caller's socket, or None if it is in no local table."""
    wanted = [(_unmapped(host.partition("%")[0]), port) for host, port in (caller, server)]
    port_suffix = f":{caller[1]:04X} "
    for table in _TABLES:
        with contextlib.suppress(FileNotFoundError), table.open() as lines:
            for fields in (line.split() for line in lines if port_suffix in line):
                # A socket that its owner has closed has no inode, and may be listed as root's.
                if list(map(_endpoint, fields[1:3])) == wanted and fields[9] != "0":
                    return int(fields[7])
    return None


# The kernel prints each 32-bit word of an address as a number in the host's byte order.
def _endpoint(text: str) -> _Endpoint:
    host, port = text.split(":")
    words = [int(host[at : at + 8], 16) for at in range(0, len(host), 8)]
    return _unmapped(struct.pack(f"={len(words)}I", *words)), int(port, 16)


def _unmapped(host: str | bytes) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    address = ipaddress.ip_address(host)
    return getattr(address, "ipv4_mapped", None) or address
