"""The collectives as torch operators, `torch.ops.pynccl_lite.*`, each with its shape rule and its gradient.

They act on the first dimension. A communicator comes as its key, with its rank and size spelt out where a shape
depends on them: torch caches compiled graphs on disk, and the same key means another communicator in another run.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._library.effects import EffectType  # private, as is `register_effect`
from torch.utils.checkpoint import create_selective_checkpoint_contexts

from ..comm import Communicator, internal
from ..errors import ArgumentError, ClosedError

Sizes = Sequence[int] | None


def current_stream(comm: Communicator) -> Any:
    """As a `stream=` argument, for a call that torch's next operation reads, whatever `change_state` has chosen."""
    if internal.is_grouping(comm):
        raise ArgumentError(
            "a functional collective, or a split or sharded layer, needs its result at once, so not inside group()"
        )
    return torch.cuda.current_stream(comm.device) if internal.has_chosen_stream(comm) else None


def _run(key: str, call: Callable[..., Tensor], x: Tensor, **options: Any) -> Tensor:
    if (comm := internal.with_key(key)) is None:
        raise ClosedError(f"{call.__name__}: the communicator is gone; keep it until the backward pass is over")
    return call(comm, x.contiguous(), stream=current_stream(comm), **options)


def _rows(x: Tensor, rows: int) -> Tensor:
    return x.new_empty((rows, *x.shape[1:]))


@torch.library.custom_op("pynccl_lite::all_reduce", mutates_args=())
def all_reduce(x: Tensor, key: str, op: str) -> Tensor:
    return _run(key, Communicator.all_reduce, x, op=op, out=x.new_empty(x.shape))


@torch.library.custom_op("pynccl_lite::all_gather", mutates_args=())
def all_gather(x: Tensor, key: str, rank: int, size: int, sizes: Sizes) -> Tensor:
    return _run(key, Communicator.all_gather, x, sizes=sizes)


@torch.library.custom_op("pynccl_lite::reduce_scatter", mutates_args=())
def reduce_scatter(x: Tensor, key: str, op: str, rank: int, size: int, sizes: Sizes) -> Tensor:
    return _run(key, Communicator.reduce_scatter, x, op=op, sizes=sizes)


@torch.library.custom_op("pynccl_lite::all_to_all", mutates_args=())
def all_to_all(x: Tensor, key: str, send_sizes: Sizes, recv_sizes: Sizes) -> Tensor:
    return _run(key, Communicator.all_to_all, x, send_sizes=send_sizes, recv_sizes=recv_sizes)


def operators() -> list[Any]:
    names = "all_reduce", "all_gather", "reduce_scatter", "all_to_all"
    return [getattr(torch.ops.pynccl_lite, name).default for name in names]


def save_collectives() -> Any:
    """A `context_fn` for torch's `checkpoint`, with which recomputing makes no collective again.

    Under `torch.compile`, torch 2.13 fails on a checkpoint that would recompute one.
    """
    return create_selective_checkpoint_contexts(operators())


def _define(operator: Any, shape: Callable[..., Tensor], gradient: Callable[..., Tensor]) -> None:
    """`gradient` takes the result's gradient in the place of x."""

    def remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.arguments, ctx.comm = inputs[1:], internal.with_key(inputs[1])

    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return gradient(grad, *ctx.arguments), *[None] * len(ctx.arguments)

    operator.register_fake(shape)
    operator.register_autograd(backward, setup_context=remember)
    # Or else the compiler may drop, merge or reorder calls, and differently on ranks whose programs differ.
    operator.register_effect(EffectType.ORDERED)


_define(all_reduce, lambda x, *_: x.new_empty(x.shape), all_reduce)
_define(
    all_gather,
    lambda x, key, rank, size, sizes: _rows(x, x.shape[0] * size if sizes is None else sum(sizes)),
    lambda grad, key, *place: reduce_scatter(grad, key, "sum", *place),
)
_define(
    reduce_scatter,
    lambda x, key, op, rank, size, sizes: _rows(x, x.shape[0] // size if sizes is None else sizes[rank]),
    lambda grad, key, op, rank, size, sizes: all_gather(grad / size if op == "avg" else grad, key, rank, size, sizes),
)
_define(
    all_to_all,
    lambda x, key, send_sizes, recv_sizes: _rows(x, x.shape[0] if recv_sizes is None else sum(recv_sizes)),
    lambda grad, key, send_sizes, recv_sizes: all_to_all(grad, key, recv_sizes, send_sizes),
)
