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
    """x reduced over all ranks. Only "sum" and "avg" have a gradient."""
    _check("all_reduce", x, comm)
    return ops.all_reduce(x, key_of(comm), _checked_op("all_reduce", x, op))  # type: ignore[no-any-return]


def all_gather(x: Tensor, comm: Communicator, *, dim: int = 0, sizes: Sizes = None) -> Tensor:
    """All ranks' x, joined along `dim`. `sizes` are their lengths there, if those differ."""
    _check("all_gather", x, comm)
    rows = _first("all_gather", x if x.ndim else x.unsqueeze(0), dim)
    return _back(ops.all_gather(rows, key_of(comm), comm.rank, comm.world_size, _listed(sizes)), dim)


def reduce_scatter(x: Tensor, comm: Communicator, *, op: object = "sum", dim: int = 0, sizes: Sizes = None) -> Tensor:
    """This rank's part, along `dim`, of x reduced over all ranks."""
    _check("reduce_scatter", x, comm)
    rows, name = _first("reduce_scatter", x, dim), _checked_op("reduce_scatter", x, op)
    return _back(ops.reduce_scatter(rows, key_of(comm), name, comm.rank, comm.world_size, _listed(sizes)), dim)


def all_to_all(
    x: Tensor, comm: Communicator, *, dim: int = 0, send_sizes: Sizes = None, recv_sizes: Sizes = None
) -> Tensor:
    """Send rank r the r-th part of x along `dim`, and join the parts received along it."""
    _check("all_to_all", x, comm)
    rows = _first("all_to_all", x, dim)
    return _back(ops.all_to_all(rows, key_of(comm), _listed(send_sizes), _listed(recv_sizes)), dim)


def _check(doing: str, x: object, comm: object) -> None:
    if not (isinstance(x, Tensor) and isinstance(comm, Communicator)):
        got = f"a {type(x).__name__} and a {type(comm).__name__}"
        raise ArgumentError(f"{doing}: got {got}, expected a torch tensor and a Communicator")


def _checked_op(doing: str, x: Tensor, op: object) -> str:
    name = op if isinstance(op, str) else str(reduce_op_name(op))
    if name in ("prod", "max", "min") and x.requires_grad and torch.is_grad_enabled():
        raise ArgumentError(f"{doing}: op is {name!r}, which has no gradient; expected 'sum' or 'avg', or x.detach()")
    return name


def _listed(sizes: Sizes) -> Sizes:
    sizes = sizes.tolist() if hasattr(sizes, "tolist") else sizes  # type: ignore[union-attr]
    if sizes is not None and not (isinstance(sizes, (list, tuple)) and all(isinstance(size, int) for size in sizes)):
        raise ArgumentError(f"sizes are {sizes!r}, expected a list of integers, one a rank")
    return sizes


def _first(doing: str, x: Tensor, dim: int) -> Tensor:
    if not (isinstance(dim, int) and -x.ndim <= dim < x.ndim):
        raise ArgumentError(f"{doing}: dim is {dim!r}, expected one of x, which has {x.ndim} dimensions")
    return x.movedim(dim, 0) if dim else x


def _back(rows: Tensor, dim: int) -> Tensor:
    return rows.movedim(0, dim).contiguous() if dim else rows
