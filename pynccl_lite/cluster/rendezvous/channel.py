"""A connection between two ranks that outlasts their rendezvous, and whose end means that the other has gone."""

import os
import socket
import threading
import weakref
from contextlib import suppress

from . import framing

_MESSAGE_BYTES = 4 << 20
_SEND_SECONDS = 1.0
# A machine that loses power closes nothing. With these the kernel gives it up after 30 s of silence.
_TCP_OPTIONS = {"TCP_NODELAY": 1, "TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 4, "TCP_USER_TIMEOUT": 30_000}

_private: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


def close_on_fork(connection: socket.socket) -> None:
    """A child's copy, such as a DataLoader worker's, would keep the connection open after this process has died."""
    _private.add(connection)


def _close_private() -> None:
    for connection in list(_private):
        connection.close()


os.register_at_fork(after_in_child=_close_private)


class Line:
    """Any thread may send. One reads."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._incoming = framing.Incoming(_MESSAGE_BYTES)
        self._sending = threading.Lock()
        close_on_fork(connection)
        connection.settimeout(_SEND_SECONDS)
        if connection.family != socket.AF_UNIX:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for name, value in _TCP_OPTIONS.items():
                with suppress(OSError):  # sandboxes lack some
                    connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

    def fileno(self) -> int:
        return self._connection.fileno()

    def send(self, say: str, seconds: float = _SEND_SECONDS, /, **message: object) -> None:
        """It never raises: a broken line shows when it is read."""
        data = framing.pack({"say": say, **message})
        with self._sending:
            try:
                self._connection.settimeout(seconds)
                self._connection.sendall(data)
            except OSError:
                with suppress(OSError):  # nothing could be understood after half a message
                    self._connection.shutdown(socket.SHUT_WR)

    def read(self) -> framing.Message | None:
        """Receive once, and return a message if that completes one. Raises EOFError when there will be no more."""
        try:
            if not self._incoming.read(self._connection):
                return None
        except (OSError, framing.ProtocolError):
            raise EOFError from None
        message, self._incoming = self._incoming.message, framing.Incoming(_MESSAGE_BYTES)
        return message

    def hang_up(self) -> None:
        """End the line, and wake the thread that reads it."""
        with self._sending, suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        with self._sending:
            self._connection.close()
