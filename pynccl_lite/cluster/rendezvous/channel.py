"""The control channel: a rendezvous connection that stays open, and whose end means that the peer has gone."""

import os
import socket
import threading
import weakref
from contextlib import suppress

from ... import timing
from . import framing
from .framing import Message, MessageReader, ProtocolError

_MAX_MESSAGE_BYTES = 4 << 20
_TCP_OPTIONS = {
    "TCP_NODELAY": 1,
    "TCP_KEEPIDLE": timing.KEEPALIVE_IDLE,
    "TCP_KEEPINTVL": timing.KEEPALIVE_INTERVAL,
    "TCP_KEEPCNT": timing.KEEPALIVE_PROBES,
    "TCP_USER_TIMEOUT": 1000 * timing.SILENT_PEER,
}

_to_close_on_fork: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


def close_on_fork(connection: socket.socket) -> None:
    """A child's copy, such as a DataLoader worker's, would keep the connection open after this process has died."""
    _to_close_on_fork.add(connection)


def _close_in_child() -> None:
    for connection in list(_to_close_on_fork):
        connection.close()


os.register_at_fork(after_in_child=_close_in_child)


class ControlChannel:
    """Messages between rank 0 and one rank. Any thread may send, and one thread reads."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._reader = MessageReader(_MAX_MESSAGE_BYTES)
        self._send_lock = threading.Lock()
        close_on_fork(connection)
        connection.settimeout(timing.SEND_WAIT)
        if connection.family != socket.AF_UNIX:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for name, value in _TCP_OPTIONS.items():
                with suppress(OSError):  # sandboxes lack some
                    connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

    def fileno(self) -> int:
        return self._connection.fileno()

    def send(self, kind: str, seconds: float = timing.SEND_WAIT, /, **fields: object) -> None:
        """Send {"say": kind, **fields}. It never raises: a broken channel shows when it is read."""
        data = framing.pack({"say": kind, **fields})
        with self._send_lock:
            try:
                self._connection.settimeout(seconds)
                self._connection.sendall(data)
            except OSError:
                with suppress(OSError):  # nothing could be understood after half a message
                    self._connection.shutdown(socket.SHUT_WR)

    def read(self) -> Message | None:
        """Receive once, and return a message if that completes one. Raises EOFError when there will be no more."""
        try:
            if not self._reader.read(self._connection):
                return None
        except (OSError, ProtocolError):
            raise EOFError from None
        message = self._reader.message
        self._reader = MessageReader(_MAX_MESSAGE_BYTES)
        return message

    def disconnect(self) -> None:
        """End the channel, and wake the thread that reads it. That thread then closes it."""
        with self._send_lock, suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        with self._send_lock:
            self._connection.close()
