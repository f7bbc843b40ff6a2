"""Keeping a model's buffers, such as a BatchNorm's statistics, alike on all data-parallel ranks."""

from collections import defaultdict

import torch
from torch import Tensor, nn

from ...comm import Communicator
from .. import private_api
from ..ops import current_stream
from ..packing import as_copyable

Names = list[tuple[nn.Module, str]]


def names_in(model: nn.Module) -> Names:
    """By name, since a module may replace its buffers."""
    return [(module, name) for module in model.modules() for name, _ in module.named_buffers(recurse=False)]


def saved_by(model: nn.Module) -> Names:
    """Those that no `state_dict()` holds are constants or caches."""
    return [each for each in names_in(model) if private_api.is_persistent(*each)]


def take_first_ranks(names: Names, comm: Communicator) -> None:
    by_dtype: dict[torch.dtype, list[Tensor]] = defaultdict(list)
    for module, name in names:
        if (buffer := getattr(module, name)) is not None:
            x = as_copyable(buffer.data)  # autograd may have saved it, and would object to a new version
            by_dtype[x.dtype].append(x)
    for tensors in by_dtype.values():
        flat = comm.broadcast(torch.cat([x.reshape(-1) for x in tensors]), stream=current_stream(comm))
        parts = flat.split([x.numel() for x in tensors])
        private_api.copy_all(tensors, [part.view(x.shape) for part, x in zip(parts, tensors, strict=True)])
