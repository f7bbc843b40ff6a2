"""The rendezvous on rank 0."""

import errno
import os
import selectors
import socket
from contextlib import suppress

from ... import timing
from ...errors import CollectiveTimeoutError, Error, MismatchError, PeerLostError, name_ranks
from .. import open_files
from ..address import parse_ip_address
from ..deadline import Deadline
from . import framing
from .framing import Message, MessageReader, ProtocolError, field
from .protocol import MAX_HELLO_BYTES, PROTOCOL, RankInfo, route_of


class _Client:
    """One accepted connection, with its hello as far as that has arrived."""

    def __init__(self, connection: socket.socket, peer_host: str) -> None:
        self.connection = connection
        self.route = route_of(connection, peer_host)
        self.challenge = os.urandom(16).hex()
        self.hello = MessageReader(MAX_HELLO_BYTES)
        self.hello_deadline = Deadline(timing.HELLO_WAIT)

    @property
    def rank(self) -> int:
        return field(self.hello.message.get("rank"), int)


class Server:
    """Collects the other ranks' hellos, and answers them. It blocks on no connection, so a stranger delays nobody."""

    def __init__(self, listener: socket.socket, world_size: int, token: bytes, deadline: Deadline) -> None:
        self._listener = listener
        self._world_size = world_size
        self._deadline = deadline
        self._token = token
        self._pending: dict[socket.socket, _Client] = {}  # that have not said a valid hello yet, oldest first
        self._admitted: list[_Client] = []
        self._infos: dict[int, RankInfo] = {}
        self._conflict: Error | None = None
        self._selector = selectors.DefaultSelector()
        listener.setblocking(False)
        self._selector.register(listener, selectors.EVENT_READ)

    def collect(self) -> list[RankInfo]:
        """Wait for ranks 1 and up, and return their info in order."""
        open_files.reserve(self._world_size, "rendezvous")
        while len(self._admitted) < self._world_size - 1 and not self._deadline.passed:
            for key, _ in self._selector.select(self._deadline.poll_interval(1)):
                client = key.data
                if client is None:
                    self._accept()
                elif client.connection in self._pending:
                    self._read_hello(client)
                elif client.connection.fileno() >= 0:  # an admitted rank has no more to say, so it has closed
                    self._selector.unregister(client.connection)
                    self._fail(_left(client.rank))
            while self._pending and self._oldest_pending().hello_deadline.passed:
                self._drop(self._oldest_pending())
        if self._conflict:
            raise self._conflict
        if absent := [rank for rank in range(1, self._world_size) if rank not in self._infos]:
            raise CollectiveTimeoutError(
                f"rendezvous: {name_ranks(absent)} of {self._world_size} did not arrive within {self._deadline}", absent
            )
        return [self._infos[rank] for rank in range(1, self._world_size)]

    def collect_addresses(self) -> list[str]:
        """After the decision: those of the control ports of ranks 1 and up, in order."""
        readers = {client: MessageReader(MAX_HELLO_BYTES) for client in self._admitted}
        addresses = {}
        deadline = Deadline(max(self._deadline.remaining(), timing.RENDEZVOUS_GRACE), self._deadline.is_cancelled)
        while readers and not deadline.passed:
            for key, _ in self._selector.select(deadline.poll_interval(1)):
                client = key.data
                try:
                    if readers[client].read(client.connection):
                        addresses[client.rank] = str(parse_ip_address(readers.pop(client).message["address"]))
                        self._selector.unregister(client.connection)
                except (OSError, *framing.MALFORMED):
                    raise _left(client.rank) from None
        if silent := [client.rank for client in readers]:
            raise CollectiveTimeoutError(f"rendezvous: {name_ranks(silent)} came, and then did not answer", silent)
        return [addresses[rank] for rank in range(1, self._world_size)]

    def answer(self, message: Message) -> None:
        # Stop listening first: a rank that reads this may at once look for the next rendezvous on this port.
        if self._listener.fileno() >= 0:
            self._selector.unregister(self._listener)
            self._listener.close()
        for client in list(self._pending.values()):
            self._drop(client)
        body = framing.encode(message)
        for client in self._admitted:
            with suppress(OSError):  # a rank that has gone is missed at the next step
                client.connection.settimeout(timing.RENDEZVOUS_GRACE)
                client.connection.sendall(framing.frame(body, self._token, client.hello.message["challenge"]))

    def own_address(self) -> str:
        """This machine's address, as ranks on other machines know it if there are any."""
        return max(client.route for client in self._admitted).host

    def release_connections(self) -> dict[int, socket.socket]:
        """The admitted connections by rank, which `close` then leaves open."""
        connections = {client.rank: client.connection for client in self._admitted}
        self._admitted = []
        return connections

    def close(self) -> None:
        self._selector.close()
        self._listener.close()
        for client in (*self._admitted, *self._pending.values()):
            client.connection.close()

    def _accept(self) -> None:
        try:
            connection, peer = self._listener.accept()
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                if not self._pending:
                    raise Error(f"rendezvous: too many open files for {self._world_size} ranks") from None
                self._drop(self._oldest_pending())
            return
        connection.setblocking(False)
        client = self._pending[connection] = _Client(connection, peer[0])
        self._selector.register(connection, selectors.EVENT_READ, client)
        with suppress(OSError):  # a broken connection is dropped when it is read
            connection.send(framing.pack({"protocol": PROTOCOL, "challenge": client.challenge}))

    def _read_hello(self, client: _Client) -> None:
        try:
            if not client.hello.read(client.connection):
                return
            if not client.hello.signed_with(self._token, client.challenge):
                # Not signed with the token, which would hand a stranger something to guess it from.
                client.connection.send(framing.pack({"refused": True}))
                raise ProtocolError
            self._admit(client, client.hello.message)
        except BlockingIOError:
            pass
        except (OSError, ProtocolError):
            self._drop(client)

    def _admit(self, client: _Client, hello: Message) -> None:
        rank = client.rank
        world_size = field(hello.get("world_size"), int)
        seconds_left = field(hello.get("patience"), float)
        info = field(hello.get("card"), dict)
        framing.list_of(list(info.values()), str)
        field(hello.get("challenge"), str)
        if not 0 < rank < world_size:
            raise ProtocolError
        self._admitted.append(self._pending.pop(client.connection))
        self._end_within(seconds_left)
        if world_size != self._world_size:
            problem = f"rank {rank} has world size {world_size}, rank 0 has {self._world_size}"
            self._fail(MismatchError(f"rendezvous: {problem}", [rank]))
        elif rank in self._infos:
            self._fail(MismatchError(f"rendezvous: two processes claim rank {rank}", [rank]))
        self._infos[rank] = info

    def _fail(self, conflict: Error) -> None:
        """Keep the first conflict, and stay open a moment longer, so that ranks on their way hear of it too."""
        if self._conflict is None:
            self._conflict = conflict
        self._end_within(timing.RENDEZVOUS_GRACE)

    def _end_within(self, seconds: float) -> None:
        if seconds < self._deadline.remaining():
            self._deadline = Deadline(seconds, self._deadline.is_cancelled)

    def _oldest_pending(self) -> _Client:
        return next(iter(self._pending.values()))

    def _drop(self, client: _Client) -> None:
        del self._pending[client.connection]
        self._selector.unregister(client.connection)
        client.connection.close()


def _left(rank: int) -> PeerLostError:
    return PeerLostError(f"rendezvous: rank {rank} left before all ranks met", [rank])
