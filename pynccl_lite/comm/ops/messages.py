"""The calls that exchange bytes and JSON of any length. With a timeout of their own, a rank sleeps until they begin."""

import json
import math
import re
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ...cluster.deadline import Deadline, checked_timeout
from ...errors import ArgumentError, MismatchError, name_ranks
from ..arguments import checked_rank
from ..backends.base import STAGED_BYTES, Backend
from ..backends.steps import Step
from ..fault.flight_recorder import OpInfo
from .blocking import blocking_call
from .dispatch import Dispatcher

MAX_BYTES = 1 << 30  # from one rank
_FIRST_BYTES = 1015  # of a broadcast go with its length, so that a short one takes a single step
_FIRST_PIECE = struct.Struct(f"<Q?{_FIRST_BYTES}s")  # the length, whether it is JSON, and those bytes

# A key as `json.dumps` writes a number, True, False or None. Only a text that has one is worth a closer look.
_NON_STRING_KEY = re.compile(rb'"(?:[-0-9][-+.0-9e]*|-?Infinity|NaN|true|false|null)": ')


def broadcast_bytes(dispatcher: Dispatcher, data: object, root: object, timeout: float | None) -> bytes:
    root = checked_rank("broadcast_bytes: root", root, dispatcher.backend.world_size)
    if dispatcher.backend.rank != root:
        data = b""
    if not isinstance(data, (bytes, bytearray, memoryview)):
        raise ArgumentError(f"broadcast_bytes: data is a {type(data).__name__}, expected bytes")
    call = OpInfo("broadcast_bytes", root=root)
    return _broadcast(dispatcher, call, data, _own_timeout(dispatcher.backend, call, timeout))


def broadcast_json(dispatcher: Dispatcher, value: object, root: object, timeout: float | None) -> Any:
    root = checked_rank("broadcast_json: root", root, dispatcher.backend.world_size)
    data = _as_json("broadcast_json", value) if dispatcher.backend.rank == root else b""
    call = OpInfo("broadcast_json", root=root)
    received = _broadcast(dispatcher, call, data, _own_timeout(dispatcher.backend, call, timeout))
    _warn_of_changed_keys("broadcast_json", value, data)
    return json.loads(received)


def all_gather_json(dispatcher: Dispatcher, value: object, timeout: float | None) -> list[Any]:
    data, call = _as_json("all_gather_json", value), OpInfo("all_gather_json")
    with _exchange(dispatcher, call, _own_timeout(dispatcher.backend, call, timeout)) as deadline:
        parts = dispatcher.backend.all_gather_bytes(data if len(data) <= MAX_BYTES else b"", deadline)
    if not all(parts):  # no JSON is empty
        ranks = name_ranks([rank for rank, part in enumerate(parts) if not part])
        raise ArgumentError(f"all_gather_json: the value of {ranks} is too long, expected at most {MAX_BYTES} bytes")
    _warn_of_changed_keys("all_gather_json", value, data)
    return [json.loads(part) for part in parts]


def _broadcast(
    dispatcher: Dispatcher, call: OpInfo, data: bytes | bytearray | memoryview, timeout: float | None
) -> bytes:
    """All ranks learn the length first, so all refuse one that is too long, and they stay in step."""
    backend, op_name, root = dispatcher.backend, call.operation, call.root
    assert root is not None
    length = memoryview(data).nbytes
    data = bytes(data) if length <= MAX_BYTES else b""

    def broadcast(piece: bytes, nbytes: int, deadline: Deadline) -> bytes:
        return backend.run_on_bytes(Step("Broadcast", nbytes, peer=root), piece, nbytes, deadline)

    with _exchange(dispatcher, call, timeout) as deadline:
        first = _FIRST_PIECE.pack(length, op_name == "broadcast_json", data[:_FIRST_BYTES])
        length, is_json, beginning = _FIRST_PIECE.unpack(broadcast(first, len(first), deadline))
        if (roots_call := "broadcast_json" if is_json else "broadcast_bytes") != op_name:
            raise MismatchError(f"this rank is in {op_name}, but its root, rank {root}, is in {roots_call}", [root])
        if length <= MAX_BYTES:
            deadline, pieces = backend.faults.deadline_once_begun(deadline), [beginning[:length]]
            for start in range(_FIRST_BYTES, length, STAGED_BYTES):
                nbytes = min(STAGED_BYTES, length - start)
                pieces.append(broadcast(data[start : start + nbytes], nbytes, deadline))
            return b"".join(pieces)
    raise ArgumentError(f"{op_name}: the root, rank {root}, has {length} bytes, expected at most {MAX_BYTES}")


def _own_timeout(backend: Backend, call: OpInfo, timeout: float | None) -> float | None:
    """The call's `timeout`, checked, or None where the communicator's holds."""
    if timeout is None:
        return None
    seconds = checked_timeout(timeout, f"{call.operation}: timeout")
    if seconds < math.inf:
        return seconds
    if not _waits_to_begin(backend, call):
        return None
    if backend.spins and backend.faults.control is None:
        warnings.warn(
            f"{call.operation}: from a bare id or with watch=False, the wait keeps a kernel running, and may outlast a "
            "rank that has died; to wait asleep, use connect or init with watch=True",
            RuntimeWarning,
            stacklevel=4,  # at the user's call
        )
    return seconds


def _waits_to_begin(backend: Backend, call: OpInfo) -> bool:
    """A broadcast begins when its root comes, and a gather when all ranks have."""
    return call.root != backend.rank and backend.world_size > 1


@contextmanager
def _exchange(dispatcher: Dispatcher, call: OpInfo, timeout: float | None) -> Iterator[Deadline]:
    """A `blocking_call` whose block, with a timeout, begins only once the ranks that it needs have come.

    Without a control channel it is the block's first step that waits for them, so this may yield an infinite deadline.
    """
    faults = dispatcher.faults
    own_deadline = None if timeout is None else faults.deadline(timeout)
    if own_deadline and own_deadline.seconds > faults.options.timeout:
        with blocking_call(dispatcher, call.operation):
            pass  # only to synchronize, since earlier calls keep their own deadline
    with blocking_call(dispatcher, call.operation, call, own_deadline) as deadline:
        # On the host engine too: its sockets cannot tell a root that is late from one that has come with another root.
        if faults.control and own_deadline and _waits_to_begin(dispatcher.backend, call):
            faults.control.arrive_and_sleep(call, deadline)
            deadline = faults.deadline_once_begun(deadline)
        elif faults.control:
            faults.control.arrive()
        yield deadline


def _as_json(op_name: str, value: object) -> bytes:
    try:
        return json.dumps(value).encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise ArgumentError(f"{op_name}: the value cannot be written as JSON: {error}") from None


def _warn_of_changed_keys(op_name: str, value: object, data: bytes) -> None:
    """After the exchange: a program that makes warnings into errors would else leave its peers waiting."""
    if b"{" not in data or not _NON_STRING_KEY.search(data):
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
