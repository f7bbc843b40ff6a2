"""A message on the wire: a length, a signature and a JSON object of bounded size."""

import hmac
import json
import math
import os
import socket
from typing import Any, TypeVar

TOKEN_VARIABLE = "PYNCCL_LITE_TOKEN"
_LENGTH_BYTES = 4
_HEADER_BYTES = _LENGTH_BYTES + 32  # and the signature

Message = dict[str, Any]
Kind = TypeVar("Kind")


class ProtocolError(Exception):
    """What arrived is not a message of ours."""


# What a parser raises for a field that makes no sense.
MALFORMED = (ProtocolError, LookupError, OverflowError, TypeError, ValueError)


def field(value: object, kind: type[Kind]) -> Kind:
    """A part of a message, which must be of exactly this type: JSON's true is no number."""
    if type(value) is not kind:
        raise ProtocolError
    return value


def list_of(values: object, kind: type[Kind]) -> list[Kind]:
    if type(values) is not list or not {kind}.issuperset(map(type, values)):
        raise ProtocolError
    return values


def parse_seconds(value: Any) -> float:
    if not math.isfinite(value):
        raise ProtocolError
    return float(value)


def parse_name(value: object) -> str:
    """That of a communicator. It becomes part of a file's name."""
    if not field(value, str).isalnum():
        raise ProtocolError
    return str(value)


def job_token() -> bytes:
    return os.fsencode(os.environ.get(TOKEN_VARIABLE, ""))


def _sign(body: bytes, token: bytes, challenge: str) -> bytes:
    # The other side's random challenge is signed too, so a recorded message is useless later.
    return hmac.digest(token, challenge.encode(errors="replace") + body, "sha256")


def pack(message: Message, token: bytes = b"", challenge: str = "") -> bytes:
    return frame(encode(message), token, challenge)


def encode(message: Message) -> bytes:
    return json.dumps(message).encode()


def frame(body: bytes, token: bytes, challenge: str) -> bytes:
    return len(body).to_bytes(_LENGTH_BYTES, "big") + _sign(body, token, challenge) + body


class MessageReader:
    """Reads one message, as its bytes arrive."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._data = bytearray()
        self.message: Message = {}
        self.complete = False

    def _bytes_missing(self) -> int:
        length = int.from_bytes(self._data[:_LENGTH_BYTES], "big") if len(self._data) >= _LENGTH_BYTES else 0
        if length > self._max_bytes:
            raise ProtocolError
        return _HEADER_BYTES + length - len(self._data)

    def read(self, connection: socket.socket) -> bool:
        """Receive once, and tell whether `message` is now complete."""
        received = connection.recv(self._bytes_missing())
        if not received:
            raise ConnectionResetError("the connection was closed")
        self.feed(memoryview(received))
        return self.complete

    def feed(self, data: memoryview) -> memoryview:
        """Take this message's part of the data, and return the rest."""
        while missing := self._bytes_missing():
            if not data:
                return data
            self._data += data[:missing]
            data = data[missing:]
        try:
            message = json.loads(self._data[_HEADER_BYTES:])
        except (ValueError, RecursionError):
            raise ProtocolError from None
        self.message = field(message, dict)
        self.complete = True
        return data

    def signed_with(self, token: bytes, challenge: str) -> bool:
        signature = self._data[_LENGTH_BYTES:_HEADER_BYTES]
        return hmac.compare_digest(signature, _sign(bytes(self._data[_HEADER_BYTES:]), token, challenge))
