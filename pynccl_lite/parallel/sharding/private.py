"""What sharding needs of torch that has no public name."""

import functools
import operator
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

_OBSERVERS = functools.reduce(
    operator.or_,
    (
        torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key))
        for key in ("Python", "AutogradCPU", "ADInplaceOrView")
    ),
)


def slots_of(module: nn.Module) -> dict[str, Any]:
    """Its parameters by name. Writing here is several times cheaper than `setattr`, and runs no hooks."""
    return module._parameters


def is_saved(module: nn.Module, buffer: str) -> bool:
    return buffer not in module._non_persistent_buffers_set


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def after_backward(callback: Callable[[], None]) -> None:
    """Call it at the end of the backward pass that is running, unless that fails."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def unobserved() -> AbstractContextManager[None]:
    """Hides operations from dispatch modes and from autograd.

    Selective checkpointing counts a block's operations, and ours differ between forward and recomputation. And a view
    that autograd does not track costs half as much.
    """
    return torch._C._ExcludeDispatchKeyGuard(_OBSERVERS)


def version_of(x: Tensor) -> int:
    """How often it has been written in place, other than through `.data` or by a fused optimizer."""
    return x._version


def set_version(x: Tensor, version: int) -> None:
    torch._C._autograd._unsafe_set_version_counter((x,), (version,))


def base_of(x: Tensor) -> Tensor | None:
    return x._base


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets:
        torch._foreach_copy_(targets, sources)


def add_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets:
        torch._foreach_add_(targets, sources)
