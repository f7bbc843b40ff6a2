"""Matrix products in float8, by torchao, in layers that stay where tensor parallelism and sharding know them."""

import dataclasses
import functools
import importlib.util
import re
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import ArgumentError
from ..parallel.layers import Split

_MULTIPLE, _CAPABILITY = 16, (8, 9)


class Float8Linear(nn.Linear):
    """Its weight keeps its dtype, and is scaled and cast for each product."""

    float8_product: Any
    float8_configs: tuple[Any, Any]

    def product(self, x: Tensor, weight: Tensor) -> Tensor:
        return self.float8_product.apply(x, weight.t(), *self.float8_configs)  # type: ignore[no-any-return]

    def forward(self, x: Tensor) -> Tensor:
        y = self.product(x, self.weight)
        return y if self.bias is None else y + self.bias.to(y.dtype)


@functools.cache
def _in_float8(kind: Any) -> Any:
    """One class for all like layers, or each would be compiled anew."""
    if kind is nn.Linear:
        return Float8Linear
    return type(f"Float8{kind.__name__}", (kind, Float8Linear), {"product": Float8Linear.product})


def require_hardware(device: torch.device) -> None:
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < _CAPABILITY:
        found = "the CPU" if device.type != "cuda" else torch.cuda.get_device_name(device)
        raise ArgumentError(f"float8_recipe needs a GPU of compute capability 8.9 or later, and this is {found}")
    if importlib.util.find_spec("torchao") is None:
        raise ArgumentError("float8_recipe needs torchao: install it, or the extra 'fp8'")


def convert(model: nn.Module, recipe: str, pattern: str) -> None:
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training
    from torchao.float8.float8_linear import matmul_with_hp_or_float8_args  # private

    linears = {
        path: each for path, each in model.named_modules() if isinstance(each, nn.Linear) and ".lora_" not in path
    }
    if not (chosen := {path: layer for path, layer in linears.items() if re.search(pattern, path)}):
        names = f"such as {', '.join(list(linears)[:3])}" if linears else "and the model has none"
        raise ArgumentError(f"float8_filter is {pattern!r}, expected it to match some nn.Linear, {names}")
    for path, layer in chosen.items():
        if any(size % _MULTIPLE for size in layer.weight.shape):
            shape = " x ".join(map(str, layer.weight.shape))
            raise ArgumentError(
                f"{path} is {shape}, expected multiples of 16 for float8; leave it out of float8_filter"
            )
        if type(layer) is not nn.Linear and not (isinstance(layer, Split) and nn.Linear in type(layer).__bases__):
            raise ArgumentError(
                f"{path} is a {type(layer).__name__}, expected nn.Linear; leave it out of float8_filter"
            )
    # The gradient of a weight is a sum over the tokens, whose number need be no multiple.
    config = dataclasses.replace(Float8LinearConfig.from_recipe_name(recipe), pad_inner_dim=True)
    theirs = convert_to_float8_training(nn.Linear(_MULTIPLE, _MULTIPLE, device="meta"), config=config)
    for layer in chosen.values():
        layer.__class__ = _in_float8(type(layer))  # type: ignore[arg-type]
        vars(layer).update(
            float8_product=matmul_with_hp_or_float8_args, float8_configs=(theirs.linear_mm_config, config)
        )
