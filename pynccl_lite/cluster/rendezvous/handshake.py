"""How ranks meet: each sends rank 0 a card about itself, and rank 0 sends all of them one decision.

rank 0 -> rank r   {"protocol", "challenge"}
rank r -> rank 0   {"rank", "world_size", "card", "patience", "challenge"}, signed
rank 0 -> rank r   {"decision", "name", "home"} or {"error", "message", "ranks"}, signed; or {"refused"}

The connections stay open afterwards, and belong to the caller.
"""

import errno
import ipaddress
import os
import resource
import selectors
import socket
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...errors import RANK_ERRORS, CollectiveTimeoutError, Error, MismatchError, PeerLostError, name_ranks
from ..address import LOOPBACK, Address
from ..deadline import Deadline
from . import framing

Card = dict[str, str]
Decide = Callable[[list[Card]], framing.Message]

PROTOCOL = "pynccl_lite rendezvous 1"
_HELLO: dict[str, type[Any]] = {"rank": int, "world_size": int, "card": dict, "patience": float, "challenge": str}
_HELLO_BYTES = 16 << 10
_DECISION_BYTES = 1 << 20
_HELLO_SECONDS = 10.0
_GRACE_SECONDS = 2.0


class Meeting(NamedTuple):
    decision: framing.Message
    name: str  # random, and the same on all ranks
    connections: dict[int, socket.socket]  # by the rank at the other end
    host: str  # where the other ranks could reach this one
    key: bytes

    def close(self) -> None:
        for connection in self.connections.values():
            connection.close()


def meet(
    venue: socket.socket | Address | None, rank: int, world_size: int, card: Card, decide: Decide, key: bytes,
    deadline: Deadline,
) -> Meeting:  # fmt: skip
    """Return what `decide` returns on rank 0, or raise what it raises. A lone rank needs no venue."""
    if venue is None or world_size == 1:
        return Meeting(decide([card]), os.urandom(4).hex(), {}, LOOPBACK, key)
    if isinstance(venue, Address):
        return _join(venue, rank, world_size, card, key, deadline)
    lobby = _Lobby(venue, world_size, key, deadline)
    try:
        decision, name, home = decide([card, *lobby.collect()]), os.urandom(4).hex(), lobby.home()
        lobby.tell({"decision": decision, "name": name, "home": home})
        return Meeting(decision, name, lobby.release(), home, key)
    except Error as error:
        lobby.tell({"error": type(error).__name__, "message": str(error), "ranks": getattr(error, "ranks", [])})
        raise
    finally:
        lobby.close()


def _join(address: Address, rank: int, world_size: int, card: Card, key: bytes, deadline: Deadline) -> Meeting:
    challenge = os.urandom(16).hex()
    connection, their_challenge = _reach(address, deadline)
    hello = {"rank": rank, "world_size": world_size, "card": card, "challenge": challenge}
    with ExitStack() as on_error:
        on_error.enter_context(connection)
        try:
            own = connection.getsockname()[0]
            connection.sendall(framing.pack({**hello, "patience": deadline.left(1e9)}, key, their_challenge))
            # Rank 0 gives up when our time ends. Wait a little longer, to hear from it who was missing.
            longer = Deadline(deadline.left(1e9) + _GRACE_SECONDS, deadline.alarm)
            answer = _receive(connection, _DECISION_BYTES, longer)
        except TimeoutError:
            raise CollectiveTimeoutError(f"rendezvous: rank 0 did not answer within {deadline}", [0]) from None
        except (OSError, framing.ProtocolError):
            raise PeerLostError(f"rendezvous: rank 0 at {address} left before all ranks met", [0]) from None
        if not answer.signed_with(key, challenge):
            raise Error(f"rendezvous: {framing.TOKEN_VARIABLE} differs between rank {rank} and rank 0 at {address}")
        decision, name, home = _read_answer(answer.message, address)
        on_error.pop_all()
    return Meeting(decision, name, {0: connection}, home if _is_loopback(own) else own, key)


def _read_answer(message: framing.Message, address: Address) -> tuple[framing.Message, str, str]:
    with suppress(framing.ProtocolError, ValueError):
        match message:
            case {"error": str(error), "message": str(text), "ranks": ranks}:
                kind = RANK_ERRORS.get(error)
                raise kind(text, framing.list_of(ranks, int)) if kind else Error(f"rank 0: {text}")
            case {"decision": dict(decision), "name": str(name), "home": str(home)} if name.isalnum():
                ipaddress.ip_address(home)
                return decision, name, home
    raise Error(f"rendezvous: the answer of rank 0 at {address} makes no sense")


def is_open(address: Address) -> bool:
    """Whether a rank 0 is waiting there."""
    with suppress(Error):
        _reach(address, Deadline(1.0))[0].close()
        return True
    return False


def _reach(address: Address, deadline: Deadline) -> tuple[socket.socket, str]:
    """Connect, as often as it takes for rank 0 to start, and return the connection and its challenge."""
    pause, problem = 0.005, "timed out"
    while not deadline.passed:
        connection = None
        try:
            connection = socket.create_connection(address, deadline.left(_HELLO_SECONDS))
            # TCP can connect a socket to itself when nothing listens on a local port yet.
            if connection.getsockname() == connection.getpeername():
                raise ConnectionRefusedError("Connection refused")
            greeting = _receive(connection, _HELLO_BYTES, deadline).message
            if greeting.get("protocol") != PROTOCOL:
                raise framing.ProtocolError
            return connection, str(greeting.get("challenge"))
        except (OSError, UnicodeError, framing.ProtocolError) as error:
            if connection:
                connection.close()
            if not isinstance(error, OSError):
                raise Error(f"rendezvous: {address} is not a rank 0 that speaks {PROTOCOL!r}") from None
            problem = error.strerror or str(error)
        time.sleep(deadline.left(pause))
        pause = min(2 * pause, 0.25)
    raise CollectiveTimeoutError(f"rendezvous: no rank 0 at {address} within {deadline} ({problem})", [0])


def _receive(connection: socket.socket, limit: int, deadline: Deadline) -> framing.Incoming:
    incoming = framing.Incoming(limit)
    while not deadline.passed:
        connection.settimeout(deadline.nap())
        with suppress(TimeoutError):
            if incoming.read(connection):
                return incoming
    raise TimeoutError("timed out")


@dataclass(eq=False)
class _Guest:
    connection: socket.socket
    challenge: str = field(default_factory=lambda: os.urandom(16).hex())
    hello: framing.Incoming = field(default_factory=lambda: framing.Incoming(_HELLO_BYTES))
    deadline: Deadline = field(default_factory=lambda: Deadline(_HELLO_SECONDS))


class _Lobby:
    """Rank 0's side. It never blocks on one connection, so a stranger can delay nobody."""

    def __init__(self, listener: socket.socket, world_size: int, key: bytes, deadline: Deadline) -> None:
        self._listener = listener
        self._world_size = world_size
        self._deadline = deadline
        self._key = key
        self._strangers: dict[socket.socket, _Guest] = {}  # oldest first
        self._members: list[_Guest] = []
        self._cards: dict[int, Card] = {}
        self._conflict: Error | None = None
        _allow_open_files(world_size + 1024)
        self._selector = selectors.DefaultSelector()
        listener.setblocking(False)
        self._selector.register(listener, selectors.EVENT_READ)

    def collect(self) -> list[Card]:
        """The cards of ranks 1 and up."""
        while len(self._members) < self._world_size - 1 and not self._deadline.passed:
            for key, _ in self._selector.select(self._deadline.nap(1)):
                if key.data is None:
                    self._accept()
                elif key.fileobj in self._strangers:
                    self._hear(key.data)
                elif key.data.connection.fileno() >= 0:
                    rank = key.data.hello.message["rank"]
                    self._selector.unregister(key.fileobj)
                    self._fail(PeerLostError(f"rendezvous: rank {rank} left before all ranks met", [rank]))
            while self._strangers and (oldest := next(iter(self._strangers.values()))).deadline.passed:
                self._drop(oldest)
        if self._conflict:
            raise self._conflict
        if absent := [rank for rank in range(1, self._world_size) if rank not in self._cards]:
            raise CollectiveTimeoutError(
                f"rendezvous: {name_ranks(absent)} of {self._world_size} did not arrive within {self._deadline}", absent
            )
        return [self._cards[rank] for rank in range(1, self._world_size)]

    def tell(self, message: framing.Message) -> None:
        # Stop listening first: a rank that hears this may at once look for the next meeting on this port.
        self._listener.close()
        for guest in self._members:
            with suppress(OSError):  # a rank that has gone is missed by the engine's own set-up
                guest.connection.settimeout(_GRACE_SECONDS)
                guest.connection.sendall(framing.pack(message, self._key, guest.hello.message["challenge"]))

    def home(self) -> str:
        """This machine's address, as ranks on other machines know it if there are any."""
        return str(min((guest.connection.getsockname()[0] for guest in self._members), key=_is_loopback))

    def release(self) -> dict[int, socket.socket]:
        """Hand over the members' connections, by rank."""
        members, self._members = self._members, []
        return {guest.hello.message["rank"]: guest.connection for guest in members}

    def close(self) -> None:
        self._selector.close()
        self._listener.close()
        for guest in (*self._members, *self._strangers.values()):
            guest.connection.close()

    def _accept(self) -> None:
        try:
            guest = _Guest(self._listener.accept()[0])
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                if not self._strangers:
                    raise Error(f"rendezvous: too many open files for {self._world_size} ranks") from None
                self._drop(next(iter(self._strangers.values())))
            return
        guest.connection.setblocking(False)
        self._strangers[guest.connection] = guest
        self._selector.register(guest.connection, selectors.EVENT_READ, guest)
        with suppress(OSError):  # a broken connection is dropped when it is read
            guest.connection.send(framing.pack({"protocol": PROTOCOL, "challenge": guest.challenge}))

    def _hear(self, guest: _Guest) -> None:
        try:
            if not guest.hello.read(guest.connection):
                return
            if not guest.hello.signed_with(self._key, guest.challenge):
                # Not signed with the token, which would hand a stranger something to guess it from.
                guest.connection.send(framing.pack({"refused": True}))
                raise framing.ProtocolError
            hello = {key: framing.field(guest.hello.message.get(key), kind) for key, kind in _HELLO.items()}
            framing.list_of(list(hello["card"].values()), str)
            if not 0 < hello["rank"] < hello["world_size"]:
                raise framing.ProtocolError
            self._admit(guest, hello["rank"], hello["world_size"], hello["card"], hello["patience"])
        except BlockingIOError:
            pass
        except (OSError, framing.ProtocolError):
            self._drop(guest)

    def _admit(self, guest: _Guest, rank: int, world_size: int, card: Card, patience: float) -> None:
        self._members.append(self._strangers.pop(guest.connection))
        self._end_within(patience)
        if world_size != self._world_size:
            problem = f"rank {rank} has world size {world_size}, rank 0 has {self._world_size}"
            self._fail(MismatchError(f"rendezvous: {problem}", [rank]))
        elif rank in self._cards:
            self._fail(MismatchError(f"rendezvous: two processes claim rank {rank}", [rank]))
        self._cards[rank] = card

    def _fail(self, conflict: Error) -> None:
        """Stay open a moment longer, so that ranks on their way hear the reason too."""
        self._conflict = self._conflict or conflict
        self._end_within(_GRACE_SECONDS)

    def _end_within(self, seconds: float) -> None:
        if seconds < self._deadline.left(1e9):
            self._deadline = Deadline(seconds, self._deadline.alarm)

    def _drop(self, guest: _Guest) -> None:
        del self._strangers[guest.connection]
        self._selector.unregister(guest.connection)
        guest.connection.close()


def _is_loopback(host: str) -> bool:
    return ipaddress.ip_address(host).is_loopback


def _allow_open_files(count: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft != resource.RLIM_INFINITY and soft < count:
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (count if hard == resource.RLIM_INFINITY else min(count, hard), hard)
        )
