"""The calls that exchange bytes and JSON of any length. With a timeout of their own, a rank sleeps until they begin."""

import json
import math
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ...cluster.deadline import Deadline, checked_timeout
from ...errors import ArgumentError, name_ranks
from ..arguments import checked_rank
from ..backends.base import STAGED_BYTES, Backend
from ..backends.steps import Step
from ..fault.flight_recorder import OpInfo
from .blocking import blocking_call
from .dispatch import Dispatcher

MAX_BYTES = 1 << 30  # from one rank
_LENGTH_BYTES = 8
_FIRST_BYTES = 1016  # of a broadcast go with its length, so that a short one takes a single step

# A key as `json.dumps` writes a number, True, False or None. Only a text that has one is worth a closer look.
_KEY_OF_NO_STRING = re.compile(rb'"(?:[-0-9][-+.0-9e]*|-?Infinity|NaN|true|false|null)": ')


def broadcast_bytes(dispatcher: Dispatcher, data: object, root: object, timeout: float | None) -> bytes:
    root = checked_rank("broadcast_bytes: root", root, dispatcher.backend.world_size)
    if dispatcher.backend.rank != root:
        data = b""
    if not isinstance(data, (bytes, bytearray, memoryview)):
        raise ArgumentError(f"broadcast_bytes: data is a {type(data).__name__}, expected bytes")
    return _broadcast(dispatcher, "broadcast_bytes", bytes(data), root, timeout)


def broadcast_json(dispatcher: Dispatcher, value: object, root: object, timeout: float | None) -> Any:
    root = checked_rank("broadcast_json: root", root, dispatcher.backend.world_size)
    data = _as_json("broadcast_json", value) if dispatcher.backend.rank == root else b""
    received = _broadcast(dispatcher, "broadcast_json", data, root, timeout)
    _warn_of_changed_keys("broadcast_json", value, data)
    return json.loads(received)


def all_gather_json(dispatcher: Dispatcher, value: object, timeout: float | None) -> list[Any]:
    data = _as_json("all_gather_json", value)
    with _exchange(dispatcher, OpInfo("all_gather_json"), timeout) as deadline:
        parts = dispatcher.backend.all_gather_bytes(data if len(data) <= MAX_BYTES else b"", deadline)
    if not all(parts):  # no JSON is empty
        ranks = name_ranks([rank for rank, part in enumerate(parts) if not part])
        raise ArgumentError(f"all_gather_json: the value of {ranks} is too long, expected at most {MAX_BYTES} bytes")
    _warn_of_changed_keys("all_gather_json", value, data)
    return [json.loads(part) for part in parts]


def _broadcast(dispatcher: Dispatcher, op_name: str, data: bytes, root: int, timeout: float | None) -> bytes:
    """All ranks learn the length first, so all refuse one that is too long, and they stay in step."""
    backend = dispatcher.backend
    with _exchange(dispatcher, OpInfo(op_name, root=root), timeout) as deadline:

        def broadcast(piece: bytes, nbytes: int) -> bytes:
            return backend.run_on_bytes(Step("Broadcast", nbytes, peer=root), piece, nbytes, deadline)

        first = len(data).to_bytes(_LENGTH_BYTES, "little") + data[:_FIRST_BYTES].ljust(_FIRST_BYTES)
        first = broadcast(first, len(first))
        length = int.from_bytes(first[:_LENGTH_BYTES], "little")
        if length <= MAX_BYTES:
            pieces = [first[_LENGTH_BYTES:][:length]]
            for start in range(_FIRST_BYTES, length, STAGED_BYTES):
                pieces.append(broadcast(data[start : start + STAGED_BYTES], min(STAGED_BYTES, length - start)))
            return b"".join(pieces)
    raise ArgumentError(f"{op_name}: the root, rank {root}, has {length} bytes, expected at most {MAX_BYTES}")


@contextmanager
def _exchange(dispatcher: Dispatcher, call: OpInfo, timeout: float | None) -> Iterator[Deadline]:
    """A `blocking_call` whose block, with a timeout, begins only once the ranks that it needs have come."""
    backend, faults = dispatcher.backend, dispatcher.faults
    sleeps = timeout is not None and call.root != backend.rank and backend.world_size > 1
    own_deadline = None
    if timeout is not None:
        own_deadline = faults.deadline(checked_timeout(timeout))
        if own_deadline.seconds > faults.options.timeout:
            with blocking_call(dispatcher, call.operation):
                pass  # only to synchronize, since earlier calls keep their own deadline
        if sleeps and timeout == math.inf:
            _warn_if_it_spins(backend, call.operation)
    with blocking_call(dispatcher, call.operation, call, own_deadline) as deadline:
        if backend.spins and faults.control:
            if sleeps:
                faults.control.arrive_and_sleep(call, deadline)
            else:
                faults.control.arrive()
        yield deadline


def _warn_if_it_spins(backend: Backend, op_name: str) -> None:
    if backend.spins and backend.faults.control is None:
        warnings.warn(
            f"{op_name}: from a bare id or with watch=False, the wait keeps a kernel running, and may outlast a rank "
            "that has died; to wait asleep, use connect or init with watch=True",
            RuntimeWarning,
            stacklevel=1,
        )


def _as_json(op_name: str, value: object) -> bytes:
    try:
        return json.dumps(value).encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise ArgumentError(f"{op_name}: the value cannot be written as JSON: {error}") from None


def _warn_of_changed_keys(op_name: str, value: object, data: bytes) -> None:
    """After the exchange: a program that makes warnings into errors would else leave its peers waiting."""
    if b"{" not in data or not _KEY_OF_NO_STRING.search(data):
        return
    unseen = [value]
    while unseen:
        each = unseen.pop()
        if isinstance(each, (list, tuple)):
            unseen += each
        elif isinstance(each, dict):
            unseen += each.values()
            if changed := [key for key in each if not isinstance(key, str)]:
                # Without the key itself, or Python would show and remember a warning for each.
                kind = type(changed[0]).__name__
                text = f"{op_name}: JSON turns a dict's {kind} keys into strings; to keep them, send list(d.items())"
                warnings.warn(text, RuntimeWarning, stacklevel=4)  # at the user's call
                return
