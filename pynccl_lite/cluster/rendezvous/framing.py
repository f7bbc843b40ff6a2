"""Rendezvous messages: a length, a signature and a JSON object of bounded size."""

import hmac
import json
import os
import socket
from typing import Any, TypeVar

TOKEN_VARIABLE = "PYNCCL_LITE_TOKEN"
_LENGTH = 4
_SIGNATURE = 32

Message = dict[str, Any]
Kind = TypeVar("Kind")


class ProtocolError(Exception):
    """What arrived is not a message of ours."""


def field(value: object, kind: type[Kind]) -> Kind:
    """A part of a message, which must be of exactly this type: JSON's true is no number."""
    if type(value) is not kind:
        raise ProtocolError
    return value


def list_of(values: object, kind: type[Kind]) -> list[Kind]:
    if type(values) is not list or not {kind}.issuperset(map(type, values)):
        raise ProtocolError
    return values


def token() -> bytes:
    return os.fsencode(os.environ.get(TOKEN_VARIABLE, ""))


def _sign(body: bytes, key: bytes, challenge: str) -> bytes:
    # The other side's random challenge is signed too, so a recorded message is useless later.
    return hmac.digest(key, challenge.encode(errors="replace") + body, "sha256")


def pack(message: Message, key: bytes = b"", challenge: str = "") -> bytes:
    body = json.dumps(message).encode()
    return len(body).to_bytes(_LENGTH, "big") + _sign(body, key, challenge) + body


class Incoming:
    """One message, gathered as its bytes arrive."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._data = bytearray()
        self.message: Message = {}

    def _missing(self) -> int:
        length = int.from_bytes(self._data[:_LENGTH], "big") if len(self._data) >= _LENGTH else 0
        if length > self._limit:
            raise ProtocolError
        return _LENGTH + _SIGNATURE + length - len(self._data)

    def read(self, connection: socket.socket) -> bool:
        """Receive once, and tell whether `message` is now complete."""
        received = connection.recv(self._missing())
        if not received:
            raise ConnectionResetError("the connection was closed")
        self._data += received
        if self._missing():
            return False
        try:
            message = json.loads(self._data[_LENGTH + _SIGNATURE :])
        except (ValueError, RecursionError):
            raise ProtocolError from None
        if not isinstance(message, dict):
            raise ProtocolError
        self.message = message
        return True

    def signed_with(self, key: bytes, challenge: str) -> bool:
        signature, body = self._data[_LENGTH : _LENGTH + _SIGNATURE], self._data[_LENGTH + _SIGNATURE :]
        return hmac.compare_digest(signature, _sign(bytes(body), key, challenge))
