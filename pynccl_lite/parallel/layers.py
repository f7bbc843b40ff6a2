"""What `tensor_parallel` mixes into a module's class, so that its forward pass works on a share of its weights."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from ..comm import Communicator
from .regions import enter, leave_by_joining, leave_by_sum
from .shares import Share


class Split(nn.Module):
    tp_comm: Communicator
    tp_shares: dict[str, Share]  # by parameter name
    tp_style: Any

    @classmethod
    def mix_into(cls, module: nn.Module) -> None:
        module.__class__ = _mixed(cls, type(module))


def _new_class(mixin: Any, original: Any) -> type[Split]:
    return type(mixin.__name__ + original.__name__, (mixin, original), {})


_mixed: Any = functools.cache(_new_class)


def is_transposed(module: nn.Module) -> bool:
    """Hugging Face's Conv1D, GPT-2's linear layer, keeps its weight as inputs x outputs."""
    return hasattr(module, "nf")


class Colwise(Split):
    tp_lengths: tuple[int, ...]

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = super().forward(enter(x, self.tp_comm))
        return leave_by_joining(y, self.tp_comm, self.tp_lengths) if self.tp_style.gather else y


class Rowwise(Split):
    weight: Tensor
    bias: Tensor | None

    def product(self, x: Tensor, weight: Tensor) -> Tensor:
        """A float8 layer has its own."""
        return nn.functional.linear(x, weight)

    def forward(self, x: Tensor) -> Tensor:
        if self.tp_style.split_input:
            ((start, stop),) = self.tp_shares["weight"].ranges
            x = enter(x, self.tp_comm)[..., start:stop]
        weight = self.weight if self.tp_shares["weight"].dim == 1 else self.weight.t()
        y = leave_by_sum(self.product(x, weight), self.tp_comm)
        return y if self.bias is None else y + self.bias.to(y.dtype)  # under autocast the two differ


class Vocabulary(Split):
    def forward(self, ids: Tensor) -> Tensor:
        (total, _), _, ((start, stop),) = self.tp_shares["weight"]
        mine = (ids >= start) & (ids < stop)
        # Another rank's token reads row 0. One that no rank has must fail on all, as it would in the whole table.
        rows = torch.where(mine, ids - start, (ids // total).abs() * total)
        return leave_by_sum(super().forward(rows).masked_fill(~mine.unsqueeze(-1), 0), self.tp_comm)


class Replicated(Split):
    """Its forward runs on a twin with the same attributes, to which parameters come through `enter`.

    Swapping them for a while would be simpler, but a checkpoint that is being compiled may change nothing.
    """

    @classmethod
    def mix_into(cls, module: nn.Module) -> None:
        vars(module)["tp_twin"] = twin = object.__new__(_mixed(_Twin, type(module)))
        object.__setattr__(twin, "__dict__", vars(module))
        super().mix_into(module)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.tp_twin.forward(*args, **kwargs)  # type: ignore[union-attr]


class _Twin(Split):
    def __getattr__(self, name: str) -> Any:
        parameter = self._parameters.get(name)
        return super().__getattr__(name) if parameter is None else enter(parameter, self.tp_comm)
