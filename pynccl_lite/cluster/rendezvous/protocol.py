"""The rendezvous's messages: each rank tells rank 0 about itself, and rank 0 tells all of them one decision.

greeting   rank 0 -> rank r   {"protocol", "challenge"}
hello      rank r -> rank 0   {"rank", "world_size", "card": its RankInfo, "patience": seconds left, "challenge"}
decision   rank 0 -> rank r   {"decision", "name", "home": rank 0's host, "secret"}
address    rank r -> rank 0   {"address": of the control port that it has now opened}
addresses  rank 0 -> rank r   {"addresses": of all ranks}

In the place of either answer, rank 0 may send {"error", "message", "ranks"}. The hello and the answers are signed with
the job's token. A hello with a wrong signature is answered {"refused"}. A client that is dropped unheard tries again.
"""

import ipaddress
import socket
from collections.abc import Callable
from typing import NamedTuple

from .framing import Message

PROTOCOL = "pynccl_lite rendezvous 3"
MAX_HELLO_BYTES = 16 << 10  # and of a greeting
MAX_MESSAGE_BYTES = 4 << 20  # of any other

RankInfo = dict[str, str]  # what a rank says of itself: its machine, GPU, options
Decide = Callable[[list[RankInfo]], Message]  # runs on rank 0, on all ranks' info


class Rendezvous(NamedTuple):
    """What a rank has once all have met. The sockets are open, and the caller's to close."""

    decision: Message
    name: str  # random, and the same on all ranks
    connections: dict[int, socket.socket]  # by the rank at the other end: rank 0 has all, the others have rank 0's
    listener: socket.socket  # this rank's control port
    addresses: list[str]  # of all ranks' control ports
    key: bytes  # to those ports: the job's token, or else a secret that rank 0 has made
    has_token: bool

    def close(self) -> None:
        self.listener.close()
        for connection in self.connections.values():
            connection.close()


class Route(NamedTuple):
    """This end of a connection. Of several, the greatest is the best to tell other ranks."""

    leaves_machine: bool
    is_outward: bool  # not on loopback
    host: str


def route_of(connection: socket.socket, peer_host: str) -> Route:
    own, peer = _ip_address(connection.getsockname()[0]), _ip_address(peer_host)
    return Route(not own.is_loopback and own != peer, not own.is_loopback, str(own))


def _ip_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    """A socket that listens for both families spells IPv4 addresses as IPv6 ones."""
    address = ipaddress.ip_address(host)
    return getattr(address, "ipv4_mapped", None) or address
