"""Giving values to a model that was built on the meta device, a unit at a time."""

import math
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from ...comm import Communicator
from ...errors import ArgumentError
from . import units
from .bucket import Member

InitFn = Callable[[nn.Module], object]


class Initializer:
    """Each module is seeded by its name, so the weights do not depend on the mesh or the stage."""

    def __init__(self, model: nn.Module, init_fn: InitFn | None, members: list[Member], device: torch.device) -> None:
        self._device, self._seed = device, 0
        self._paths = {module: path for path, module in model.named_modules()}
        if (
            not init_fn
            and hasattr(model, "peft_config")
            and any(x.is_meta and x.requires_grad for x in model.parameters())
        ):
            raise ArgumentError(
                "the adapters are on the meta device, and only peft knows their values; pass an init_fn"
            )
        self._init = init_fn or default_init(model)
        self._unset = {x: name for name, x in (*model.named_parameters(), *model.named_buffers()) if x.is_meta}
        self._members = members if self._unset else []
        self._reach: dict[nn.Module, set[Tensor]] = {}  # the unset tensors under each, in the order of `apply`
        for module in units.members(model, ()) if self._unset else ():
            self._reach[module] = self._unset.keys() & {*module.parameters(), *module.buffers()}

    @contextmanager
    def running(self, comm: Communicator) -> Iterator[None]:
        """Every rank draws a seed, so that their generators stay as alike as they were."""
        self._seed = comm.broadcast_json(int(torch.randint(2**31, (), device="cpu")) if self._unset else 0)
        _hide(self._members)
        try:
            yield
        finally:
            _show(self._members)

    def fill(self, modules: list[nn.Module], owned: list[Member]) -> None:
        """One unit. `init_fn` sees its weights whole, so that what it derives from their shapes is right.

        Enclosing modules may set them too. So those are called once for each unit, and see all others as meta.
        """
        buffers = [buffer for module in modules for buffer in module.buffers(recurse=False)]
        shapes: dict[Tensor, Sequence[int]] = {each.parameter: each.share.full_shape for each in owned if each.share}
        unset = [x for x in dict.fromkeys([*(member.parameter for member in owned), *buffers]) if x.is_meta]
        if not unset:
            return
        for x in unset:
            real = _marked(shapes.get(x, x.shape), x.dtype, self._device)
            torch.utils.swap_tensors(x, nn.Parameter(real, x.requires_grad) if isinstance(x, nn.Parameter) else real)
        _show(owned)
        self._call_init(unset, set(modules))
        for name, x, slots, _, _ in owned:
            if any(parameters[key] is not x for parameters, key in slots):
                raise ArgumentError(f"shard: init_fn has replaced {name}, expected it to write in place")
        kept = {x for module in modules for x in module.buffers(recurse=False)}
        for x in unset:
            if (isinstance(x, nn.Parameter) or x in kept) and _is_marked(x):
                raise ArgumentError(f"shard: {self._unset[x]} was left without values; pass an init_fn that sets it")
        for _, x, _, _, share in owned:
            if share and x in self._unset:
                x.data = share.copy_from(x.data)
        _hide(owned)

    def _call_init(self, unset: list[Tensor], own: set[nn.Module]) -> None:
        gpus = [self._device] if self._device.type == "cuda" else []
        generators = [torch.default_generator, *(torch.cuda.default_generators[gpu.index] for gpu in gpus)]
        with torch.no_grad(), torch.random.fork_rng(gpus), self._device:
            for module, reach in self._reach.items():
                if not reach.isdisjoint(unset):
                    name = self._paths[module] + ("" if module in own else f" for {self._unset[unset[0]]}")
                    for generator in generators:
                        generator.manual_seed(self._seed + zlib.crc32(name.encode()))
                    self._init(module)


def _show(members: list[Member]) -> None:
    for member in members:
        for parameters, key in member.slots:
            parameters[key] = member.parameter


def _hide(members: list[Member]) -> None:
    for _, x, slots, shape, share in members:
        ghost = nn.Parameter(x.new_empty(share.full_shape if share else shape, device="meta"), x.requires_grad)
        for parameters, key in slots:
            parameters[key] = ghost


def _marked(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """With values that nobody would set."""
    if dtype == torch.bool:
        return _marked(shape, torch.uint8, device).view(dtype)
    marker = math.nan if dtype.is_floating_point or dtype.is_complex else torch.iinfo(dtype).max
    return torch.full(shape, marker, dtype=dtype, device=device)


def _is_marked(x: Tensor) -> bool:
    if x.is_floating_point() or x.is_complex():
        return bool(x.isnan().any())
    x = x.view(torch.uint8) if x.dtype == torch.bool else x
    return bool(x.numel() and (x == torch.iinfo(x.dtype).max).all())


def default_init(model: nn.Module) -> InitFn:
    """As the modules would do it themselves. Hugging Face keeps that in the innermost enclosing model."""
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
