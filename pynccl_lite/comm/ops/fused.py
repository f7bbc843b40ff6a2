"""Making a call of `all_reduce_rms_norm`. The dispatcher knows two arrays, so the weight is looked after here."""

import sys
from contextlib import suppress
from dataclasses import replace
from numbers import Real
from typing import Any

from ...errors import ArgumentError
from ..arrays.layout import ExchangeProtocol, is_lazy, read_argument
from . import prepared, rms_norm
from .calls import MemoryRange
from .dispatch import Dispatcher

_NAME = "all_reduce_rms_norm"


def all_reduce_rms_norm(
    dispatcher: Dispatcher, x: Any, residual: Any, weight: Any, eps: object, weight_offset: object, stream: Any
) -> None:
    try:
        address, layout = read_argument("weight", weight)
        options = rms_norm.Options(address, layout, _number("eps", eps), _number("weight_offset", weight_offset))
        _check_tensors(x, residual, weight)
    except ArgumentError as error:
        raise ArgumentError(f"{_NAME}: {error}") from None
    arguments = rms_norm.all_reduce_rms_norm, x, residual, options, stream

    # The weight is then of x's library too, whose allocator protects it on the current stream.
    on_current_stream = stream is None and dispatcher.stream is None and type(residual) is type(x)
    if dispatcher.fast and on_current_stream and layout and not isinstance(layout[0], ExchangeProtocol):
        dispatcher.run(*arguments)
        return
    dispatcher.faults.require_open(_NAME)
    with dispatcher.claim(_NAME):
        call = prepared.collect(dispatcher, dispatcher.run, *arguments)
        of_x, of_residual = call.ranges
        of_weight = MemoryRange(call.op.plan.weight.start, call.op.plan.weight.stop, written=False)
        ranges = of_x._replace(written=True), of_residual, of_weight
        dispatcher.submit(replace(call, weight=weight, ranges=ranges, result=(x, residual)))


def _check_tensors(x: Any, residual: Any, weight: Any) -> None:
    """What torch keeps in flags, which no cache key has."""
    for name, array in (("x", x), ("residual", residual)):
        if getattr(array, "requires_grad", False) and sys.modules["torch"].is_grad_enabled():
            raise ArgumentError(f"{name} needs a gradient, which this call has not; expected torch.no_grad()")
    if is_lazy(weight):
        raise ArgumentError("weight is a lazy conjugate or negation; use .resolve_conj().resolve_neg()")


def _number(name: str, value: object) -> float:
    if type(value) is float:
        return value
    if isinstance(value, Real) and not isinstance(value, bool):
        with suppress(OverflowError):
            return float(value)
    raise ArgumentError(f"{name} is {value!r}, expected a finite number")
