"""The way into and out of a tensor-parallel region: the part of a layer where each rank computes with its own shard.

Outside a region, every rank holds the same tensor and computes the same loss. So the gradient there is complete
already, and must not be summed over the ranks, as the functions of `collectives` would sum it.
"""

# mypy: disable-error-code=no-untyped-call

from typing import Any

import torch
from torch import Tensor

from ..comm import Communicator
from ..comm.internal import key_of
from . import collectives, ops
from .tp_shard import TPShard


class _CopyToRegion(torch.autograd.Function):
    """The identity in forward, and an all-reduce in backward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, key: str) -> Tensor:
        ctx.key = key
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _ReduceFromRegion.apply(grad, ctx.key), None


class _ReduceFromRegion(torch.autograd.Function):
    """An all-reduce in forward, and the identity in backward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, key: str) -> Tensor:
        ctx.key = key
        return ops.all_reduce(x, key, "sum")  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _CopyToRegion.apply(grad, ctx.key), None


class _GatherFromRegion(torch.autograd.Function):
    """An all-gather along the last dimension in forward, and this rank's slice in backward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, comm: Communicator, sizes: tuple[int, ...]) -> Tensor:
        ctx.key = key_of(comm)
        ctx.start, ctx.length = sum(sizes[: comm.rank]), sizes[comm.rank]
        return collectives.all_gather(x, comm, dim=-1, sizes=None if min(sizes) == max(sizes) else sizes)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _CopyToRegion.apply(grad, ctx.key).narrow(-1, ctx.start, ctx.length), None, None


class _CopyToReplicas(torch.autograd.Function):
    """The identity in forward. In backward, each replicated range of a shard is summed over the ranks that hold it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, comm: Communicator, shard: TPShard) -> Tensor:
        ctx.key, ctx.rank, ctx.world_size = key_of(comm), comm.rank, comm.world_size
        ctx.dim, ctx.lengths, ctx.replicas = shard.dim, shard.lengths, shard.replicas
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        parts = list(grad.split(ctx.lengths, ctx.dim))
        for index, count in enumerate(ctx.replicas):
            if count > 1:
                # All ranks sum all heads, with zeros for those they lack. That is small beside the activations, and
                # saves a communicator for each head, which graphs would have to capture too.
                head = ctx.rank // count
                all_heads = grad.new_zeros(ctx.world_size // count, *parts[index].shape)
                all_heads[head] = parts[index]
                parts[index] = _ReduceFromRegion.apply(all_heads, ctx.key)[head]
        return torch.cat(parts, ctx.dim), None, None


def copy_to_region(x: Tensor, comm: Communicator) -> Tensor:
    """Return x as it is. Each rank will find only a part of its gradient, so the backward pass sums those."""
    if x.requires_grad and torch.is_grad_enabled():
        return _CopyToRegion.apply(x, key_of(comm))  # type: ignore[no-any-return]
    return x


def copy_to_replicas(x: Tensor, comm: Communicator, shard: TPShard) -> Tensor:
    """Return a parameter as it is. The backward pass gives all replicas of a range the sum of their gradients."""
    if x.requires_grad and torch.is_grad_enabled():
        return _CopyToReplicas.apply(x, comm, shard)  # type: ignore[no-any-return]
    return x


def reduce_from_region(partial: Tensor, comm: Communicator) -> Tensor:
    """Return the sum of all ranks' partial results. It may overwrite `partial`."""
    if partial.requires_grad or torch.compiler.is_compiling() or type(partial) is not Tensor or partial.is_meta:
        return _ReduceFromRegion.apply(partial, key_of(comm))  # type: ignore[no-any-return]
    # This is eager decoding, where going through an operator would cost several times the call itself.
    return comm.all_reduce(partial.contiguous(), stream=ops.ordered_stream(comm))


def gather_from_region(part: Tensor, comm: Communicator, sizes: tuple[int, ...]) -> Tensor:
    """Return all ranks' parts, concatenated along the last dimension. `sizes` are their lengths there."""
    return _GatherFromRegion.apply(part, comm, sizes)  # type: ignore[no-any-return]
