"""A bucket: parameters flattened into one buffer, of which each rank holds an equal shard."""

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...errors import ArgumentError
from .. import private_api
from ..ops import ordered_stream
from ..packing import ALIGNMENT, contiguous_strides
from ..tp_shard import TPShard
from .comm_stream import CommStream
from .layout import ShardSpec
from .settings import MeshComms

ParamSlot = tuple[dict[str, Any], str]  # a module's dict of parameters, and a key in it
ViewArgs = tuple[tuple[int, ...], tuple[int, ...], int]  # the shape, strides and offset for `as_strided`

_REQUIRES_GRAD = operator.attrgetter("requires_grad")


class BucketKey(NamedTuple):
    """What all parameters of a bucket have in common. A unit has a bucket for each key."""

    master_dtype: torch.dtype  # which the optimizer updates
    compute_dtype: torch.dtype
    reduce_dtype: torch.dtype
    trainable: bool
    # What tensor parallelism replicates, wholly or in part, gets buckets of its own. Those are laid out alike on all
    # its ranks, so that their sums are rounded alike.
    has_tp_replicas: bool


class ParamInfo(NamedTuple):
    """A parameter, and what must be remembered of it from before sharding."""

    name: str
    parameter: nn.Parameter
    slots: list[ParamSlot]  # where modules hold it: in several places, if it is tied
    shape: tuple[int, ...]  # after tensor parallelism
    tp_shard: TPShard | None


def make_views(flat: Tensor, view_args: Sequence[ViewArgs]) -> list[Tensor]:
    """Views of a vector, with offsets that count from its first element."""
    start = int(flat.storage_offset())
    if start:
        view_args = [(shape, strides, start + offset) for shape, strides, offset in view_args]
    return list(itertools.starmap(flat.as_strided, view_args))


def _contiguous_view_args(shape: tuple[int, ...], offset: int) -> ViewArgs:
    return shape, contiguous_strides(shape), offset


def _ceil_div(dividend: int, divisor: int) -> int:
    return (dividend + divisor - 1) // divisor


class Bucket:
    """Some parameters of one unit, in two forms: this rank's shard, and the unsharded buffer that a gather fills.

    Between passes the modules hold the sharded parameters. While the unit runs, they hold the unsharded ones.

    Attributes:
        index: Its number in the model, which is the same on all ranks.
        master: This rank's shard of the flat buffer, in the master dtype.
        unsharded: The flat buffer, in the compute dtype. At stage 3 it has memory only while it is gathered.
        master_is_view: Whether `master` is a view of `unsharded`, so that a gather need not copy it there first.
        sharded_params: The model's own parameter objects, now views of `master`. The optimizer updates these.
        unsharded_params: The views of `unsharded` that forward and backward compute with.
        is_gathered: Whether `unsharded` has the present weights, or a gather of them has been started.
        shard_numel: The number of elements of `master`.
        padded_numel: That of `unsharded`.
        local_range: Where this rank's shard lies in `unsharded`.
        unsharded_view_args: Where each parameter lies in a buffer of `padded_numel` elements.
        sharded_view_args: Where this rank's shard of each lies in a buffer of `shard_numel` elements.
        shard_specs: Where this rank's shard of each lies in the full parameter.
    """

    def __init__(
        self, index: int, key: BucketKey, infos: list[ParamInfo], stage: int, comms: MeshComms, comm_stream: CommStream
    ) -> None:
        self.index = index
        self.key = key
        self.infos = infos
        self.sharded_params = [info.parameter for info in infos]
        self._comm = comms.shard
        self._comm_stream = comm_stream
        self._frees_unsharded = stage == 3
        self._gather_event: torch.cuda.Event | None = None
        self.is_gathered = False
        self._compute_layout()
        self._allocate(self._flatten_and_broadcast(comms))
        self._shard_parameters()
        self.renew_unsharded_params()
        self.free_unsharded()

    # Construction

    def _compute_layout(self) -> None:
        rank, world_size = (self._comm.rank, self._comm.world_size) if self._comm else (0, 1)
        # Each parameter, and each rank's shard, begins at a multiple of this many elements.
        dtypes = self.key.master_dtype, self.key.compute_dtype, self.key.reduce_dtype
        alignment = ALIGNMENT // min(dtype.itemsize for dtype in dtypes)

        self.unsharded_view_args: list[ViewArgs] = []
        end = 0
        for info in self.infos:
            self.unsharded_view_args.append(_contiguous_view_args(info.shape, end))
            end += _ceil_div(math.prod(info.shape), alignment) * alignment
        self.shard_numel = max(1, _ceil_div(end, world_size * alignment)) * alignment
        self.padded_numel = self.shard_numel * world_size
        local_start, local_stop = rank * self.shard_numel, (rank + 1) * self.shard_numel
        self.local_range = slice(local_start, local_stop)

        self.sharded_view_args: list[ViewArgs] = []
        self.shard_specs: list[ShardSpec] = []
        for info, (shape, _, offset) in zip(self.infos, self.unsharded_view_args, strict=True):
            numel = math.prod(shape)
            start = min(max(local_start - offset, 0), numel)
            stop = min(max(local_stop - offset, 0), numel)
            full_shape = info.tp_shard.full_shape if info.tp_shard else shape
            self.shard_specs.append(ShardSpec(full_shape, info.tp_shard, start, stop))
            # A shard has as many dimensions as the full parameter, because rules for weight decay count them.
            shard_shape = (stop - start,) + (1,) * (len(shape) - 1) if self._comm else shape
            shard_offset = offset + start - local_start if stop > start else 0
            self.sharded_view_args.append(_contiguous_view_args(shard_shape, shard_offset))

    def _flatten_and_broadcast(self, comms: MeshComms) -> Tensor:
        """A flat buffer in the master dtype, with the first data-parallel rank's values."""
        flat = torch.zeros(self.padded_numel, dtype=self.key.master_dtype, device=self._comm_stream.device)
        for view, parameter in zip(make_views(flat, self.unsharded_view_args), self.sharded_params, strict=True):
            view.copy_(parameter.detach())
        comms.dp.broadcast(flat, stream=ordered_stream(comms.dp))
        return flat

    def _allocate(self, flat: Tensor) -> None:
        self.master_is_view = self.key.master_dtype == self.key.compute_dtype and not self._frees_unsharded
        if self.master_is_view:
            self.master = flat[self.local_range]
            self.unsharded = flat
        else:
            self.master = flat[self.local_range].clone()
            self.unsharded = torch.empty_like(flat, dtype=self.key.compute_dtype)
        self._storage = self.unsharded.untyped_storage()
        self._nbytes = self.unsharded.nbytes
        # Each `.data` has a version counter of its own. So a gather, which writes through the first, does not look
        # to autograd like a change of the unsharded parameters, which share their counter with the second.
        self._gather_input = self.unsharded.data[self.local_range]
        self._params_base = self.unsharded.data
        self._unsharded_views = make_views(self._params_base, self.unsharded_view_args)

    def _shard_parameters(self) -> None:
        for parameter, shard in zip(self.sharded_params, make_views(self.master, self.sharded_view_args), strict=True):
            parameter.grad = None
            parameter.data = shard
        self._view_args_of: dict[Tensor, ViewArgs] = dict(
            zip(self.sharded_params, self.unsharded_view_args, strict=True)
        )
        self._addresses = list(map(Tensor.data_ptr, self.sharded_params))
        self._sharded_assignments = self._assignments(self.sharded_params)

    # Which parameters the modules hold

    def _assignments(self, tensors: Sequence[Tensor]) -> list[tuple[dict[str, Any], str, Tensor]]:
        """For each slot of each parameter: the module's dict, the key, and the tensor to put there."""
        return [(*slot, x) for info, x in zip(self.infos, tensors, strict=True) for slot in info.slots]

    def make_unsharded_params(self, views: list[Tensor]) -> list[nn.Parameter]:
        """Make a leaf of each view, and mark it, so that an optimizer that is given one can be refused."""
        parameters = [nn.Parameter(view, self.key.trainable) for view in views]
        for parameter, info in zip(parameters, self.infos, strict=True):
            vars(parameter)["unsharded_copy_of"] = info.name
        return parameters

    def renew_unsharded_params(self) -> None:
        """Make new leaves, because autograd ties one to the stream of its first use while any graph of it lives."""
        self.unsharded_params = self.make_unsharded_params(self._unsharded_views)
        self._unsharded_assignments = self._assignments(self.unsharded_params)

    def use_unsharded_params(self, tensors: Sequence[Tensor] | None = None) -> None:
        """Put the unsharded parameters into the modules, or else `tensors`."""
        assignments = self._unsharded_assignments if tensors is None else self._assignments(tensors)
        for parameters, key, x in assignments:
            parameters[key] = x

    def use_sharded_params(self) -> None:
        """Put the sharded parameters back into the modules."""
        for parameters, key, x in self._sharded_assignments:
            parameters[key] = x

    def require_unchanged(self) -> None:
        """Raise if a parameter has been moved, cast, replaced, frozen or unfrozen since `shard`.

        Freezing is allowed where there are no gradients, because peft freezes its adapters for a pass without them.
        """
        grad_enabled = torch.is_grad_enabled()
        # This runs in every step, so first comes a quick test of all parameters at once.
        if (
            list(map(Tensor.data_ptr, self.sharded_params)) == self._addresses
            and (not grad_enabled or set(map(_REQUIRES_GRAD, self.sharded_params)) == {self.key.trainable})
            and not [key for parameters, key, x in self._sharded_assignments if parameters.get(key) is not x]
        ):
            return
        for info, address in zip(self.infos, self._addresses, strict=True):
            x = info.parameter
            if x.data_ptr() != address or any(parameters.get(key) is not x for parameters, key in info.slots):
                raise ArgumentError(f"{info.name} has been moved, cast or replaced since shard(); do that before")
            if grad_enabled and x.requires_grad != self.key.trainable:
                raise ArgumentError(f"{info.name} has had requires_grad changed since shard(); do that before")

    # The unsharded buffer

    def start_gather(self) -> None:
        """Start to fill the unsharded buffer, on the comm stream.

        That stream first waits for the compute stream, which may still be using the memory that was just allocated.
        """
        self.is_gathered = True
        if self._comm is None:
            if not self.master_is_view:
                self._gather_input.copy_(self.master)
            return
        if self._frees_unsharded:
            self._storage.resize_(self._nbytes)
        with self._comm_stream:
            if not self.master_is_view:
                self._gather_input.copy_(self.master)
            self._comm.all_gather(self._gather_input, out=self.unsharded, stream=ordered_stream(self._comm))
        self._gather_event = self._comm_stream.last_event
        self._comm_stream.op_log.append(f"gather {self.index}")

    def wait_for_gather(self) -> None:
        """Make the compute stream wait for the gather, after which it may read the unsharded parameters."""
        self._comm_stream.wait(self._gather_event)
        self._gather_event = None
        if self._frees_unsharded:
            private_api.set_version(self._params_base, 0)  # undoes what `free_unsharded` did

    def free_unsharded(self) -> None:
        """At stage 3, free the buffer's memory. Its storage object stays, since autograd has saved views of it."""
        if self._frees_unsharded:
            self._comm_stream.wait(self._gather_event)  # there is one if a prefetch went unused
            self._gather_event = None
            self.is_gathered = False
            self._storage.resize_(0)
            private_api.set_version(self._params_base, 1)  # so that autograd raises where it would read freed memory

    def is_view_of_unsharded(self, x: Tensor) -> bool:
        """Whether x lies in the unsharded buffer."""
        return x.layout is torch.strided and x.untyped_storage() is self._storage

    def gather_copy(self, dtype: torch.dtype) -> Tensor:
        """Gather into a new flat buffer, which the caller may keep. It runs on the current stream."""
        flat = self.master.new_empty(self.padded_numel, dtype=dtype)
        flat[self.local_range].copy_(self.master)
        if self._comm:
            self._comm.all_gather(flat[self.local_range], out=flat, stream=ordered_stream(self._comm))
        return flat

    def gather_parameters(self, wanted: list[Tensor], dtype: torch.dtype) -> dict[Tensor, Tensor]:
        """Gather the wanted parameters of this bucket into a new buffer that just spans them. Return a view of each."""
        view_args = {x: self._view_args_of[x] for x in wanted if x in self._view_args_of}
        if not view_args:
            return {}
        start = min(offset for _, _, offset in view_args.values())
        stop = max(offset + math.prod(shape) for shape, _, offset in view_args.values())
        flat = self.master.new_empty(stop - start, dtype=dtype)
        # Where each rank's shard begins and ends in that buffer.
        edges = [min(max(edge, start), stop) - start for edge in range(0, self.padded_numel + 1, self.shard_numel)]
        sizes = [high - low for low, high in itertools.pairwise(edges)]
        own = flat.split(sizes)[self._comm.rank if self._comm else 0]
        own.copy_(self.master[max(start - self.local_range.start, 0) :][: len(own)])
        if self._comm:
            self._comm.all_gather(own, out=flat, sizes=sizes, stream=ordered_stream(self._comm))
        return {x: flat.as_strided(shape, strides, offset - start) for x, (shape, strides, offset) in view_args.items()}
