"""Letting `nn.Parameter(x)` take one of our subclasses of Parameter, as `weight_norm` has it do.

It insists that `x.detach()` has x's class, and then sets `_is_param` on that. So for this caller alone, the alias
borrows the class until then.
"""

import sys

import torch
from torch import Tensor, nn

from .. import private_api


def lend_class(x: Tensor, alias: Tensor) -> Tensor:
    """Return `alias`, the result of `x.detach()`. Call it from the outermost function that implements that."""
    if not torch.compiler.is_compiling() and (caller := sys._getframe(2)).f_code is nn.Parameter.__new__.__code__:  # noqa: SLF001
        vars(alias)["own_class"] = caller.f_locals["cls"] if type(alias) is Tensor else type(alias)
        alias.__class__ = type(x)
    return alias


def set_is_param(x: Tensor, value: bool) -> None:
    """The setter of `_is_param`."""
    x.__class__ = vars(x).pop("own_class", type(x))
    vars(x)["_is_param"] = value


private_api.compile_only_inline(lend_class)
