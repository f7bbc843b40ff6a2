"""The way into and out of the part of a layer that ranks compute apart.

Outside it every rank holds the same tensor and computes the same loss. So its gradient is whole already, and must not
be summed over the ranks, as that of `collectives` would be.
"""

# mypy: disable-error-code=no-untyped-call

from typing import Any

import torch
from torch import Tensor

from ..comm import Communicator
from ..comm.internal import key_of
from . import collectives, ops


class _Enter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, key: str) -> Tensor:
        ctx.key = key
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _Sum.apply(grad, ctx.key), None


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, key: str) -> Tensor:
        ctx.key = key
        return ops.all_reduce(x, key, "sum")  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _Enter.apply(grad, ctx.key), None


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, comm: Communicator, sizes: tuple[int, ...]) -> Tensor:
        ctx.key, ctx.own = key_of(comm), (sum(sizes[: comm.rank]), sizes[comm.rank])
        return collectives.all_gather(x, comm, dim=-1, sizes=None if min(sizes) == max(sizes) else sizes)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _Enter.apply(grad, ctx.key).narrow(-1, *ctx.own), None, None


def enter(x: Tensor, comm: Communicator) -> Tensor:
    """x as it is. Each rank will find only a part of its gradient, so those are summed."""
    return _Enter.apply(x, key_of(comm)) if x.requires_grad and torch.is_grad_enabled() else x


def leave_by_sum(partial: Tensor, comm: Communicator) -> Tensor:
    """The sum of all ranks' partial results, which may be overwritten."""
    if partial.requires_grad or torch.compiler.is_compiling() or type(partial) is not Tensor or partial.is_meta:
        return _Sum.apply(partial, key_of(comm))  # type: ignore[no-any-return]
    # Eager decoding: an operator would cost several times the call.
    return comm.all_reduce(partial.contiguous(), stream=ops.current_stream(comm))


def leave_by_joining(part: Tensor, comm: Communicator, sizes: tuple[int, ...]) -> Tensor:
    """All ranks' parts, joined along the last dimension."""
    return _Join.apply(part, comm, sizes)  # type: ignore[no-any-return]
