"""Collectives that return a new tensor, and that autograd and `torch.compile` go through.

The gradient is that of the sum of all ranks' losses, so a backward pass makes collectives too, and all must run it.
"""

import torch
from torch import Tensor

from ..comm import Communicator
from ..comm.internal import key_of
from ..comm.ops.reductions import reduce_op_name
from ..errors import ArgumentError
from . import ops
from .ops import Sizes


def all_reduce(x: Tensor, comm: Communicator, *, op: object = "sum") -> Tensor:
    """Reduce a tensor over all ranks, on torch's current stream.

    Args:
        x: This rank's tensor, of any strides. It is left as it is.
        comm: The ranks to reduce over.
        op: The reduction, as for `Communicator.all_reduce`. Only "sum" and "avg" have a gradient.

    Returns:
        A new tensor of x's shape.

    Raises:
        ArgumentError: An argument is unusable, x needs a gradient that `op` has not, or the call is in a `group()`.
    """
    _check_types("all_reduce", x, comm)
    return ops.all_reduce(x, key_of(comm), _checked_reduction("all_reduce", x, op))  # type: ignore[no-any-return]


def all_gather(x: Tensor, comm: Communicator, *, dim: int = 0, sizes: Sizes = None) -> Tensor:
    """Concatenate all ranks' tensors, on torch's current stream.

    Args:
        x: This rank's tensor, of any strides. A scalar counts as a vector of one element.
        comm: The ranks to gather from.
        dim: The dimension to concatenate along.
        sizes: Each rank's length along `dim`, if those differ.

    Returns:
        A new tensor with the ranks' tensors in rank order.

    Raises:
        ArgumentError: An argument is unusable, or the call is in a `group()`.
    """
    _check_types("all_gather", x, comm)
    rows = _move_to_front("all_gather", x if x.ndim else x.unsqueeze(0), dim)
    gathered = ops.all_gather(rows, key_of(comm), comm.rank, comm.world_size, _checked_sizes(sizes))
    return _move_back(gathered, dim)


def reduce_scatter(x: Tensor, comm: Communicator, *, op: object = "sum", dim: int = 0, sizes: Sizes = None) -> Tensor:
    """Reduce a tensor over all ranks and give each rank one part of the result, on torch's current stream.

    Args:
        x: This rank's tensor, of any strides. It is left as it is.
        comm: The ranks to reduce over.
        op: The reduction, as for `Communicator.all_reduce`. Only "sum" and "avg" have a gradient.
        dim: The dimension to split along.
        sizes: The length of each rank's part. By default the parts are equal.

    Returns:
        This rank's part, as a new tensor.

    Raises:
        ArgumentError: An argument is unusable, x needs a gradient that `op` has not, or the call is in a `group()`.
    """
    _check_types("reduce_scatter", x, comm)
    rows = _move_to_front("reduce_scatter", x, dim)
    reduction = _checked_reduction("reduce_scatter", x, op)
    part = ops.reduce_scatter(rows, key_of(comm), reduction, comm.rank, comm.world_size, _checked_sizes(sizes))
    return _move_back(part, dim)


def all_to_all(
    x: Tensor, comm: Communicator, *, dim: int = 0, send_sizes: Sizes = None, recv_sizes: Sizes = None
) -> Tensor:
    """Send rank r the r-th part of a tensor, on torch's current stream.

    Args:
        x: This rank's tensor, of any strides.
        comm: The ranks to exchange with.
        dim: The dimension to split and concatenate along.
        send_sizes: The length of the part for each rank. By default the parts are equal.
        recv_sizes: The length of the part from each rank.

    Returns:
        A new tensor with the received parts in rank order.

    Raises:
        ArgumentError: An argument is unusable, or the call is in a `group()`.
    """
    _check_types("all_to_all", x, comm)
    rows = _move_to_front("all_to_all", x, dim)
    received = ops.all_to_all(rows, key_of(comm), _checked_sizes(send_sizes), _checked_sizes(recv_sizes))
    return _move_back(received, dim)


def _check_types(op_name: str, x: object, comm: object) -> None:
    if not (isinstance(x, Tensor) and isinstance(comm, Communicator)):
        got = f"a {type(x).__name__} and a {type(comm).__name__}"
        raise ArgumentError(f"{op_name}: got {got}, expected a torch tensor and a Communicator")


def _checked_reduction(op_name: str, x: Tensor, op: object) -> str:
    name = op if isinstance(op, str) else str(reduce_op_name(op))
    if name in ("prod", "max", "min") and x.requires_grad and torch.is_grad_enabled():
        raise ArgumentError(f"{op_name}: op is {name!r}, which has no gradient; expected 'sum' or 'avg', or x.detach()")
    return name


def _checked_sizes(sizes: Sizes) -> Sizes:
    if sizes is None:
        return None
    if hasattr(sizes, "tolist"):
        sizes = sizes.tolist()
    if not (isinstance(sizes, (list, tuple)) and all(isinstance(size, int) for size in sizes)):
        raise ArgumentError(f"sizes are {sizes!r}, expected a list of integers, one a rank")
    return sizes


def _move_to_front(op_name: str, x: Tensor, dim: int) -> Tensor:
    """The operators act on the first dimension."""
    if not (isinstance(dim, int) and -x.ndim <= dim < x.ndim):
        raise ArgumentError(f"{op_name}: dim is {dim!r}, expected one of x, which has {x.ndim} dimensions")
    return x.movedim(dim, 0) if dim else x


def _move_back(rows: Tensor, dim: int) -> Tensor:
    return rows.movedim(0, dim).contiguous() if dim else rows
