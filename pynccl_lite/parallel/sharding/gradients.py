"""What a training loop does with a sharded model's gradients: `no_sync` and `clip_grad_norm_`."""

from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Real

import torch
from torch import Tensor, nn

from ...errors import ArgumentError
from .registry import engine_of, layout_of, required_engine


@contextmanager
def no_sync(model: nn.Module) -> Iterator[None]:
    """A block whose backward passes only accumulate gradients. The first backward pass after it averages them all.

    That holds at stages 0 and 1. From stage 2 there is no room for unsharded gradients, so each pass still reduces.

    Args:
        model: The model that was given to `shard`.

    Returns:
        A context manager.

    Raises:
        ArgumentError: The model is not sharded.
    """
    reducer = required_engine(model, "no_sync").reducer
    was_syncing = reducer.sync
    reducer.sync = False
    try:
        yield
    finally:
        reducer.sync = was_syncing


@torch.no_grad()
def clip_grad_norm_(model: nn.Module, max_norm: float, norm_type: float = 2.0) -> Tensor:
    """Clip the gradients in place, by their norm over all ranks. Every rank calls it. It never waits for the GPU.

    Args:
        model: A model that is sharded, tensor-parallel, both or neither.
        max_norm: The norm to scale the gradients down to, if theirs is larger.
        norm_type: The p of the p-norm. It may be infinite.

    Returns:
        The norm before clipping, as a scalar on the model's device. It is the same on all ranks.

    Raises:
        ArgumentError: A number is not positive, the gradients are not averaged yet, or the call is inside `gathered`.
    """
    if not all(isinstance(number, Real) and float(number) > 0 for number in (max_norm, norm_type)):
        raise ArgumentError(f"clip_grad_norm_: got {max_norm!r} and {norm_type!r}, expected two positive numbers")
    layout = layout_of(model, "clip_grad_norm_")
    engine = engine_of(model, "clip_grad_norm_")
    if engine:
        engine.reducer.require_finished("clip_grad_norm_")
    return layout.clip_gradients(float(max_norm), float(norm_type))
