"""Telling NCCL of memory that many calls will use."""

from typing import Any

from ..errors import ArgumentError
from .arrays.device import HOST
from .backends.nccl import memory
from .fault.flight_recorder import OpInfo
from .ops.calls import buffer_on, read_argument
from .ops.state import State
from .shutdown import Lifetime


class Registration:
    """What `Communicator.register` returns. It keeps `array` alive until it or its communicator is closed."""

    def __init__(self, state: State, lifetime: Lifetime, x: Any, symmetric: bool) -> None:
        engine = state.engine
        state.require_open("register")
        try:
            address, layout = read_argument("x", x)
            if (buffer := buffer_on("x", layout, engine.device)) is None or not buffer.nbytes:
                raise ArgumentError("x is empty or None, expected an array with elements")
            if symmetric and engine.device != HOST:
                _require_window(address, buffer.nbytes)
            engine.require_registration(symmetric)
        except ArgumentError as error:
            raise ArgumentError(f"register: {error}") from None
        self.array = x
        self.symmetric = symmetric
        self._state = state
        self._lifetime = lifetime
        self._range = address, address + buffer.nbytes
        about = OpInfo("register", buffer.size, buffer.dtype, buffer.nbytes) if symmetric else None
        with state.waiting("register", about):
            self._key: object = engine.register(x, address, buffer.nbytes, symmetric)

    def close(self) -> None:
        """Wait for the communicator's calls, and undo the registration. Closing again does nothing."""
        state = self._state
        if self.array is not None and not state.closed and state.failure is None:
            if any(graph._uses(*self._range) for graph in self._lifetime.graphs):
                raise ArgumentError("close: a graph uses this registered memory, and must be closed first")
            with state.waiting("close"):
                state.engine.deregister(self._key)
        self.array = None

    def __enter__(self) -> "Registration":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:  # or else it stays until the communicator ends, rather than wait for calls that may be stuck
            self.close()


def _require_window(address: int, nbytes: int) -> None:
    if (offset := memory.offset_in_block(address, nbytes)) is None:
        raise ArgumentError("x is in other memory, expected that of comm.empty for a symmetric window")
    if offset % memory.WINDOW_ALIGNMENT:
        raise ArgumentError(
            f"x begins {offset} bytes into its memory, expected a multiple of {memory.WINDOW_ALIGNMENT}"
        )
