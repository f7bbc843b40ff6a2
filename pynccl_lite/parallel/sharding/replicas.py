"""Noticing that ranks differ in what they should hold alike, as when only one has loaded a state."""

import hashlib
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from ...comm import Communicator, internal
from ..packing import bytes_of
from .bucket import Bucket
from .buffers import persistent_buffers
from .op_log import is_capturing
from .warn import Warner


def warn_if_weights_differ(buckets: list[Bucket], replicas: Communicator | None, warner: Warner) -> None:
    """Compare the masters of the ranks that hold the same shards. All of those call it."""
    if replicas is None or replicas.world_size == 1 or is_capturing(replicas):
        return
    if name := _first_differing(((x.infos[0].name, x.sharded.values()) for x in buckets), replicas):
        warner.warn(
            f"{name} or another weight of its unit differs among the ranks, and training will not undo that. "
            "Load or write weights before shard(), on every rank, or inside `with pl.gathered(model):`"
        )


def differing_buffer(model: nn.Module, comm: Communicator) -> str | None:
    """On all ranks: the name of a saved buffer that differs among them, if there is one."""
    saved = {id(getattr(module, name)) for module, name in persistent_buffers(model)}
    return _first_differing(((name, x) for name, x in model.named_buffers() if id(x) in saved), comm)


def _first_differing(named: Iterable[tuple[str, Tensor]], comm: Communicator) -> str | None:
    checksums = {name: _checksum(x) for name, x in named}
    if internal.barrier_and_compare(comm, "compare_replicas", hashlib.sha256(repr(checksums).encode()).hexdigest()):
        return None
    by_rank = comm.all_gather_json(checksums)
    return next((name for name, first in by_rank[0].items() if any(each.get(name) != first for each in by_rank)), None)


def _checksum(x: Tensor) -> int:
    """A sum of integers, which does not depend on their order as one of floats does, and needs no wider copy."""
    words = bytes_of(x).view({1: torch.uint8, 2: torch.int16}.get(x.itemsize, torch.int32))
    return int(words.sum(dtype=words.dtype))
