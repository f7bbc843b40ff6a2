"""Rendezvous addresses: reading them, and listening on one."""

import ipaddress
import os
import re
import socket
from typing import NamedTuple

from ..errors import ArgumentError, Error

LOOPBACK = "127.0.0.1"


class Address(NamedTuple):
    """A host and a TCP port. Its string is what `parse_address` reads."""

    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def parse_address(text: str) -> Address:
    """Read "host:port", with an IPv6 host in brackets."""
    if isinstance(text, str) and (match := re.fullmatch(r"(\[[\w:.%-]+\]|[\w.-]+):(\d{1,5})", text, re.ASCII)):
        host, port = match[1].strip("[]"), int(match[2])
        if 0 < port < 65536 and (is_ipv6(host) or not text.startswith("[")):
            return Address(host, port)
    raise ArgumentError(
        f"address is {text!r}, expected 'host:port' or '[IPv6 address]:port' with a port from 1 to 65535"
    )


def is_ipv6(text: str) -> bool:
    try:
        scope = ipaddress.IPv6Address(text).scope_id
    except ValueError:
        return False
    return bool(re.fullmatch(r"[\w.-]*", scope or "", re.ASCII))


def listen(address: Address) -> socket.socket:
    """Hold the address. Port 0 takes any free port."""
    try:
        found = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)
        # Of a name's addresses take IPv4 first: "localhost" may list ::1 on a machine without IPv6.
        family, *_, where = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        if _is_alias_for_loopback(address.host, str(where[0])):
            where = ("", address.port)
        return socket.create_server(where, family=family, backlog=4096)
    except (OSError, UnicodeError) as error:
        number = getattr(error, "errno", None) or 0
        raise Error(f"rank 0 cannot listen on {address}: {os.strerror(number) if number > 0 else error}") from None


def _is_alias_for_loopback(host: str, resolved: str) -> bool:
    """Debian maps a machine's own name to 127.0.1.1. Other machines mean a real interface by that name."""
    return host != "localhost" and host == socket.gethostname() and ipaddress.ip_address(resolved).is_loopback
