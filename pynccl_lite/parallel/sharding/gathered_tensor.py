"""The classes that a sharded model's parameters have inside `gathered`."""

import copy
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, UntypedStorage, nn
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from ...errors import ArgumentError
from .. import private_api
from . import elementwise
from .flat_layout import occupies
from .moved_weights import is_viewed_through
from .rewrapping import lend_class
from .shard_tensor import Shard, ShardedParameter, TrackedParameter
from .watched_tensor import WatchedTensor

_DATA: Any = Tensor.data
_aliases: WeakIdKeyDictionary = WeakIdKeyDictionary()  # for each WholeWeight, what its `detach` has returned
_places: WeakIdKeyDictionary = WeakIdKeyDictionary()  # and its view of the flat buffer
_parameters: WeakIdKeyDictionary = WeakIdKeyDictionary()  # and the model's own parameter
_flat_storages: "weakref.WeakSet[UntypedStorage]" = weakref.WeakSet()


def is_in_a_flat_buffer(x: Tensor) -> bool:
    """Whether x lies in any model's. The end of a block may then overwrite it before reading it, as after a swap."""
    return x.untyped_storage() in _flat_storages


def _refuse_backward(grad: Tensor) -> NoReturn:
    raise ArgumentError("backward cannot go through a forward pass that was inside gathered()")


class WholeWeight(TrackedParameter):
    """A weight as its module holds it during the block. It shares its attributes with the sharded parameter.

    To assign its `.data` moves it off the flat buffer, as in one process, and the end of the block copies it back.
    """

    @staticmethod
    def at(place: Tensor, parameter: Tensor, requires_grad: bool) -> Any:
        """A parameter's weight on a view of a flat buffer, with a version counter of its own."""
        weight = nn.Parameter(place.data, requires_grad)
        if requires_grad:
            weight.register_hook(_refuse_backward)
        weight.__class__ = WholeWeight
        weight.__dict__ = vars(parameter)
        _places[weight], _parameters[weight] = place, parameter
        _flat_storages.add(place.untyped_storage())
        return weight

    @property
    def data(self) -> Tensor:
        return getattr(self, "whole", self).detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        whole = getattr(self, "whole", self)  # another, if it was taken in an earlier block
        _DATA.__set__(whole, whole.safe_from_overwriting(value))

    @property
    def grad(self) -> Tensor | None:
        """The parameter's, which is still a shard, and so must not be cast or traced along with the weight."""
        return None if private_api.is_converting_tensor() else _parameters[self].grad

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        _parameters[self].grad = value

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    def safe_from_overwriting(self, value: Tensor) -> Tensor:
        """Values for it, which are copied if another weight could overwrite them."""
        value = value.detach()
        return value.clone() if is_in_a_flat_buffer(value) and not occupies(value, _places[self]) else value

    def has_kept_view(self) -> bool:
        """Whether `move_back` will overwrite a view that the program has kept."""
        return is_viewed_through(_aliases.get(self, {}).values(), _places[self])

    def move_back(self) -> None:
        """Copy its values to its place, and point it there again."""
        self._release_aliases()
        values = _DATA.__get__(self)
        _DATA.__set__(self, _places[self])
        Tensor.detach(self).copy_(values)

    def detach(self) -> Tensor:
        alias = Tensor.detach(self)
        if not torch.compiler.is_compiling():
            _aliases.setdefault(self, weakref.WeakValueDictionary())[id(alias)] = alias
        return lend_class(self, alias)

    def _release_aliases(self) -> None:
        """Give memory of its own to each old `.data` that the program has kept, for it may want to swap that back."""
        for alias in list(_aliases.pop(self, {}).values()):
            alias.data = alias.clone()


class FormerWeight(WholeWeight, WatchedTensor):
    """What a WholeWeight is after its block. It follows the model no more, but for its `.data` in a later block."""

    __torch_function__ = vars(WatchedTensor)["__torch_function__"]  # which Parameter switches off
    detach = Tensor.detach

    @staticmethod
    def run(name: str, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if elementwise.is_property(name) or name in elementwise.SIZES:
            return function(*args, **kwargs)
        for origin in (x.shard_origin for x in tree_leaves((args, kwargs)) if type(x) is FormerWeight):
            origin.warner.warn(
                f"{origin.name} was taken in a gathered() block that has ended, so it may be out of date, and a write "
                "to it may be lost. Take it from the model in each block, or keep a clone()"
            )
        return function(*args, **kwargs)


class StandIn(WatchedTensor, nn.Parameter):
    """A sharded parameter during the block, for a program that took it before. It stands for the whole weight."""

    whole: Tensor
    grad = ShardedParameter.grad

    @staticmethod
    def run(name: str, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        # Beside another shard, such as its own gradient, it can only mean its shard.
        if name in ("grad", "requires_grad", "requires_grad_") or any(type(x) is Shard for x in tree_leaves(args)):
            return function(*args, **kwargs)
        if private_api.in_compiler() and any(type(x) is StandIn and x.shape != x.whole.shape for x in args):
            raise ArgumentError(
                "compiled code was given a parameter that was taken before gathered(). Take it from the model inside "
                "the block"
            )
        args, kwargs = tree_map_only(StandIn, lambda x: x.whole, (args, kwargs))
        if name == "data":  # the weight's own, which shows writes in its version
            return setattr(args[0], name, args[1]) if len(args) > 1 else args[0].data
        return args[0].detach() if function is Tensor.detach else function(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copy.deepcopy(self.whole)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.whole.__reduce_ex__(protocol)


private_api.compile_methods_only_inline(WholeWeight)
