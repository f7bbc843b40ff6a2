"""What happens as the forward and backward passes enter and leave each unit."""

import functools
import itertools
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ...errors import ArgumentError
from .. import private_api
from . import buffers
from .lane import Lane
from .layout import Layout, Place
from .reducer import Reducer
from .residency import Resident, Transient
from .settings import Axes, Settings
from .tape import Tape, Unit, tensors_in


class _Call(NamedTuple):
    module: nn.Module
    unit: Unit | None  # None if its weights were in place already
    entered: int  # where the tape says so


def _cast(argument: Any, dtype: torch.dtype) -> Any:
    """A container is copied only if it must be, since the model may write to it."""
    if any(x.is_floating_point() and x.dtype != dtype for x in tensors_in(argument)):
        return tree_map_only(Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, argument)
    return argument


class Engine:
    def __init__(self, model: nn.Module, units: list[Unit], settings: Settings, axes: Axes, lane: Lane) -> None:
        self.model, self.units, self.settings, self.axes, self.lane = model, units, settings, axes, lane
        self.buckets = [bucket for unit in units for bucket in unit.buckets]
        places: dict[Tensor, Place] = {
            x: place for bucket in self.buckets for x, place in zip(bucket.parameters, bucket.places, strict=True)
        }
        self.layout = Layout(places, axes.world, axes.shard, axes.replicate, axes.tp, axes.pp)
        self.ids = frozenset(map(id, places))
        self.reducer = Reducer(self.buckets, settings, axes, lane)
        self.weights = Transient() if settings.stage == 3 else Resident(self.buckets, settings.stage)
        self.whole = False  # inside `gathered`
        self.pieces_wanted = False  # by a `state_dict()` of our own
        self._buffers = buffers.saved_by(model) if axes.dp.world_size > 1 else []
        self.half = settings.param_dtype == torch.float16 or settings.reduce_dtype == torch.float16
        self._calls: list[_Call] = []
        self._tape, self._last = Tape(), units[0]  # of the forward pass
        self._rewinding: list[Tape] = []
        for unit, following in itertools.pairwise(units):
            unit.next = following

    def __reduce__(self) -> NoReturn:
        raise TypeError("a sharded model cannot be copied or pickled; use full_state_dict or save_checkpoint")

    # Forward

    def before_root(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if self._calls and not private_api.in_backward():  # Ctrl-C runs no hooks
            self.reset()
        self.before(self.units[0], module, args)
        if (dtype := self.settings.param_dtype) is None:
            return None
        return tuple(_cast(each, dtype) for each in args), {key: _cast(each, dtype) for key, each in kwargs.items()}

    def before(self, unit: Unit, module: nn.Module, args: Any) -> None:
        if self.whole or (unit.users and (self._calls or private_api.in_backward())):
            self._calls.append(_Call(module, None, 0))
            return
        recomputing = private_api.in_backward()
        with private_api.untracked():
            if not any(call.unit for call in self._calls):
                self._tape = Tape()
                if not recomputing:
                    self._begin_forward()
            if self._calls and not recomputing:
                self._last.next = unit
            self._last = unit
            self.weights.acquire(unit, unit.next)
            if not recomputing:
                self.weights.prefetch(unit.next)
        self._use(unit)
        self._calls.append(_Call(module, unit, len(self._tape.events)))
        self._tape.events.append((unit, False))

    def _begin_forward(self) -> None:
        if self._rewinding:  # that pass failed
            self.reset()
        for bucket in self.buckets:
            bucket.require_unchanged()
        self.reducer.forget_dropped()
        self.weights.begin_forward()

    def after(self, module: nn.Module, args: Any, output: Any) -> Any:
        """It is called after an exception too, with None."""
        if not self._calls or self._calls[-1].module is not module:
            return None
        _, unit, entered = self._calls.pop()
        if unit is None:
            return None
        self._stop_using(unit)
        tensors = [output] if isinstance(output, Tensor) else list(tensors_in(output))
        if any(bucket.holds(x) for bucket in unit.buckets for x in tensors):
            output = self._without_weights(unit, module, output)
            tensors = list(tensors_in(output))
        tape, kind = self._tape, self.lane.device.type
        nodes = {x.grad_fn for y in tensors for x in (y, private_api.base_of(y)) if x is not None} - {None}
        if torch.is_grad_enabled() and (nodes or any(bucket.kind.trainable for bucket in unit.buckets)):
            # A view's node is dropped when it is written in place, so its base has the hook too.
            for node in nodes:
                node.register_prehook(functools.partial(self._reached, tape, len(tape.events)))  # type: ignore[union-attr]
            tape.events.append((unit, True))
            self.half |= torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) == torch.float16
            if not unit.reshard and not private_api.in_backward():
                self.weights.keep(unit)
        elif entered == len(tape.events) - 1:
            tape.events.pop()
        if not (self._calls or private_api.in_backward()):
            self._end_forward(bool(tape.events), failed=output is None)
        return output

    def _without_weights(self, unit: Unit, module: nn.Module, output: Any) -> Any:
        def is_weight(x: Tensor) -> bool:
            return any(bucket.holds(x) for bucket in unit.buckets)

        output = tree_map_only(Tensor, lambda x: x.clone() if is_weight(x) else x, output)
        if any(map(is_weight, tensors_in(output))):
            raise ArgumentError(f"a {type(module).__name__} returns one of its weights, expected a clone() of it")
        return output

    def _end_forward(self, backward_follows: bool, *, failed: bool) -> None:
        self._last.next = None
        self.weights.end_forward(backward_follows)
        if self.settings.stage == 3 and not (backward_follows or failed):
            self.lane.compare_trails()

    def _use(self, unit: Unit) -> None:
        unit.users += 1
        for bucket in unit.buckets:
            bucket.install()

    def _stop_using(self, unit: Unit) -> None:
        unit.users -= 1
        for bucket in () if unit.users else unit.buckets:
            bucket.uninstall()

    # Backward

    def _reached(self, tape: Tape, event: int, grads: Any) -> None:
        if torch.is_grad_enabled():
            raise ArgumentError("a sharded model has no second derivatives, so backward cannot have create_graph=True")
        if self.whole:
            raise ArgumentError("backward cannot be inside gathered()")
        if tape not in self._rewinding:
            tape.cursor = len(tape.events)
            self._rewinding.append(tape)
            private_api.after_backward(functools.partial(self._finish, tape))
        with private_api.untracked():
            for later in self._rewinding:
                if later.number > tape.number:
                    self._rewind(later, 0)
            self._rewind(tape, event)

    def _rewind(self, tape: Tape, event: int) -> None:
        while tape.cursor > event:
            tape.cursor -= 1
            unit, leaving = tape.events[tape.cursor]
            if leaving:
                self.weights.acquire(unit, upcoming := tape.upcoming())
                if self.settings.prefetch == "pre":
                    self.weights.prefetch(upcoming)
                self._use(unit)  # for a checkpoint within it, which recomputes without coming through `before`
                tape.open.append(unit)
            elif tape.open and tape.open[-1] is unit:
                self._stop_using(tape.open.pop())
                self.weights.release(unit)
                if self.settings.prefetch == "post":
                    self.weights.prefetch(tape.upcoming())
                for bucket in unit.buckets:
                    self.reducer.take(bucket)

    def _finish(self, tape: Tape) -> None:
        """A reentrant checkpoint runs a backward pass of its own within the first, which has its own tape."""
        with private_api.untracked(), torch.no_grad():
            self._rewind(tape, 0)
            self._rewinding.remove(tape)
            if self._rewinding:
                return
            if not self.reducer.deferring:
                self.reducer.finish()
                buffers.take_first_ranks(self._buffers, self.axes.dp)
                if self.half:
                    self.layout.share_overflow()
            self.weights.end_backward(self.reducer.sync)

    def reset(self) -> None:
        """Come to rest. A pass that did not end leaves gradients that `model.zero_grad()` may have missed."""
        for parameter in self.layout.places if self._calls or self._rewinding else ():
            parameter.grad = None
        self._calls, self._rewinding, self.lane.trail = [], [], []
        for unit in self.units:
            unit.users = 1
            self._stop_using(unit)
        self.reducer.reset()
        self.weights.invalidate()

    def require_at_rest(self, doing: str) -> None:
        if self.whole:
            raise ArgumentError(f"{doing}: it cannot be inside gathered()")
        if self._calls or self._rewinding:
            self.reset()
