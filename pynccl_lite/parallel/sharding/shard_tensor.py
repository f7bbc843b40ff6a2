"""The classes that a sharded model's parameters have between passes, and that tell when a use of them is wrong.

A parameter keeps its object and gets a new `__class__`. Whatever is computed from a shard element by element is right,
and is a shard too. Any other operation runs as it always would, on the shard, and warns. None communicates.

    between passes                   ShardedParameter; at stage 0, where it is whole, TrackedParameter
    in a known optimizer's step      torch's own Parameter
    inside `gathered`                the StandIn of gathered_tensor.py

What the modules hold during a pass are other objects, those of unsharded_tensor.py.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import private_api
from . import elementwise
from .containers import tensors_in
from .layout import ShardSpec
from .rewrapping import lend_class, set_is_param
from .warn import Warner
from .watched_tensor import WatchedTensor

BACKWARD_REMEDY = (
    "autograd.grad() and backward(inputs=...) do not reach a sharded model's weights: call backward(), and read .grad"
)
_NOT_THE_WHOLE = "and not to the whole"
_ALIKE = "For a moving average, shard a copy of the model with the same options, and freeze it only after that"
_DATA: Any = Tensor.data
_GRAD: Any = Tensor.grad
# For use under `plain_tensors`, where a ShardedParameter's own `.grad` would cost several times as much.
grad_of: Callable[[Tensor], Tensor | None] = _GRAD.__get__
set_grad: Callable[[Tensor, Tensor | None], None] = _GRAD.__set__


class Origin(NamedTuple):
    """The parameter that a tensor is, or was computed from."""

    name: str
    spec: ShardSpec
    is_shard: bool  # False at stage 0, unless tensor parallelism has split it
    warner: Warner


class Shard(WatchedTensor):
    """This rank's part of a parameter, of its gradient, or of anything computed from them element by element."""

    shard_origin: Origin

    @staticmethod
    def run(name: str, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        # This comes first, because `is_property` takes `autograd.grad` for the attribute of that name.
        if function in (torch.autograd.grad, torch.autograd.backward):
            inputs = args[1] if function is torch.autograd.grad else kwargs.get("inputs")
            if origin := _origin_in(tensors_in(inputs)):
                origin.warner.warn(f"{origin.name} will get no gradient. {BACKWARD_REMEDY}")
        if elementwise.is_property(name):
            return function(*args, **kwargs)
        if name == "data" and len(args) == 1:
            function = Tensor.detach  # which shares the version counter
        # In `x.to(shard)`, the shard only lends its dtype and device.
        rows = _operands([args[0]] if name in ("to", "type_as") else [*args, *kwargs.values()])
        is_elementwise = elementwise.is_elementwise(name, args)
        origins = [_origin_in(row) for row in rows]
        for row, origin in zip(rows, origins, strict=True):
            if origin and (problem := _misfit(row, origin) if is_elementwise else _NOT_THE_WHOLE):
                origin.warner.warn_of_operation(name, origin.name, problem)
                break
        result = function(*args, **kwargs)
        if name.startswith(("_foreach_", "_fused_")) and name.endswith("_"):  # some of their kernels leave it out
            torch.autograd.graph.increment_version(args[0])
        if is_elementwise:
            for x, origin in zip(result if isinstance(result, tuple | list) else [result], origins, strict=False):
                mark(x, origin)
        return result

    def __reduce_ex__(self, protocol: Any) -> Any:
        """It is saved as an ordinary tensor, which any program can load."""
        self.shard_origin.warner.warn_of_operation("pickle", self.shard_origin.name, _NOT_THE_WHOLE)
        with private_api.plain_tensors():
            return self.detach().__reduce_ex__(protocol)


def mark(x: object, origin: Origin | None) -> None:
    """Make an ordinary tensor a Shard. Anything else stays as it is."""
    if origin and type(x) is Tensor:
        x.__class__ = Shard
        vars(x)["shard_origin"] = origin


def _operands(arguments: list[Any]) -> list[Sequence[Any]]:
    """The arguments that go together. A `_foreach` operation has a row of them for each index of its lists."""
    lists = [each for each in arguments if isinstance(each, tuple | list) and each and isinstance(each[0], Tensor)]
    return [*zip(*lists, strict=False), arguments]


def _origin_in(operands: Iterable[Any]) -> Origin | None:
    return next((x.shard_origin for x in operands if isinstance(x, Shard)), None)


def _misfit(operands: Sequence[Any], origin: Origin) -> str:
    """What is wrong with the operands of an elementwise operation, if anything is."""
    shape = next(x.shape for x in operands if isinstance(x, Shard))
    for x in operands:
        if isinstance(x, Shard):
            other = x.shard_origin
            if (other.spec.start, other.spec.stop) != (origin.spec.start, origin.spec.stop):
                return f"and to other elements of {other.name}. {_ALIKE}"
        elif isinstance(x, Tensor) and x.numel() > 1 and x.shape != shape:
            return f"which is {tuple(shape)}, and to a tensor of {tuple(x.shape)}. {_ALIKE}"
    return ""


class TrackedParameter(nn.Parameter):
    """A whole parameter whose every write shows in its version, even one through `.data`."""

    shard_origin: Origin
    on_assignment: Callable[[Tensor], None]  # called after `.data = value`
    _is_param = property(fset=set_is_param)

    def detach(self) -> Tensor:
        return lend_class(self, Tensor.detach(self))

    @property
    def data(self) -> Tensor:
        return self.detach()  # which shares the version counter, where torch's `.data` has one of its own

    @data.setter
    def data(self, value: Tensor) -> None:
        with private_api.plain_tensors():
            _DATA.__set__(self, value)
            torch.autograd.graph.increment_version(self)
            if on_assignment := vars(self).get("on_assignment"):
                on_assignment(value)

    def register_hook(self, hook: Any) -> Any:
        warn_of_hook(self.shard_origin)
        with private_api.plain_tensors():
            return super().register_hook(hook)  # type: ignore[no-untyped-call]

    def register_post_accumulate_grad_hook(self, hook: Any) -> Any:
        warn_of_hook(self.shard_origin)
        with private_api.plain_tensors():
            return super().register_post_accumulate_grad_hook(hook)  # type: ignore[no-untyped-call]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return nn.Parameter(self.detach(), self.requires_grad).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return nn.Parameter(self.detach().clone(), self.requires_grad)


def warn_of_hook(origin: Origin) -> None:
    """Backward reaches only the unsharded copy of a parameter, and so none of the parameter's own hooks."""
    origin.warner.warn(
        f"the hook on {origin.name} will never run, because its model is sharded. "
        "Change the gradients after backward(), or register the hook on the weight inside its module's forward"
    )


class ShardedParameter(TrackedParameter, Shard):
    """A parameter of which this rank holds a shard."""

    __torch_function__ = vars(WatchedTensor)["__torch_function__"]  # which Parameter switches off
    __reduce_ex__ = Shard.__reduce_ex__
    detach = Tensor.detach  # not TrackedParameter's, since `__torch_function__` calls `lend_class` here

    @property
    def grad(self) -> Tensor | None:
        with private_api.plain_tensors():
            grad = grad_of(self)
        if self.shard_origin.is_shard:  # a StandIn has this property too, even at stage 0
            mark(grad, self.shard_origin)
        return grad

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        with private_api.plain_tensors():
            set_grad(self, value)

    @grad.deleter
    def grad(self) -> None:
        self.grad = None


private_api.compile_methods_only_inline(TrackedParameter, ShardedParameter)


def make_plain(parameters: Iterable[Tensor]) -> None:
    """Give parameters and their gradients torch's own classes. Its optimizers take their quick paths for no other."""
    for parameter in parameters:
        parameter.__class__ = nn.Parameter
        if type(grad := parameter.grad) is Shard:
            grad.__class__ = Tensor  # type: ignore[assignment]
