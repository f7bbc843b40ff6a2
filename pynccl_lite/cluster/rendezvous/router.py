"""A rank's control port, its channels to other ranks, and the one thread that serves them for all its communicators.

A rank is known by the address of its control port. A channel to it is opened when it is first needed:

hello      to the port    {"protocol", "from": the sender's address, "nonce"}, signed for that port's address
welcome    from the port  {"protocol"}, signed for that nonce; or {"refused": "protocol" or "key"}
messages   either way     {"to": a topic, "from": a topic, "say": a kind, ...}

Messages follow the hello at once, so they wait in the kernel for a rank that is stopped.
"""

import errno
import heapq
import itertools
import logging
import os
import select
import socket
import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from enum import Enum
from typing import NamedTuple, Protocol, TypeVar

from ... import timing
from ...errors import Error
from .. import clock, open_files
from ..address import address_of, parse_ip_address
from ..deadline import Deadline
from . import framing
from .channel import ControlChannel, close_on_fork, receive_buffer
from .framing import Message, MessageReader
from .protocol import PROTOCOL

UNKNOWN = "unknown"  # the kind of the answer to a message whose topic has no subscriber

_MAX_STRANGERS = 64  # connections that may take longer than HELLO_WAIT to say hello: a rank may stall in between

Made = TypeVar("Made")

log = logging.getLogger("pynccl_lite")


class Loss(Enum):
    """How a peer was lost. All but the first prove that it is no longer there."""

    BROKEN = "the connection ended"  # it may have exited, or only be cut off
    REFUSED = "nothing listens there"
    OTHER_KEY = f"it has another {framing.TOKEN_VARIABLE}, or none"
    OTHER_PROTOCOL = f"it does not speak {PROTOCOL!r}"


class Subscriber(Protocol):
    """What takes the messages of a topic. Both methods run on the router's thread, and must not block."""

    def on_message(self, peer: str, message: Message) -> None: ...

    def on_lost(self, peer: str, loss: Loss) -> None: ...


class Subscription(NamedTuple):
    """One end of a conversation: the topic that it hears, and the one that it sends to."""

    router: "Router"
    topic: str
    peer_topic: str

    def send(self, peers: Iterable[str], kind: str, /, **fields: object) -> None:
        """Any thread may. It never blocks or raises: a peer that cannot be reached is reported as lost."""
        self.router.send(peers, {"to": self.peer_topic, "from": self.topic, "say": kind, **fields})

    def close(self) -> None:
        self.router.unsubscribe(self.topic)


class Router:
    """Hands each message to its topic's subscriber. It closes, with its port, when the last of those has gone.

    `connections` are those of the rendezvous, by their peers' addresses. Only a peer that has `key` gets another.
    """

    def __init__(self, listener: socket.socket, key: bytes, connections: Mapping[str, socket.socket]) -> None:
        self.address = str(address_of(listener))
        self._listener = listener
        self._key = key
        self._lock = threading.RLock()  # never held while a subscriber runs
        self._subscribers: dict[str, Subscriber] = {}
        self._channels: dict[int, ControlChannel] = {}  # by descriptor
        # Two ranks may connect to each other at once. Each sends on its first channel, and reads all.
        self._by_peer: dict[str, list[ControlChannel]] = {}
        self._strangers: dict[ControlChannel, Deadline] = {}  # oldest first
        self._nonces: set[str] = set()  # so that a recorded hello is useless
        self._timers: list[tuple[float, int, Callable[[], None]]] = []
        self._timer_numbers = itertools.count()
        self._buffer = receive_buffer()
        self._closed = False
        self._poll = select.epoll()
        self._thread = threading.Thread(target=self._serve, name="pynccl_lite control", daemon=True)
        close_on_fork(listener)
        listener.setblocking(False)
        self._poll.register(listener, select.EPOLLIN)
        for peer, connection in [*connections.items(), *((self.address, end) for end in socket.socketpair())]:
            self._add(ControlChannel(connection, peer, trusted=True))

    def start(self) -> None:
        """After the first subscriptions, which would otherwise miss messages."""
        self._thread.start()

    # For any thread

    def subscribe(self, topic: str, peer_topic: str, subscriber: Subscriber) -> Subscription:
        """It takes the place of the topic's earlier subscriber, if there is one."""
        with self._lock:
            self._subscribers[topic] = subscriber
        return Subscription(self, topic, peer_topic)

    def unsubscribe(self, topic: str) -> None:
        with self._lock:
            if self._subscribers.pop(topic, None) is None or self._subscribers:
                return
            self._wake()
        if threading.current_thread() is not self._thread and self._thread.is_alive():
            self._thread.join(timing.GOODBYE_WAIT)

    def send(self, peers: Iterable[str], message: Message) -> None:
        data = framing.pack(message)
        for peer in peers:
            with self._lock:
                if not self._closed and (channel := self._channel_to(peer)):
                    self._write(channel, data)

    def call_later(self, seconds: float, function: Callable[[], None]) -> None:
        """On the router's thread, once it has read all that had arrived by then: its own delay makes no peer silent."""
        with self._lock:
            heapq.heappush(self._timers, (clock.now() + seconds, next(self._timer_numbers), function))
            if threading.current_thread() is not self._thread:
                self._wake()

    def _wake(self) -> None:
        self.send([self.address], {"say": UNKNOWN})

    # Channels, under the lock

    def _add(self, channel: ControlChannel) -> None:
        self._channels[channel.connection.fileno()] = channel
        self._poll.register(channel.connection, select.EPOLLIN)
        if channel.peer is not None:
            self._by_peer.setdefault(channel.peer, []).append(channel)

    def _write(self, channel: ControlChannel, data: bytes) -> None:
        was_waiting = bool(channel.outgoing)
        channel.outgoing += data
        channel.flush()
        if bool(channel.outgoing) != was_waiting:
            self._poll.modify(channel.connection, select.EPOLLIN | (select.EPOLLOUT if channel.outgoing else 0))

    def _channel_to(self, peer: str) -> ControlChannel | None:
        if peer in self._by_peer:
            return self._by_peer[peer][0]
        try:
            address = parse_ip_address(peer)
            connection = _with_room_for_a_file(lambda: socket.socket(address.family))
        except (OSError, ValueError):
            self.call_later(0, lambda: self._report_loss(peer, Loss.BROKEN))
            return None
        channel = ControlChannel(connection, peer, trusted=False)
        if (error := connection.connect_ex(address)) not in (0, errno.EINPROGRESS):
            connection.close()
            self.call_later(0, lambda: self._report_loss(peer, _loss_from(error)))
            return None
        channel.connecting, channel.nonce = True, os.urandom(16).hex()
        self._add(channel)
        hello = {"protocol": PROTOCOL, "from": self.address, "nonce": channel.nonce}
        self._write(channel, framing.pack(hello, self._key, peer))
        return channel

    # Its own thread

    def _serve(self) -> None:
        try:
            while self._subscribers:
                began = clock.now()
                with self._lock:
                    wait = max(0, self._timers[0][0] - began) if self._timers else None
                for descriptor, events in self._poll.poll(wait, len(self._channels) + 1):
                    if descriptor == self._listener.fileno():
                        self._accept()
                    elif channel := self._channels.get(descriptor):
                        self._serve_channel(channel, events)
                while function := self._next_timer(began):
                    _guarded(function)
        finally:
            with self._lock:
                self._closed = True
                self._timers.clear()
                self._listener.close()
                for channel in self._channels.values():
                    channel.connection.close()
                self._poll.close()

    def _next_timer(self, due: float) -> Callable[[], None] | None:
        with self._lock:
            return heapq.heappop(self._timers)[-1] if self._timers and self._timers[0][0] <= due else None

    def _accept(self) -> None:
        while True:
            try:
                connection, _ = _with_room_for_a_file(self._listener.accept)
            except BlockingIOError:
                return
            except OSError:  # no file is left, and the listener would stay readable
                self._poll.modify(self._listener, 0)
                self.call_later(timing.PING_INTERVAL, lambda: self._poll.modify(self._listener, select.EPOLLIN))
                return
            channel = ControlChannel(connection, None, trusted=False)
            with self._lock:
                self._add(channel)
            self._strangers[channel] = Deadline(timing.HELLO_WAIT)
            self._serve_channel(channel, select.EPOLLIN)
            while len(self._strangers) > _MAX_STRANGERS:
                oldest, deadline = next(iter(self._strangers.items()))
                if not deadline.passed:
                    break
                self._drop(oldest, Loss.BROKEN)

    def _serve_channel(self, channel: ControlChannel, events: int) -> None:
        if channel.connecting:
            if error := channel.connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                self._drop(channel, _loss_from(error))
                return
            channel.connecting = False
        if events & select.EPOLLOUT:
            with self._lock:
                self._write(channel, b"")
        loss = Loss.BROKEN
        for reader in channel.read(self._buffer):
            if channel.trusted:
                assert channel.peer
                self._deliver(channel.peer, reader.message)
                continue
            check = self._check_welcome if channel.peer else self._admit
            if refusal := check(channel, reader):
                channel.ended, loss = True, refusal
            else:
                channel.trusted = True
        if channel.ended:
            self._drop(channel, Loss.OTHER_PROTOCOL if channel.garbled and not channel.trusted else loss)

    def _admit(self, channel: ControlChannel, reader: MessageReader) -> Loss | None:
        """Answer a hello. Returns why it was refused, if it was."""
        hello = reader.message
        peer, nonce = hello.get("from"), str(hello.get("nonce"))
        with self._lock:
            if hello.get("protocol") != PROTOCOL or not _is_address(peer):
                self._write(channel, framing.pack({"refused": "protocol"}))
                return Loss.OTHER_PROTOCOL
            if not reader.signed_with(self._key, self.address) or nonce in self._nonces:
                self._write(channel, framing.pack({"refused": "key"}))
                return Loss.OTHER_KEY
            self._nonces.add(nonce)
            del self._strangers[channel]
            channel.peer = str(peer)
            self._by_peer.setdefault(channel.peer, []).append(channel)
            self._write(channel, framing.pack({"protocol": PROTOCOL}, self._key, nonce))
        return None

    def _check_welcome(self, channel: ControlChannel, reader: MessageReader) -> Loss | None:
        if reader.message.get("protocol") == PROTOCOL and reader.signed_with(self._key, channel.nonce):
            return None
        return Loss.OTHER_KEY if reader.message.get("refused") == "key" else Loss.OTHER_PROTOCOL

    def _deliver(self, peer: str, message: Message) -> None:
        if subscriber := self._subscribers.get(str(message.get("to"))):
            _guarded(subscriber.on_message, peer, message)
        elif message.get("say") != UNKNOWN:
            self.send([peer], {"to": message.get("from"), "say": UNKNOWN})

    def _drop(self, channel: ControlChannel, loss: Loss) -> None:
        with self._lock:
            self._strangers.pop(channel, None)
            del self._channels[channel.connection.fileno()]
            self._poll.unregister(channel.connection)
            channel.connection.close()
            if channel.peer is None:
                return
            others = self._by_peer[channel.peer]
            others.remove(channel)
            for other in others:  # messages may be lost, so end these too; but what is on its way is still read
                with suppress(OSError):
                    other.connection.shutdown(socket.SHUT_WR)
            if others:
                return
            del self._by_peer[channel.peer]
        self._report_loss(channel.peer, loss)

    def _report_loss(self, peer: str, loss: Loss) -> None:
        for subscriber in list(self._subscribers.values()):
            _guarded(subscriber.on_lost, peer, loss)


def _loss_from(error: int) -> Loss:
    return Loss.REFUSED if error == errno.ECONNREFUSED else Loss.BROKEN


def _is_address(value: object) -> bool:
    try:
        parse_ip_address(value)
    except ValueError:
        return False
    return True


def _with_room_for_a_file(make: Callable[[], Made]) -> Made:
    try:
        return make()
    except OSError as error:
        if error.errno != errno.EMFILE:
            raise
    try:
        open_files.reserve(1, "a control channel")
    except Error as error:
        log.error("pynccl_lite: %s", error)
    return make()


def _guarded(function: Callable[..., None], *arguments: object) -> None:
    """One subscriber's fault must not silence this rank on all its communicators."""
    try:
        function(*arguments)
    except Exception:
        log.exception("pynccl_lite: the control thread could not handle an event")
