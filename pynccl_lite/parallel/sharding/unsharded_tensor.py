"""The classes of the whole weights that a unit computes with. They notice writes, and refuse to read freed memory.

While a unit runs, its weights have no `__torch_function__`, so that they cost the model's operations nothing.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ...errors import ArgumentError
from .. import private_api
from . import elementwise
from .rewrapping import lend_class, set_is_param
from .shard_tensor import Origin
from .watched_tensor import WatchedTensor

_DATA: Any = Tensor.data
_VIEW_METHODS = """
    __getitem__ as_strided broadcast_to chunk diagonal expand expand_as flatten movedim narrow permute ravel
    reshape reshape_as select split squeeze swapaxes swapdims t tensor_split transpose unbind unflatten unfold unsqueeze
    view view_as
    """.split()  # noqa: SIM905


@dataclass(eq=False)
class BufferState:
    """What the weights in one bucket's unsharded buffer need to know of it, and to tell it."""

    gets_freed: bool
    is_freed: bool = False
    # Each `.data` that the pass has taken or assigned. A write to one does not show in the weight's version.
    data_aliases: list[Tensor] = field(default_factory=list)


class WeightView(WatchedTensor):
    """A view of a weight at stage 3. Somebody may keep it, and torch would crash on reading it once it is freed."""

    buffer_state: BufferState
    shard_origin: Origin

    @staticmethod
    def run(name: str, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if (elementwise.is_property(name) and name != "__repr__") or name in elementwise.SIZES:
            return function(*args, **kwargs)
        weights = [x for x in tree_leaves((args, kwargs)) if isinstance(x, WeightView)]
        for weight in weights:
            if weight.buffer_state.is_freed:
                raise ArgumentError(
                    f"{weight.shard_origin.name} was kept after its unit's pass, and at stage 3 its memory is then "
                    "freed. Keep a clone() of it, or read it inside `with pl.gathered(model):`"
                )
        result = function(*args, **kwargs)
        for weight in weights:
            _mark_views(result, weight)
        return result

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().clone().__reduce_ex__(protocol)


def _mark_views(result: Any, weight: "WeightView | UnshardedParameter") -> None:
    for x in result if isinstance(result, tuple) else (result,):
        if type(x) is Tensor and private_api.shares_storage(x, weight):
            x.__class__ = WeightView
            vars(x).update(buffer_state=weight.buffer_state, shard_origin=weight.shard_origin)


def _marking_views(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def marking(weight: "UnshardedParameter", *args: Any, **kwargs: Any) -> Any:
        result = method(weight, *args, **kwargs)
        if not torch.compiler.is_compiling() and weight.buffer_state.gets_freed:
            _mark_views(result, weight)
        return result

    return marking


_detach = _marking_views(Tensor.detach)


class UnshardedParameter(nn.Parameter):
    """A whole weight, as its module holds it during a pass. It shares its attributes with the sharded parameter."""

    buffer_state: BufferState
    shard_origin: Origin
    _is_param = property(fset=set_is_param)

    def detach(self) -> Tensor:
        return lend_class(self, _detach(self))

    @property
    def data(self) -> Tensor:
        if torch.compiler.is_compiling():
            return self.detach()
        data: Tensor = _DATA.__get__(self)
        if private_api.is_checking_compiled_call():
            return data
        self.buffer_state.data_aliases.append(data)
        if self.buffer_state.gets_freed:
            _mark_views(data, self)
        return data

    @data.setter
    def data(self, value: Tensor) -> None:
        _DATA.__set__(self, value)
        self.buffer_state.data_aliases.append(_DATA.__get__(self))

    def set_(self, *args: Any, **kwargs: Any) -> Tensor:
        """A new parametrization sets a weight to itself, which is no write. peft makes one in each pass."""
        return self if len(args) == 1 and args[0] is self else super().set_(*args, **kwargs)

    @property
    def T(self) -> Tensor:  # type: ignore[override]
        return self.permute(*reversed(range(self.dim())))

    @property
    def mT(self) -> Tensor:  # type: ignore[override]
        return self.transpose(-2, -1)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return nn.Parameter(self.detach().clone(), self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__deepcopy__({}).__reduce_ex__(protocol)


for _name in _VIEW_METHODS:
    setattr(UnshardedParameter, _name, _marking_views(getattr(Tensor, _name)))


class FreedParameter(WeightView, nn.Parameter):
    """What an UnshardedParameter is while it has no memory."""


private_api.compile_methods_only_inline(UnshardedParameter)
