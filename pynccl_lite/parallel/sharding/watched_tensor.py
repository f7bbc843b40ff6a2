"""The base of the tensors whose every use we look at. They are ordinary tensors that have been given a new class."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import private_api
from . import elementwise
from .rewrapping import lend_class, set_is_param


class WatchedTensor(Tensor):
    """Hands each operation to `run`, except inside compiled code."""

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        with private_api.plain_tensors():
            if torch.compiler.is_dynamo_compiling():
                return function(*args, **kwargs)
            name = elementwise.name_of(function)
            if name in ("data", "detach") and private_api.is_checking_compiled_call():
                return function(*args, **kwargs)
            result = cls.run(name, function, args, kwargs)
            return lend_class(args[0], result) if function is Tensor.detach else result

    @staticmethod
    def run(name: str, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Call the function, for which all tensors are ordinary ones meanwhile."""
        raise NotImplementedError

    # A compiled function's first call refuses a subclass of Tensor, unless it is a Parameter with ordinary `.data`.
    # This attribute is what makes `isinstance(x, Parameter)` true.
    @property
    def _is_param(self) -> bool:
        return vars(self).get("_is_param") or private_api.is_checking_compiled_call()

    @_is_param.setter
    def _is_param(self, value: bool) -> None:
        set_is_param(self, value)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        values = self.detach().clone()
        return nn.Parameter(values, self.requires_grad) if vars(self).get("_is_param") else values


private_api.compile_methods_only_inline(WatchedTensor)
