"""The rendezvous on every rank but rank 0."""

import ipaddress
import os
import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from ... import timing
from ...errors import RANK_ERRORS, CollectiveTimeoutError, Error, PeerLostError
from ..address import Address, address_of, listen
from ..deadline import Deadline
from . import framing
from .framing import Message, MessageReader, ProtocolError, field
from .protocol import MAX_HELLO_BYTES, MAX_MESSAGE_BYTES, PROTOCOL, RankInfo, Rendezvous, Route, route_of


def join(address: Address, rank: int, world_size: int, info: RankInfo, token: bytes, deadline: Deadline) -> Rendezvous:
    """Say hello to rank 0, and wait for its answers."""
    challenge = os.urandom(16).hex()
    hello = {"rank": rank, "world_size": world_size, "card": info, "challenge": challenge}
    connection, their_challenge = connect(address, deadline)
    # Rank 0 gives up when our time ends. Wait a little longer, to hear from it who was missing.
    longer = Deadline(deadline.remaining() + timing.RENDEZVOUS_GRACE, deadline.is_cancelled)

    def ask(message: Message) -> Message:
        connection.sendall(framing.pack(message, token, their_challenge))
        answer = _receive(connection, MAX_MESSAGE_BYTES, longer)
        if not answer.signed_with(token, challenge):
            raise Error(f"rendezvous: {framing.TOKEN_VARIABLE} differs between rank {rank} and rank 0 at {address}")
        return answer.message

    with ExitStack() as on_error:
        on_error.callback(lambda: connection.close())
        try:
            while True:
                try:
                    route = route_of(connection, connection.getpeername()[0])
                    answer = ask(hello | {"patience": deadline.remaining()})
                    break
                except OSError as error:
                    if isinstance(error, TimeoutError) or deadline.passed:
                        raise
                # Rank 0 drops a connection that is slow to say hello. If it has left, this raises.
                connection.close()
                connection, their_challenge = _connect_once(address, deadline)
            with _understood(answer, address):
                decision, name = field(answer["decision"], dict), framing.parse_name(answer["name"])
                key = token or field(answer["secret"], str).encode()
                rank_0_host = str(ipaddress.ip_address(field(answer["home"], str)))
            listener = on_error.enter_context(_open_control_port(rank, route, rank_0_host))
            answer = ask({"address": str(address_of(listener))})
            with _understood(answer, address):
                addresses = framing.list_of(answer["addresses"], str)
                if len(addresses) != world_size:
                    raise ProtocolError
        except TimeoutError:
            raise CollectiveTimeoutError(f"rendezvous: rank 0 did not answer within {deadline}", [0]) from None
        except (OSError, ProtocolError):
            raise PeerLostError(f"rendezvous: rank 0 at {address} left before all ranks met", [0]) from None
        on_error.pop_all()
    return Rendezvous(decision, name, {0: connection}, listener, addresses, key, bool(token))


def _open_control_port(rank: int, route: Route, rank_0_host: str) -> socket.socket:
    """On rank 0's machine, only rank 0 knows how other machines reach it."""
    if not route.leaves_machine:
        with suppress(Error):  # a forwarded port only looks like that machine
            return listen(Address(rank_0_host, 0))
    return listen(Address(route.host, 0), f"rank {rank}")


@contextmanager
def _understood(answer: Message, address: Address) -> Iterator[None]:
    """Around parsing an answer. Raises the error that it is, or one that says that it makes no sense."""
    try:
        if "error" in answer:
            error, text = field(answer["error"], str), field(answer["message"], str)
            if error in RANK_ERRORS:
                raise RANK_ERRORS[error](text, framing.list_of(answer["ranks"], int))
            raise Error(f"rank 0: {text}")
        yield
    except framing.MALFORMED:
        raise Error(f"rendezvous: the answer of rank 0 at {address} makes no sense") from None


def is_open(address: Address) -> bool:
    """Whether a rank 0 is waiting there."""
    try:
        connection, _ = connect(address, Deadline(1.0))
    except Error:
        return False
    connection.close()
    return True


def connect(address: Address, deadline: Deadline) -> tuple[socket.socket, str]:
    """Connect, as often as it takes for rank 0 to start. Return the connection, and the challenge in the greeting."""
    pause, problem = 0.005, "timed out"
    while not deadline.passed:
        try:
            return _connect_once(address, deadline)
        except OSError as error:
            problem = error.strerror or str(error)
        except (UnicodeError, ProtocolError):
            raise Error(f"rendezvous: {address} is not a rank 0 that speaks {PROTOCOL!r}") from None
        time.sleep(deadline.left(pause))
        pause = min(2 * pause, 0.25)
    raise CollectiveTimeoutError(f"rendezvous: no rank 0 at {address} within {deadline} ({problem})", [0])


def _connect_once(address: Address, deadline: Deadline) -> tuple[socket.socket, str]:
    with ExitStack() as on_error:
        connection = on_error.enter_context(socket.create_connection(address, deadline.left(timing.HELLO_WAIT)))
        # TCP can connect a socket to itself when nothing listens on a local port yet.
        if connection.getsockname() == connection.getpeername():
            raise ConnectionRefusedError("Connection refused")
        greeting = _receive(connection, MAX_HELLO_BYTES, deadline).message
        if greeting.get("protocol") != PROTOCOL:
            raise ProtocolError
        on_error.pop_all()
    return connection, str(greeting.get("challenge"))


def _receive(connection: socket.socket, max_bytes: int, deadline: Deadline) -> MessageReader:
    reader = MessageReader(max_bytes)
    while not deadline.passed:
        connection.settimeout(deadline.poll_interval())
        with suppress(TimeoutError):
            if reader.read(connection):
                return reader
    raise TimeoutError("timed out")
