"""A bucket: parameters flattened into one buffer, of which each rank holds an equal shard."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import private_api
from ..ops import ordered_stream
from ..packing import ALIGNMENT
from ..private_api import version_of
from .comm_stream import PendingWork
from .flat_layout import FlatLayout, ViewArgs, make_views, occupies
from .settings import MeshComms
from .sharded_params import ParamInfo, ShardedParams, replaced_error
from .unsharded_tensor import BufferState, FreedParameter, UnshardedParameter
from .warn import Warner


class BucketKey(NamedTuple):
    """What all parameters of a bucket have in common. A unit has a bucket for each key."""

    master_dtype: torch.dtype  # which the optimizer updates
    compute_dtype: torch.dtype
    reduce_dtype: torch.dtype
    trainable: bool
    # What tensor parallelism replicates, wholly or in part, gets buckets of its own. Those are laid out alike on all
    # its ranks, so that their sums are rounded alike.
    has_tp_replicas: bool

    @property
    def rounds_masters(self) -> bool:
        return self.compute_dtype.itemsize < self.master_dtype.itemsize


class Bucket:
    """Some parameters of one unit, in two forms: this rank's shard, and the unsharded buffer that a gather fills.

    Between passes the modules hold the sharded parameters. While the unit runs, they hold the unsharded ones.

    Attributes:
        index: Its number in the model, which is the same on all ranks.
        is_cut: Whether the ranks hold different shards of it, as they do from stage 1.
        sharded: The model's own parameter objects, and their values.
        unsharded: The flat buffer, in the compute dtype. At stage 3 it has memory only while it is gathered.
        other_rows: The same with a row for each rank's shard: the rows before this rank's, and those after it.
        own_row: This rank's.
        master_is_view: Whether that is the master itself, so that a gather need not copy it there first.
        unsharded_params: The views of `unsharded` that forward and backward compute with.
        is_gathered: Whether `unsharded` has the present weights, or a gather of them has been started.
        pending_gather: That gather, until the compute stream has waited for it.
    """

    def __init__(
        self, index: int, key: BucketKey, infos: list[ParamInfo], stage: int, comms: MeshComms, warner: Warner
    ) -> None:
        self.index = index
        self.key = key
        self.infos = infos
        self._comm = comms.shard
        self.is_cut = stage > 0
        self._warner = warner
        self._has_warned = False
        self._rank, world_size = (self._comm.rank, self._comm.world_size) if self._comm else (0, 1)
        alignment = ALIGNMENT // min(key.master_dtype.itemsize, key.compute_dtype.itemsize, key.reduce_dtype.itemsize)
        self.layout = FlatLayout([info.shape for info in infos], alignment, self._rank, world_size, is_cut=stage > 0)
        self.unsharded_bytes = self.layout.padded_numel * key.compute_dtype.itemsize
        self.gradient_bytes = self.layout.padded_numel * key.reduce_dtype.itemsize
        self.is_gathered = False
        self.pending_gather: PendingWork | None = None
        self._gathered_versions: list[int] = []
        self._state = BufferState(gets_freed=stage == 3)
        self._gradient_hook: Callable[[Tensor], None] | None = None

        flat = self._flatten_and_broadcast(comms)
        self.master_is_view = key.master_dtype == key.compute_dtype and stage < 3
        master = flat[self.layout.local_range]
        self._around_master = flat if self.master_is_view else None
        self.sharded = ShardedParams(
            infos, master if self.master_is_view else master.clone(), self.layout, stage > 0, warner
        )
        self.sharded_params = self.sharded.parameters
        self._sharded_assignments = self._assignments(self.sharded_params)
        self._view_args_of: dict[Tensor, ViewArgs] = dict(
            zip(self.sharded_params, self.layout.unsharded_view_args, strict=True)
        )
        # Each unsharded parameter shares its version counter with one of these alone. So neither a gather nor a write
        # to another weight looks to autograd like a change of it.
        self._unsharded_views = [flat.data for _ in infos]
        self._view_versions = [0] * len(infos)
        self._use_buffer(flat if self.master_is_view else torch.empty_like(flat, dtype=key.compute_dtype))
        self.renew_unsharded_params()
        self.free_unsharded()

    def _flatten_and_broadcast(self, comms: MeshComms) -> Tensor:
        """A flat buffer in the master dtype, with the first data-parallel rank's values."""
        flat = torch.zeros(self.layout.padded_numel, dtype=self.key.master_dtype, device=comms.dp.device)
        for view, info in zip(make_views(flat, self.layout.unsharded_view_args), self.infos, strict=True):
            view.copy_(info.parameter.detach())
        comms.dp.broadcast(flat, stream=ordered_stream(comms.dp))
        return flat

    def _use_buffer(self, flat: Tensor) -> None:
        self.unsharded = flat
        rows = flat.data.view(-1, self.layout.shard_numel)
        self.own_row = rows[self._rank]
        self.other_rows = rows[: self._rank], rows[self._rank + 1 :]
        self._storage = flat.untyped_storage()
        for view, place in zip(self._unsharded_views, make_views(flat, self.layout.unsharded_view_args), strict=True):
            view.data = place

    # Which parameters the modules hold

    def _assignments(self, tensors: Sequence[Tensor]) -> list[tuple[dict[str, Any], str, Tensor]]:
        """For each slot of each parameter: the module's dict, the key, and the tensor to put there."""
        return [(*slot, x) for info, x in zip(self.infos, tensors, strict=True) for slot in info.slots]

    def renew_unsharded_params(self) -> None:
        """Make new leaves, because autograd ties one to the stream of its first use while any graph of it lives."""
        self.unsharded_params = [nn.Parameter(view, self.key.trainable) for view in self._unsharded_views]
        for parameter, info in zip(self.unsharded_params, self.infos, strict=True):
            parameter.__dict__ = vars(info.parameter)
            vars(parameter)["buffer_state"] = self._state
        self._unsharded_assignments = self._assignments(self.unsharded_params)
        if self._gradient_hook:
            self.hook_gradients(self._gradient_hook)
        self._set_freed(self._state.is_freed)

    def hook_gradients(self, hook: Callable[[Tensor], None]) -> None:
        """Have backward call `hook` whenever it has given an unsharded parameter a gradient."""
        self._gradient_hook = hook
        with private_api.plain_tensors():
            for parameter in self.unsharded_params:
                parameter.register_post_accumulate_grad_hook(hook)

    def use_unsharded_params(self, tensors: Sequence[Tensor] | None = None) -> None:
        """Put the unsharded parameters into the modules, or else `tensors`."""
        assignments = self._unsharded_assignments if tensors is None else self._assignments(tensors)
        for parameters, key, x in assignments:
            parameters[key] = x

    def use_sharded_params(self) -> None:
        """Put the sharded parameters back into the modules, with what the pass has written to the unsharded ones."""
        for parameters, key, x in self._sharded_assignments:
            parameters[key] = x
        if self._may_be_written():
            with private_api.untracked(), private_api.plain_tensors(), torch.no_grad():
                self._keep_writes()

    def replaced_name(self, in_pass: bool) -> str | None:
        """The name of a parameter whose module now holds another in its place, if there is one."""
        for parameters, key, x in self._unsharded_assignments if in_pass else self._sharded_assignments:
            if parameters.get(key) is not x:
                return str(vars(x)["shard_origin"].name)
        return None

    def moved_weights(self) -> list[tuple[Tensor, Tensor]]:
        """Each unsharded parameter that the pass has moved, as by assigning `.data`, and the view that it has left."""
        if not self._may_be_written():
            return []
        with private_api.plain_tensors():
            pairs = zip(self.unsharded_params, self._unsharded_views, strict=True)
            return [(parameter, view) for parameter, view in pairs if not occupies(parameter, view)]

    @property
    def data_aliases(self) -> list[Tensor]:
        """Each `.data` of an unsharded parameter that the pass has taken or assigned."""
        return self._state.data_aliases

    def _may_be_written(self) -> bool:
        return self.is_gathered and (bool(self._state.data_aliases) or self._is_written_in_place())

    def _is_written_in_place(self) -> bool:
        return not self._state.is_freed and list(map(version_of, self._unsharded_views)) != self._view_versions

    def _keep_writes(self) -> None:
        aliases = self._state.data_aliases
        is_written = self._is_written_in_place() or any(not x.is_inference() and version_of(x) for x in aliases)
        for parameter, view in self.moved_weights():
            view.copy_(parameter.clone())  # after a failed pass, it may still be a transpose of the view
            parameter.data = view
            is_written = True
        if not (self.master_is_view or self.has_changed()):
            self.sharded.store_changes(self.own_row, before=self.sharded.values().to(self.own_row.dtype))
        aliases.clear()
        self._view_versions = list(map(version_of, self._unsharded_views))
        if is_written and self.key.rounds_masters and not self._has_warned:
            self._has_warned = True
            self._warner.warn(
                f"a pass wrote to {self.infos[0].name} or its like in {self.key.compute_dtype}, which loses small "
                "changes. Write to the parameters between passes, or use torch.autocast in place of param_dtype"
            )

    def require_unchanged(self) -> None:
        """Raise if a parameter has been moved, cast, replaced, frozen or unfrozen. Call it under `plain_tensors`."""
        if name := self.replaced_name(in_pass=False):
            raise replaced_error(name)
        self.sharded.require_unchanged(self.key.trainable)

    # The unsharded buffer

    def has_changed(self) -> bool:
        """Whether a sharded parameter has been written since the last gather began."""
        if self._comm is None and self.master_is_view and not self.sharded.displaced:
            return False  # both are the same memory
        return self.sharded.versions() != self._gathered_versions

    def prepare_gather(self) -> Tensor:
        """Get the unsharded buffer ready to be filled, and return this rank's shard to fill it with."""
        if self.pending_gather:
            self.pending_gather.wait()
        self.is_gathered = True
        self._gathered_versions = self.sharded.versions()
        if self._state.gets_freed:
            if not self._storage.nbytes():
                self._storage.resize_(self.unsharded_bytes)
        elif self._around_master is not None:
            # While a parameter is displaced, the master has values that the program may want back.
            may_use_master = not self.sharded.displaced
            if may_use_master != self.master_is_view:
                self.master_is_view = may_use_master
                self._move_to(self._around_master)
        return self.sharded.values()

    def _move_to(self, around_master: Tensor) -> None:
        """Gather into the buffer around the master again, or into a new one like it."""
        with torch.inference_mode(False):
            self._use_buffer(around_master if self.master_is_view else torch.empty_like(around_master))
            for parameter, view in zip(self.unsharded_params, self._unsharded_views, strict=True):
                parameter.data = view

    def wait_for_gather(self) -> None:
        """Make the compute stream wait for the gather, after which it may read the unsharded parameters."""
        if self.pending_gather:
            self.pending_gather.wait()
            self.pending_gather = None
            if self._state.is_freed:
                self._set_freed(False)

    def free_unsharded(self) -> None:
        """At stage 3, free the buffer's memory. Its storage object stays, since autograd has saved views of it."""
        if self._state.gets_freed:
            if self.pending_gather:  # a prefetch went unused
                self.pending_gather.wait()
                self.pending_gather = None
            self.is_gathered = False
            self._storage.resize_(0)
            self._set_freed(True)

    def _set_freed(self, is_freed: bool) -> None:
        """Have autograd, and whoever has kept a weight, raise where they would read freed memory."""
        self._state.is_freed = is_freed
        private_api.set_versions(self._unsharded_views, [version + is_freed for version in self._view_versions])
        cls = FreedParameter if is_freed else UnshardedParameter
        for parameter in self.unsharded_params:
            parameter.__class__ = cls

    def is_view_of_unsharded(self, x: Tensor) -> bool:
        """Whether x lies in the unsharded buffer."""
        return private_api.shares_storage(x, self.unsharded)

    # Copies of the whole weights

    def gather_copy(self, dtype: torch.dtype) -> Tensor:
        """Gather into a new flat buffer, which the caller may keep. It runs on the current stream."""
        return self._gather_range(0, self.layout.padded_numel, dtype)

    def gather_parameters(self, wanted: list[Tensor], dtype: torch.dtype) -> dict[Tensor, Tensor]:
        """Gather the wanted parameters of this bucket into a new buffer that just spans them. Return a view of each."""
        view_args = {x: self._view_args_of[x] for x in wanted if x in self._view_args_of}
        if not view_args:
            return {}
        start = min(offset for _, _, offset in view_args.values())
        stop = max(offset + math.prod(shape) for shape, _, offset in view_args.values())
        flat = self._gather_range(start, stop, dtype)
        return {x: flat.as_strided(shape, strides, offset - start) for x, (shape, strides, offset) in view_args.items()}

    def _gather_range(self, start: int, stop: int, dtype: torch.dtype) -> Tensor:
        flat = self.sharded.master.new_empty(stop - start, dtype=dtype)
        sizes = self.layout.sizes_by_rank(start, stop)
        own = flat.split(sizes)[self._rank]
        own.copy_(self.sharded.values()[max(start - self.layout.local_range.start, 0) :][: len(own)])
        if self._comm:
            uneven = sizes if len(set(sizes)) > 1 else None
            self._comm.all_gather(own, out=flat, sizes=uneven, stream=ordered_stream(self._comm))
        return flat

    def sizes_by_rank(self, parameter: Tensor) -> list[int]:
        """How many of a parameter's elements each rank holds."""
        shape, _, offset = self._view_args_of[parameter]
        return self.layout.sizes_by_rank(offset, offset + math.prod(shape))
