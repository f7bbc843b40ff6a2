"""The private attributes of torch and transformers that this folder needs, for want of public ones."""

import functools
import inspect
import itertools
import operator
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import _muon
from torch.utils import _python_dispatch

_COMPILED_CALL_MODULE = "torch._functorch._aot_autograd.runtime_wrappers"
_TRACKING_KEYS = functools.reduce(
    operator.or_,
    (
        torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key))
        for key in ("Python", "AutogradCPU", "ADInplaceOrView")
    ),
)


def parameter_dict(module: nn.Module) -> dict[str, Any]:
    """A module's own parameters by name. Writing here is several times cheaper than `setattr`, and runs no hooks."""
    return module._parameters


# A module's forward pre-hooks and forward hooks, each by the id of its handle.
forward_hooks: Callable[[nn.Module], tuple[Any, Any]] = operator.attrgetter("_forward_pre_hooks", "_forward_hooks")


def is_persistent(module: nn.Module, buffer_name: str) -> bool:
    """Whether a buffer is in the module's `state_dict()`."""
    return buffer_name not in module._non_persistent_buffers_set


def plain_name(name: str) -> str:
    """A tensor's name without what `torch.compile` adds to it."""
    return name.replace("_orig_mod.", "")


def hugging_face_init(module: Any) -> Callable[[nn.Module], object] | None:
    """The method with which a Hugging Face model initializes each of its modules, or None for any other module."""
    if hasattr(type(module), "_init_weights") and hasattr(module, "config"):
        return module._init_weights  # type: ignore[no-any-return]
    return None


def is_checking_compiled_call() -> bool:
    """Whether the attribute that asks is being read by the check of a compiled function's first call."""
    if torch.compiler.is_compiling() or not _python_dispatch.is_in_torch_dispatch_mode():
        return False
    callers = itertools.islice(traceback.walk_stack(sys._getframe()), 5)
    return any(frame.f_globals.get("__name__") == _COMPILED_CALL_MODULE for frame, _ in callers)


def is_converting_tensor() -> bool:
    """Whether the attribute that asks is being read by `Module.to`, or by torch's internals, to make a fake tensor."""
    reader = sys._getframe(2)
    return reader.f_code is nn.Module._apply.__code__ or reader.f_globals.get("__name__", "").startswith("torch._")


def in_compiler() -> bool:
    """Whether this thread is compiling. In torch 2.11, `is_compiling()` is true only in the code that is traced."""
    return torch._guards.CompileContext.try_get() is not None


def compile_only_inline(function: Any) -> None:
    """Have torch.compile trace a function as part of its caller, or else leave it and all that it calls eager.

    After a graph break in a loop, it would compile the function alone, with no guard on an argument that is a method
    of Tensor. The graph for `mul` would then run for `add` too, and `is_compiling()` be true for an eager caller.
    """
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def compile_methods_only_inline(*classes: type) -> None:
    """`compile_only_inline` for each method and property that these classes define."""
    for member in (member for cls in classes for member in vars(cls).values()):
        functions = (
            (member.fget, member.fset) if isinstance(member, property) else [getattr(member, "__func__", member)]
        )
        for function in filter(inspect.isfunction, functions):
            compile_only_inline(function)


def in_backward() -> bool:
    """Whether this thread is running a backward pass."""
    return torch._C._current_graph_task_id() != -1


def after_backward(callback: Callable[[], None]) -> None:
    """Call `callback` at the end of the backward pass that is running, unless that pass fails."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


# The number that this thread's next autograd node will get.
next_node_number: Callable[[], int] = torch._C._autograd._get_sequence_nr


def saved_tensors(outputs: Sequence[Tensor], first_node: int) -> Iterator[Tensor]:
    """What the nodes from that number on have saved for the outputs' backward pass. It runs no unpack hook."""
    pending: list[Any] = [x.grad_fn for x in outputs]
    seen = {None}
    while pending:
        node = pending.pop()
        if node in seen or node._sequence_nr() < first_node:
            continue
        seen.add(node)
        pending += [following for following, _ in node.next_functions]
        for name in _saved_names(node.__class__):
            with suppress(RuntimeError):  # a backward pass has freed them
                saved = getattr(node, name)
                packed = [each.data for each in (saved if isinstance(saved, tuple) else [saved]) if each is not None]
                yield from (x for x in packed if isinstance(x, Tensor))


@functools.lru_cache(1024)
def _saved_names(node_class: type) -> list[str]:
    return [name for name in dir(node_class) if name.startswith("_raw_saved_")]


def untracked() -> AbstractContextManager[None]:
    """A block whose operations are hidden from dispatch modes and from autograd.

    Selective checkpointing counts a block's operations, and ours differ between forward and recomputation. Also, a
    view that autograd does not track costs half as much.
    """
    return torch._C._ExcludeDispatchKeyGuard(_TRACKING_KEYS)


# A block in which subclasses of Tensor behave as ordinary tensors, and cost no more.
plain_tensors: Callable[[], AbstractContextManager[None]] = torch._C.DisableTorchFunctionSubclass

# How often a tensor has been written in place, other than through `.data` or by a fused optimizer.
version_of: Callable[[Tensor], int] = operator.attrgetter("_version")


def set_versions(tensors: list[Tensor], versions: list[int]) -> None:
    """Set the counters by which autograd notices that a saved tensor has changed."""
    torch._C._autograd._unsafe_set_version_counter(tensors, versions)  # type: ignore[arg-type]


def base_of(x: Tensor) -> Tensor | None:
    """The tensor that x is a view of, or None."""
    return x._base


def has_views(x: Tensor) -> bool:
    """Whether a view of x is alive, for an x that is in no autograd graph."""
    return x._use_count() > 1  # type: ignore[attr-defined,no-any-return]


def shares_storage(x: Tensor, other: Tensor) -> bool:
    """Whether the two are views of one allocation."""
    return torch._C._is_alias_of(x, other)  # type: ignore[attr-defined,no-any-return]


def has_hooks(x: Tensor) -> bool:
    """Whether anything is to be called with a tensor's gradient."""
    return bool(x._backward_hooks or x._post_accumulate_grad_hooks)


def set_innermost_step_hooks(optimizer: Any, before: Callable[..., Any], after: Callable[..., Any]) -> None:
    """Have these run just before and just after an optimizer's `step`, whatever other hooks it has."""
    pre_hooks, post_hooks = optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks
    pre_hooks[__name__], post_hooks[__name__] = before, after
    pre_hooks.move_to_end(__name__)
    post_hooks.move_to_end(__name__, last=False)


def muon_direction(update: Tensor, group: dict[str, Any]) -> Tensor:
    """The orthogonal matrix, in bf16, along which `torch.optim.Muon` moves a weight."""
    return _muon._zeropower_via_newtonschulz(update, group["ns_coefficients"], group["ns_steps"], group["eps"])


def muon_learning_rate(shape: tuple[int, ...], group: dict[str, Any]) -> float:
    """How far it moves a weight of this shape."""
    return _muon._adjust_lr(float(group["lr"]), group["adjust_lr_fn"], torch.Size(shape))


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Copy each source into its target, in one kernel if all are contiguous and of one dtype."""
    if targets:
        torch._foreach_copy_(targets, sources)


def add_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Add each source to its target, in one kernel if all are contiguous and of one dtype."""
    if targets:
        torch._foreach_add_(targets, sources)
