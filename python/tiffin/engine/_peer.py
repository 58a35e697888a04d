"""Identifies the user at the other end of a loopback connection."""

import os
import socket
import struct

# From sock_diag(7), which finds a socket by its two addresses.
_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_NLM_F_REQUEST = 1
_NO_COOKIE = b"\xff" * 8
_QUERY = struct.Struct("=IHH8xBB6x4s16s16s4x8s")
_REPLY = struct.Struct("=4xH14x4s56xII")
# The kernel reports this uid for every user that a user namespace does not map.
_UNMAPPED_USER = 65534


def is_from_own_user(connection: socket.socket) -> bool:
    """Return whether this user owns the peer's IPv4 socket. False if that socket is closed."""
    try:
        (host, port), (own_host, own_port) = connection.getpeername(), connection.getsockname()
        ports = struct.pack("!HH", port, own_port)
        header = _QUERY.size, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST
        hosts = socket.inet_aton(host), socket.inet_aton(own_host)
        query = _QUERY.pack(*header, socket.AF_INET, socket.IPPROTO_TCP, ports, *hosts, _NO_COOKIE)
        with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
            kernel.send(query)
            reply = kernel.recv(_REPLY.size, socket.MSG_DONTWAIT)
        kind, found_ports, user, inode = _REPLY.unpack(reply)
    except (OSError, struct.error):
        return False
    # A closed socket has no inode and appears to be root's. Once the socket is gone, the kernel
    # returns any socket that listens on the same port, so the ports are compared too.
    is_open = kind == _SOCK_DIAG_BY_FAMILY and inode != 0 and found_ports == ports
    return bool(is_open and user == os.geteuid() != _UNMAPPED_USER)
