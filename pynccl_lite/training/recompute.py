"""Activation checkpointing of a module, in place, so that its names stay."""

import functools
import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts, noop_context_fn

from ..errors import ArgumentError

_COSTLY = (
    *("mm", "addmm", "bmm", "_scaled_mm", "_scaled_dot_product_flash_attention_for_cpu"),
    *(f"_scaled_dot_product_{kind}_attention" for kind in ("flash", "efficient", "cudnn")),
)


def costly_operators() -> list[Any]:
    """Matrix products and attention."""
    return [getattr(torch.ops.aten, name).default for name in _COSTLY]


def overloads(operators: Iterable[Any]) -> list[Any]:
    """`torch.ops.aten.mm` stands for all of its kind."""
    found = []
    for each in operators if isinstance(operators, Iterable) and not callable(operators) else [operators]:
        if not (hasattr(each, "overloads") or hasattr(each, "overloadpacket")):
            raise ArgumentError(f"no_recompute_ops has {each!r}, expected operators such as torch.ops.aten.mm.default")
        found += [each] if hasattr(each, "overloadpacket") else [getattr(each, name) for name in each.overloads()]
    return found


def recompute(module: nn.Module, kept: list[Any]) -> None:
    """The backward pass runs its forward pass again, but for the operators whose results are `kept`."""
    forward = module.forward
    contexts = functools.partial(create_selective_checkpoint_contexts, kept) if kept else noop_context_fn
    cache = getattr(sys.modules.get("transformers.cache_utils"), "Cache", ())

    @functools.wraps(forward)
    def checkpointed(*args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        # The second run would add its keys to a Hugging Face cache again.
        args = tuple(None if isinstance(each, cache) else each for each in args)
        kwargs = {key: None if isinstance(each, cache) else each for key, each in kwargs.items()}
        return checkpoint(functools.partial(forward, **kwargs), *args, use_reentrant=False, context_fn=contexts)

    module.forward = checkpointed
