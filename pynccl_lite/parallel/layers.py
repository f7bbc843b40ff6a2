"""The mixins that `tensor_parallel` adds to a module's class, so that its forward pass works on sharded weights."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from ..comm import Communicator
from ..errors import ArgumentError
from .regions import copy_to_region, copy_to_replicas, gather_from_region, reduce_from_region
from .tp_shard import TPShard


class TPMixin(nn.Module):
    """The base of the mixins, and so of every module that `tensor_parallel` has changed."""

    tp_comm: Communicator
    tp_shards: dict[str, TPShard]  # by parameter name
    tp_style: Any  # the plan's style for this module

    @classmethod
    def mix_into(cls, module: nn.Module) -> None:
        """Change the module's class to one that derives from this mixin and from its present class."""
        module.__class__ = _mixed_class(cls, type(module))


def _make_mixed_class(mixin: Any, original: Any) -> type[TPMixin]:
    name = mixin.__name__.removesuffix("Mixin") + original.__name__  # such as ColwiseLinear
    return type(name, (mixin, original), {})


_mixed_class: Any = functools.cache(_make_mixed_class)


def is_transposed(module: nn.Module) -> bool:
    """Whether the weight is inputs x outputs, as in Hugging Face's Conv1D, which is GPT-2's linear layer."""
    return hasattr(module, "nf")


class ColwiseMixin(TPMixin):
    """For a linear layer that is split by its outputs."""

    tp_output_sizes: tuple[int, ...]  # of each rank

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = super().forward(copy_to_region(x, self.tp_comm))
        if self.tp_style.gather:
            return gather_from_region(y, self.tp_comm, self.tp_output_sizes)
        return y


class _ProductMixin(TPMixin):
    """For a linear layer whose own forward cannot be used."""

    weight: Tensor
    bias: Tensor | None

    def product(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """The matrix product, which a float8 layer overrides."""
        return nn.functional.linear(x, weight, bias)


class KeyValueMixin(_ProductMixin):
    """For a linear layer that is split by its outputs, and has key-value heads that other ranks hold too.

    Each of those ranks uses a head for other queries, so the gradients of its weights must be summed.
    """

    def forward(self, x: Tensor) -> Tensor:
        comm, shard = self.tp_comm, self.tp_shards["weight"]
        weight = copy_to_replicas(self.weight, comm, shard)
        bias = None if self.bias is None else copy_to_replicas(self.bias, comm, self.tp_shards["bias"])
        return self.product(copy_to_region(x, comm), weight if shard.dim == 0 else weight.t(), bias)


class RowwiseMixin(_ProductMixin):
    """For a linear layer that is split by its inputs. The bias is added once: to the sum, or to one of its terms."""

    def forward(self, x: Tensor) -> Tensor:
        shard = self.tp_shards["weight"]
        if self.tp_style.split_input:
            start, stop = shard.ranges[0]
            x = copy_to_region(x, self.tp_comm)[..., start:stop]
        weight = self.weight if shard.dim == 1 else self.weight.t()
        y = self.product(x, weight)
        if self.tp_style.reduce:
            y = reduce_from_region(y, self.tp_comm)
        else:
            self._refuse_gradients(y)
        if self.bias is None or not (self.tp_style.reduce or self.tp_comm.rank == 0):
            return y
        return y + self.bias.to(y.dtype)  # under autocast the two dtypes differ

    def _refuse_gradients(self, term: Tensor) -> None:
        """Autograd misses a communicator's own sum, and `parallel.all_reduce` would count the loss once a rank."""
        trains_bias = self.bias is not None and self.bias.requires_grad and torch.is_grad_enabled()
        if term.requires_grad or trains_bias:
            raise ArgumentError(
                "a layer split by Rowwise(reduce=False) was called with gradients on, "
                "expected torch.no_grad() or torch.inference_mode(); to train it, use Rowwise()"
            )


class VocabularyMixin(TPMixin):
    """For an embedding that is split by its rows."""

    def forward(self, ids: Tensor) -> Tensor:
        shard = self.tp_shards["weight"]
        vocabulary_size = shard.full_shape[0]
        start, stop = shard.ranges[0]
        is_local = (ids >= start) & (ids < stop)
        # Another rank's token reads row 0, and is then masked. A token outside the vocabulary reads a row that does
        # not exist, so that it fails on all ranks, as it would in the full table.
        other_rows = (ids // vocabulary_size).abs() * vocabulary_size
        embedded = super().forward(torch.where(is_local, ids - start, other_rows))
        return reduce_from_region(embedded.masked_fill(~is_local.unsqueeze(-1), 0), self.tp_comm)


class ReplicatedMixin(TPMixin):
    """For a module inside a region that keeps its full parameters, whose gradients must then be summed.

    Its forward runs on a proxy that has the same attributes, but reads each parameter through `copy_to_region`.
    Swapping the parameters during the call would be simpler, but compiled checkpointing forbids side effects.
    """

    @classmethod
    def mix_into(cls, module: nn.Module) -> None:
        proxy = object.__new__(_mixed_class(_ProxyMixin, type(module)))
        object.__setattr__(proxy, "__dict__", vars(module))
        vars(module)["tp_proxy"] = proxy
        super().mix_into(module)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.tp_proxy.forward(*args, **kwargs)  # type: ignore[union-attr]


class _ProxyMixin(TPMixin):
    """For the proxy of a replicated module."""

    def __getattr__(self, name: str) -> Any:
        parameter = self._parameters.get(name)
        if parameter is None:
            return super().__getattr__(name)
        return copy_to_region(parameter, self.tp_comm)
