"""One rendezvous, from either side."""

import os
import socket
from contextlib import ExitStack, closing

from ...errors import Error
from ..address import LOOPBACK, Address, address_of, listen
from ..deadline import Deadline
from . import client
from .endpoint import Endpoint
from .protocol import Decide, RankInfo, Rendezvous
from .server import Server


def rendezvous(
    endpoint: Endpoint | None,
    rank: int,
    world_size: int,
    info: RankInfo,
    decide: Decide,
    token: bytes,
    deadline: Deadline,
) -> Rendezvous:
    """Wait for all ranks. Each gets what `decide` returns on rank 0, or raises what it raises.

    A lone rank meets no one. Its endpoint is where its control port is to be, or None for loopback.
    """
    if isinstance(endpoint, Address) and world_size > 1:
        return client.join(endpoint, rank, world_size, info, token, deadline)
    name, secret = os.urandom(4).hex(), "" if token else os.urandom(32).hex()
    key = token or secret.encode()
    if world_size == 1:
        decision = decide([info])
        listener = listen(endpoint if isinstance(endpoint, Address) else Address(LOOPBACK, 0))
        return Rendezvous(decision, name, {}, listener, [str(address_of(listener))], key, bool(token))
    assert isinstance(endpoint, socket.socket)
    with closing(Server(endpoint, world_size, token, deadline)) as server, ExitStack() as on_error:
        try:
            decision = decide([info, *server.collect()])
            host = server.own_address()
            listener = on_error.enter_context(listen(Address(host, 0)))
            server.answer({"decision": decision, "name": name, "home": host, "secret": secret})
            addresses = [str(address_of(listener)), *server.collect_addresses()]
        except Error as error:
            server.answer({"error": type(error).__name__, "message": str(error), "ranks": getattr(error, "ranks", [])})
            raise
        server.answer({"addresses": addresses})
        on_error.pop_all()
        return Rendezvous(decision, name, server.release_connections(), listener, addresses, key, bool(token))
