"""The model's own parameter objects, as a bucket keeps them: views of this rank's shard, unless they are assigned."""

import functools
import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...errors import ArgumentError
from .. import private_api
from ..tp_shard import TPShard
from .flat_layout import FlatLayout, make_views
from .layout import ShardSpec
from .shard_tensor import Origin, ShardedParameter, TrackedParameter
from .warn import Warner

ParamSlot = tuple[dict[str, Any], str]  # a module's dict of parameters, and a key in it

MOVE_REMEDY = "In place of set_(), t_() or assigning .data in compiled code, use copy_()"

_REQUIRES_GRAD = operator.attrgetter("requires_grad")


class ParamInfo(NamedTuple):
    """A parameter, and what must be remembered of it from before sharding."""

    name: str
    parameter: nn.Parameter
    slots: list[ParamSlot]  # where modules hold it: in several places, if it is tied
    shape: tuple[int, ...]  # after tensor parallelism
    tp_shard: TPShard | None


class ShardedParams:
    """The parameters that the optimizer updates, and their values.

    After `p.data = x`, p stays on x's memory, as in one process. Copying x into `master` instead would overwrite the
    old `p.data`, which a program that swaps weights has kept to swap back.

    Attributes:
        master: This rank's shard of the flat buffer, in the master dtype.
        specs: Where this rank's shard of each parameter lies in the full one.
        displaced: The indices of the parameters that are now no views of `master`.
    """

    def __init__(
        self, infos: list[ParamInfo], master: Tensor, layout: FlatLayout, is_cut: bool, warner: Warner
    ) -> None:
        self.parameters: list[Tensor] = [info.parameter for info in infos]
        self.master = master
        self.specs = [
            ShardSpec(info.tp_shard.full_shape if info.tp_shard else info.shape, info.tp_shard, *part)
            for info, part in zip(infos, layout.local_parts, strict=True)
        ]
        self.displaced: set[int] = set()
        self._infos = infos
        self._view_args = layout.sharded_view_args
        self._home = make_views(master, self._view_args)
        self._classes: list[type[nn.Parameter]] = []
        for index, (info, spec) in enumerate(zip(infos, self.specs, strict=True)):
            info.parameter.grad = None
            info.parameter.data = self._home[index]
            on_assignment = functools.partial(self._note_assignment, index)
            origin = Origin(info.name, spec, is_cut or info.tp_shard is not None, warner)
            vars(info.parameter).update(shard_origin=origin, on_assignment=on_assignment)
            self._classes.append(ShardedParameter if origin.is_shard else TrackedParameter)
        self._addresses = list(map(Tensor.data_ptr, self.parameters))
        # Ordinary tensors with the parameters' version counters, and then with those of what was assigned to each.
        self._counters = [parameter.detach() for parameter in self.parameters]
        self._counter_of_assigned: dict[int, int] = {}
        self.track()

    def track(self) -> None:
        """Give the parameters the classes that watch their use."""
        for parameter, cls in zip(self.parameters, self._classes, strict=True):
            parameter.__class__ = cls

    def versions(self) -> list[int]:
        """What changes with every write. It does so on all ranks, even on one whose shard is empty."""
        return list(map(private_api.version_of, self._counters))

    def count_write(self) -> None:
        """Note a write that torch does not count, such as a fused optimizer's or a graph's."""
        torch.autograd.graph.increment_version(self._counters)

    def _note_assignment(self, index: int, value: Tensor) -> None:
        home = self._home[index]
        fits = (value.shape, value.dtype, value.device) == (home.shape, home.dtype, home.device)
        if not (fits and value.is_contiguous()):
            self._addresses[index] = -1  # which `require_unchanged` refuses
            return
        self._addresses[index] = value.data_ptr()
        if value.data_ptr() == home.data_ptr():
            self.displaced.discard(index)
        else:
            self.displaced.add(index)
        place = self._counter_of_assigned.setdefault(index, len(self._counters))
        self._counters[place : place + 1] = [value.detach()]

    def values(self) -> Tensor:
        """This rank's shard of the flat buffer, to read."""
        if not self.displaced:
            return self.master
        values = torch.zeros_like(self.master)
        with torch.no_grad(), private_api.plain_tensors():
            private_api.copy_all(make_views(values, self._view_args), self.parameters)
        return values

    def store_changes(self, values: Tensor, before: Tensor) -> None:
        """Write the elements of a shard that differ from `before`. The others keep the master's precision."""
        values = torch.where(values == before, self.values(), values)
        if self.displaced:
            with torch.no_grad(), private_api.plain_tensors():
                private_api.copy_all(self.parameters, make_views(values, self._view_args))
        else:
            self.master.copy_(values)

    def require_unchanged(self, trainable: bool) -> None:
        """Raise if a parameter has been moved, cast, frozen or unfrozen since `shard`. Call it under `plain_tensors`.

        Freezing is allowed where there are no gradients, because peft freezes its adapters for a pass without them.
        """
        grad_enabled = torch.is_grad_enabled()
        # This runs in every step, so first comes a quick test of all parameters at once.
        if (
            list(map(Tensor.data_ptr, self.parameters)) == self._addresses
            and all(map(Tensor.is_contiguous, self.parameters))
            and (not grad_enabled or set(map(_REQUIRES_GRAD, self.parameters)) == {trainable})
        ):
            return
        if moved := self.moved_names():
            raise replaced_error(moved[0])
        name = next(info.name for info in self._infos if info.parameter.requires_grad != trainable)
        raise ArgumentError(f"{name} has had requires_grad changed since shard(); do that before")

    def moved_names(self) -> list[str]:
        """Those of the parameters that have been moved or cast, other than by an assignment that fits."""
        with private_api.plain_tensors():
            places = zip(self._infos, self.parameters, self._addresses, strict=True)
            return [info.name for info, x, address in places if x.data_ptr() != address or not x.is_contiguous()]


def replaced_error(name: str) -> ArgumentError:
    return ArgumentError(
        f"{name} has been moved, cast or replaced since shard(); do that before. "
        f"To set whole weights, use load_state_dict or `with pl.gathered(model):`. {MOVE_REMEDY}"
    )
