"""One rendezvous, from either side."""

import os
from contextlib import closing

from ...errors import Error
from ..address import LOOPBACK, Address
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

    A lone rank needs no endpoint.
    """
    name = os.urandom(4).hex()  # only rank 0's is used
    if endpoint is None or world_size == 1:
        return Rendezvous(decide([info]), name, {}, LOOPBACK, token)
    if isinstance(endpoint, Address):
        return client.join(endpoint, rank, world_size, info, token, deadline)
    with closing(Server(endpoint, world_size, token, deadline)) as server:
        try:
            decision = decide([info, *server.collect()])
        except Error as error:
            server.answer({"error": type(error).__name__, "message": str(error), "ranks": getattr(error, "ranks", [])})
            raise
        host = server.own_address()
        server.answer({"decision": decision, "name": name, "home": host})
        return Rendezvous(decision, name, server.release_connections(), host, token)
