"""Matrix products in float8, by torchao.

torchao would replace the layers. Here they only change their class, so tensor parallelism and sharding still know them.
"""

import dataclasses
import functools
import importlib.util
import re
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import ArgumentError
from ..parallel.layers import TPMixin

_SIZE_MULTIPLE = 16
_LEAST_CAPABILITY = (8, 9)


class Float8Linear(nn.Linear):
    """A linear layer whose weight keeps its dtype, and is scaled and cast to float8 for each product."""

    float8_product: Any
    float8_configs: tuple[Any, Any]

    def product(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """Multiply in float8. A tensor-parallel layer calls this for its local product.

        Args:
            x: The input.
            weight: The weight, or this rank's shard of it.
            bias: What to add to the product, if anything.

        Returns:
            `x @ weight.T + bias`.
        """
        y: Tensor = self.float8_product.apply(x, weight.t(), *self.float8_configs)
        return y if bias is None else y + bias.to(y.dtype)

    def forward(self, x: Tensor) -> Tensor:
        """Apply the layer.

        Args:
            x: The input.

        Returns:
            The product, plus the bias if there is one.
        """
        return self.product(x, self.weight, self.bias)


@functools.cache
def _float8_class(layer_class: Any) -> Any:
    """Layers of one class must still share a class afterwards, or each would be compiled anew."""
    if layer_class is nn.Linear:
        return Float8Linear
    return type(f"Float8{layer_class.__name__}", (layer_class, Float8Linear), {"product": Float8Linear.product})


def require_hardware(device: torch.device) -> None:
    """Check that float8 can be used.

    Args:
        device: Where the model will run.

    Raises:
        ArgumentError: If the device has no float8 products, or torchao is not installed.
    """
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < _LEAST_CAPABILITY:
        found = "the CPU" if device.type != "cuda" else torch.cuda.get_device_name(device)
        raise ArgumentError(f"float8_recipe needs a GPU of compute capability 8.9 or later, and this is {found}")
    if importlib.util.find_spec("torchao") is None:
        raise ArgumentError("float8_recipe needs torchao: install it, or the extra 'fp8'")


def convert(model: nn.Module, recipe: str, pattern: str) -> None:
    """Make some of a model's linear layers multiply in float8, in place. LoRA adapters are left out.

    Args:
        model: The model, after any tensor parallelism.
        recipe: The name of one of torchao's recipes.
        pattern: A regular expression that is searched for in the layers' names.

    Raises:
        ArgumentError: If no layer matches, or one that does has the wrong shape or class.
    """
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training
    from torchao.float8.float8_linear import matmul_with_hp_or_float8_args  # Not part of its public interface.

    linears = {
        path: module for path, module in model.named_modules() if isinstance(module, nn.Linear) and ".lora_" not in path
    }
    selected = {path: layer for path, layer in linears.items() if re.search(pattern, path)}
    if not selected:
        examples = f"such as {', '.join(list(linears)[:3])}" if linears else "and the model has none"
        raise ArgumentError(f"float8_filter is {pattern!r}, expected it to match some nn.Linear, {examples}")
    for path, layer in selected.items():
        _require_convertible(path, layer)
    # A weight's gradient is a sum over the tokens, whose number need not be a multiple of 16.
    config = dataclasses.replace(Float8LinearConfig.from_recipe_name(recipe), pad_inner_dim=True)
    template = convert_to_float8_training(nn.Linear(_SIZE_MULTIPLE, _SIZE_MULTIPLE, device="meta"), config=config)
    for layer in selected.values():
        layer.__class__ = _float8_class(type(layer))  # type: ignore[arg-type]
        vars(layer).update(
            float8_product=matmul_with_hp_or_float8_args, float8_configs=(template.linear_mm_config, config)
        )


def _require_convertible(path: str, layer: nn.Linear) -> None:
    remedy = "leave it out of float8_filter"
    if any(size % _SIZE_MULTIPLE for size in layer.weight.shape):
        shape = " x ".join(map(str, layer.weight.shape))
        raise ArgumentError(f"{path} is {shape}, expected multiples of 16 for float8; {remedy}")
    is_split_linear = isinstance(layer, TPMixin) and nn.Linear in type(layer).__bases__
    if type(layer) is not nn.Linear and not is_split_linear:
        raise ArgumentError(f"{path} is a {type(layer).__name__}, expected nn.Linear; {remedy}")
