"""Giving values to a model that was built on the meta device, a unit at a time."""

import math
import zlib
from collections.abc import Callable

import torch
from torch import Tensor, nn

from ...comm import Communicator
from ...errors import ArgumentError
from ..shares import Share
from .bucket import Member

InitFn = Callable[[nn.Module], object]


class Initializer:
    """Each module is seeded by its name, so the weights do not depend on the mesh or the stage."""

    def __init__(
        self, model: nn.Module, init_fn: InitFn | None, shares: dict[Tensor, Share], device: torch.device
    ) -> None:
        self._shares, self._seed, self._device = shares, 0, device
        self._paths = {module: path for path, module in model.named_modules()}
        self._init = init_fn or _default_for(model)
        self._unset = {x: name for name, x in (*model.named_parameters(), *model.named_buffers()) if x.is_meta}
        self._wanting = {
            module
            for module in model.modules()
            if any(x in self._unset for x in (*module.parameters(), *module.buffers()))
        }

    def agree_on_seed(self, comm: Communicator) -> None:
        """Every rank draws, so that their generators stay as alike as they were."""
        self._seed = comm.broadcast_json(int(torch.randint(2**31, (), device="cpu")) if self._unset else 0)

    def fill(self, modules: list[nn.Module], owned: list[Member]) -> None:
        """Of one unit. `init_fn` sees whole weights, so that what it derives from their shapes is right."""
        parameters = [member.parameter for member in owned]
        tensors = [*parameters, *(buffer for module in modules for buffer in module.buffers(recurse=False))]
        unset = [x for x in dict.fromkeys(tensors) if x.is_meta]
        for x in unset:
            shape = self._shares[x].shape if x in self._shares else x.shape
            real = torch.full(shape, _marker(x.dtype), dtype=x.dtype, device=self._device)
            torch.utils.swap_tensors(x, nn.Parameter(real, x.requires_grad) if isinstance(x, nn.Parameter) else real)
        gpus = [self._device] if self._device.type == "cuda" else []
        with torch.no_grad(), torch.random.fork_rng(gpus), self._device:
            for module in modules:
                if module in self._wanting:
                    seed = self._seed + zlib.crc32(self._paths[module].encode())
                    torch.default_generator.manual_seed(seed)
                    for gpu in gpus:
                        torch.cuda.default_generators[gpu.index].manual_seed(seed)
                    self._init(module)
        for module in modules:
            for buffer in module.buffers(recurse=False):
                self._require_set(buffer)

    def finish(self, owned: list[Member]) -> None:
        for name, x, slots, _, share in owned:
            if any(parameters[key] is not x for parameters, key in slots):
                raise ArgumentError(f"shard: init_fn has replaced {name}, expected it to write in place")
            self._require_set(x)
            if share and x in self._unset:
                x.data = share.of(x.data)

    def _require_set(self, x: Tensor) -> None:
        if x in self._unset and x.dtype != torch.bool and _is_marked(x):
            raise ArgumentError(f"shard: {self._unset[x]} was left without values; pass an init_fn that sets it")


def _marker(dtype: torch.dtype) -> float:
    if dtype.is_floating_point or dtype.is_complex:
        return math.nan
    return 0 if dtype == torch.bool else torch.iinfo(dtype).max


def _is_marked(x: Tensor) -> bool:
    if x.is_floating_point() or x.is_complex():
        return bool(x.isnan().any())
    return bool(x.numel() and (x == _marker(x.dtype)).all())


def _default_for(model: nn.Module) -> InitFn:
    """As the modules would do it themselves. Hugging Face keeps that in the innermost enclosing model."""
    if hasattr(model, "peft_config") and any(x.is_meta and x.requires_grad for x in model.parameters()):
        raise ArgumentError("the adapters are on the meta device, and only peft knows their values; pass an init_fn")
    enclosing = {
        module: outer._init_weights
        for outer in model.modules()
        if hasattr(type(outer), "_init_weights") and hasattr(outer, "config")
        for module in outer.modules()
    }

    def init(module: nn.Module) -> None:
        own = getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)
        if module in enclosing:
            enclosing[module](module)  # type: ignore[operator]
        elif own:
            own()

    return init
