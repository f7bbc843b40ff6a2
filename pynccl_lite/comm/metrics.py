"""Reducing numbers that a program keeps on the host, such as losses and timings."""

import hashlib
import math
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from ..errors import ArgumentError, MismatchError, name_ranks
from .backends.steps import Step
from .communicator import Communicator, core_of
from .fault.flight_recorder import OpInfo
from .ops.blocking import blocking_call

_OPS: dict[str, Callable[[Sequence[float]], float]] = {
    "mean": lambda values: sum(values) / len(values),
    "max": max,
    "min": min,
    "sum": sum,
}


def reduce_metrics(metrics: Any, comm: Communicator, op: str = "mean") -> Any:
    """Reduce numbers over the ranks in one collective, and wait for the result.

    Args:
        metrics: A number, or lists and dicts of numbers. A number may be an array of one element.
        comm: The communicator. Every rank calls this, with the same keys and op.
        op: "mean", "max", "min" or "sum". A NaN on any rank gives NaN.

    Returns:
        The same form, with floats.

    Raises:
        ArgumentError: A value is not one number, or this is inside `group()` or a capture.
        MismatchError: Another rank has other keys, or another op.
    """
    if not isinstance(comm, Communicator) or not (isinstance(op, str) and op in _OPS):
        raise ArgumentError(f"reduce_metrics: got {comm!r} and {op!r}, expected a Communicator and {', '.join(_OPS)}")
    own = dict(sorted(_leaves(metrics, "metrics")))
    # The names travel as a checksum, so that a loss is never averaged with an accuracy.
    layout = struct.Struct(f"<8s{len(own)}d")
    data = layout.pack(hashlib.sha256(repr([op, *own]).encode()).digest(), *own.values())
    core = core_of(comm)
    info = OpInfo("reduce_metrics", len(own), "float64", len(data), op)
    with blocking_call(core.dispatcher, "reduce_metrics", info) as deadline:
        packed = core.backend.run_on_bytes(Step("AllGather", len(data)), data, len(data) * comm.world_size, deadline)
    checksums, *columns = zip(*layout.iter_unpack(packed), strict=True)
    if odd := [rank for rank, checksum in enumerate(checksums) if checksum != data[:8]]:
        names = ", ".join(own)
        raise MismatchError(f"reduce_metrics: the op or names of {name_ranks(odd)} differ from {op} of {names}", odd)
    reduced = [math.nan if any(map(math.isnan, column)) else _OPS[op](column) for column in columns]
    return _rebuilt(metrics, "metrics", dict(zip(own, reduced, strict=True)))


def _leaves(value: Any, path: str) -> Iterator[tuple[str, float]]:
    """Each number in the value, under a name such as "metrics['loss']"."""
    if isinstance(value, Mapping | list | tuple):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        for key, item in items:
            yield from _leaves(item, f"{path}[{key!r}]")
        return
    try:
        number = value.item() if hasattr(value, "item") else value
        if isinstance(number, str | bytes):
            raise TypeError
        yield path, float(number)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        raise ArgumentError(f"reduce_metrics: {path} is a {type(value).__name__}, expected one number") from None


def _rebuilt(value: Any, path: str, reduced: dict[str, float]) -> Any:
    """The value's form again, with each number looked up under the name that `_leaves` gave it."""
    if isinstance(value, Mapping):
        return {key: _rebuilt(item, f"{path}[{key!r}]", reduced) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_rebuilt(item, f"{path}[{index}]", reduced) for index, item in enumerate(value)]
        return items if isinstance(value, list) else tuple(items)
    return reduced[path]
