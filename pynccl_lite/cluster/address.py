"""Rendezvous addresses: reading them, and listening on one."""

import ipaddress
import os
import re
import socket
from typing import Any, NamedTuple

from ..errors import ArgumentError, Error

LOOPBACK = "127.0.0.1"

_BACKLOG = 4096
# These mean the same on every machine, as an address in digits does.
_LOOPBACK_NAME = re.compile(r"(?i)((.+\.)?localhost|localhost[46]?(\.localdomain[46]?)?|ip6-(localhost|loopback))\.?")


class Address(NamedTuple):
    """A host and a TCP port. Its string is what `parse_address` reads."""

    host: str
    port: int

    @property
    def family(self) -> socket.AddressFamily:
        """Of a host in digits."""
        return socket.AF_INET6 if ":" in self.host else socket.AF_INET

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


def parse_ip_address(text: Any) -> Address:
    """Like `parse_address`, for a host in digits, which needs no lookup. Raises a ValueError for any other."""
    address = parse_address(text)
    if address.family == socket.AF_INET:
        ipaddress.IPv4Address(address.host)
    return address


def address_of(listener: socket.socket) -> Address:
    return Address(*listener.getsockname()[:2])


def own_host_towards(address: Address) -> str:
    """The address that this machine has for the one given. Nothing is sent."""
    family, *_, where = min(socket.getaddrinfo(*address, type=socket.SOCK_DGRAM))  # IPv4 first
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(where)
        return str(probe.getsockname()[0])


def is_ipv6(text: str) -> bool:
    try:
        scope = ipaddress.IPv6Address(text).scope_id
    except ValueError:
        return False
    return bool(re.fullmatch(r"[\w.-]*", scope or "", re.ASCII))


def listen(address: Address, who: str = "rank 0") -> socket.socket:
    """Hold the address, on all interfaces if other machines may resolve it differently. Port 0 takes any free port."""
    try:
        resolved = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)
        found: dict[Any, socket.AddressFamily] = {where: family for family, *_, where in resolved}
        if _is_ambiguous(address.host, found):
            both = socket.has_dualstack_ipv6()
            family = socket.AF_INET6 if both else socket.AF_INET
            return socket.create_server(("", address.port), family=family, backlog=_BACKLOG, dualstack_ipv6=both)
        # Take IPv4 first: "localhost" may list ::1 on a machine without IPv6.
        where = min(found, key=lambda each: found[each] != socket.AF_INET)
        return socket.create_server(where, family=found[where], backlog=_BACKLOG)
    except (OSError, UnicodeError) as error:
        number = getattr(error, "errno", None) or 0
        raise Error(f"{who} cannot listen on {address}: {os.strerror(number) if number > 0 else error}") from None


def _is_ambiguous(host: str, found: dict[Any, socket.AddressFamily]) -> bool:
    """Whether this is a name of this machine, and its addresses here do not tell which one other machines will use.

    Debian maps a machine's own names to 127.0.1.1, and systemd to the address of every interface.
    """
    if _LOOPBACK_NAME.fullmatch(host) or is_ipv6(host) or re.fullmatch("[0-9.]+", host):
        return False
    if len(found) == 1:
        return ipaddress.ip_address(next(iter(found))[0]).is_loopback
    return any(_is_own(where, family) for where, family in found.items())


def _is_own(where: Any, family: socket.AddressFamily) -> bool:
    try:
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.bind((where[0], 0, *where[2:]))
    except OSError:
        return False
    return True
