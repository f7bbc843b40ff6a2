"""A control channel: a connection between two ranks that never blocks, and whose end means that the peer is lost."""

import ctypes
import errno
import os
import socket
import weakref
from collections.abc import Iterator
from contextlib import suppress

from ... import timing
from .framing import MessageReader, ProtocolError
from .protocol import MAX_HELLO_BYTES, MAX_MESSAGE_BYTES

_CHUNK_BYTES = 64 << 10
_TCP_OPTIONS = {
    "TCP_NODELAY": 1,
    "TCP_KEEPIDLE": timing.KEEPALIVE_IDLE,
    "TCP_KEEPINTVL": timing.KEEPALIVE_INTERVAL,
    "TCP_KEEPCNT": timing.KEEPALIVE_PROBES,
    "TCP_USER_TIMEOUT": 1000 * timing.SILENT_PEER,
}

# These keep the GIL. A socket's own methods give it up, and while the program runs Python it takes 5 ms to get back:
# ten seconds for a question to a thousand ranks.
_libc = ctypes.PyDLL(None, use_errno=True)
for _function in (_libc.send, _libc.recv):
    _function.argtypes = ctypes.c_int, ctypes.c_char_p, ctypes.c_size_t, ctypes.c_int
    _function.restype = ctypes.c_ssize_t

_to_close_on_fork: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


def close_on_fork(connection: socket.socket) -> None:
    """A child's copy, such as a DataLoader worker's, would keep the connection open after this process has died."""
    _to_close_on_fork.add(connection)


def _close_in_child() -> None:
    for connection in list(_to_close_on_fork):
        connection.close()


os.register_at_fork(after_in_child=_close_in_child)


def receive_buffer() -> "ctypes.Array[ctypes.c_char]":
    """For `ControlChannel.read`. One serves all channels of a thread."""
    return ctypes.create_string_buffer(_CHUNK_BYTES)


class ControlChannel:
    """A connection with its buffers. Its router locks it."""

    def __init__(self, connection: socket.socket, peer: str | None, *, trusted: bool) -> None:
        self.connection = connection
        self.peer = peer  # its address; None for one that has connected to us, until its hello
        self.trusted = trusted  # whether the peer has shown that it has the job's key
        self.nonce = ""  # of our hello, if we have connected to it
        self.connecting = False
        self.outgoing = bytearray()
        self.ended = False  # whether nothing more will arrive
        self.garbled = False  # whether that is because what arrived was no message
        self._reader: MessageReader | None = None
        close_on_fork(connection)
        connection.setblocking(False)
        if connection.family != socket.AF_UNIX:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for name, value in _TCP_OPTIONS.items():
                with suppress(OSError):  # sandboxes lack some
                    connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

    def flush(self) -> None:
        """Send as much of `outgoing` as there is room for. A broken connection shows when it is read."""
        while self.outgoing and not self.connecting:
            chunk = bytes(self.outgoing[:_CHUNK_BYTES])
            sent = _libc.send(self.connection.fileno(), chunk, len(chunk), socket.MSG_NOSIGNAL)
            if sent >= 0:
                del self.outgoing[:sent]
            elif ctypes.get_errno() == errno.EAGAIN:
                return
            else:
                self.outgoing.clear()

    def read(self, buffer: "ctypes.Array[ctypes.c_char]") -> Iterator[MessageReader]:
        """The messages that have arrived. It sets `ended` at the end of the connection, or at bytes that are none."""
        count = len(buffer)
        while count == len(buffer):
            count = _libc.recv(self.connection.fileno(), buffer, len(buffer), 0)
            if count <= 0:
                self.ended = count == 0 or ctypes.get_errno() != errno.EAGAIN
                return
            data = memoryview(buffer).cast("B")[:count]
            while data and not self.ended:
                reader = self._reader = self._reader or MessageReader(
                    MAX_MESSAGE_BYTES if self.trusted else MAX_HELLO_BYTES
                )
                try:
                    data = reader.feed(data)
                except ProtocolError:
                    self.ended = self.garbled = True
                if reader.complete:
                    self._reader = None
                    yield reader
            if self.ended:
                return
