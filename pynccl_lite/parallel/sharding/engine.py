"""The hooks that run as the forward and backward passes enter and leave each unit.

They take most of the host time of an eager ZeRO-3 step, so each further call here shows in its speed.
"""

import functools
import itertools
import weakref
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ...errors import ArgumentError
from .. import private_api
from .bucket import Bucket
from .buffers import BufferSync
from .comm_stream import CommStream
from .containers import tensors_in
from .entry_hooks import EntryHooks
from .execution_order import ExecutionOrder
from .layout import ModelLayout, ShardSpec
from .moved_weights import KEPT_VIEW, copy_old_values
from .reducer import Reducer
from .replicas import warn_if_weights_differ
from .settings import MeshComms, ShardSettings
from .shard_tensor import BACKWARD_REMEDY, make_plain
from .sharded_params import MOVE_REMEDY
from .units import Unit, join_with_root
from .unsharding import OnDemandUnsharder, Unsharder, UpfrontUnsharder
from .warn import Warner


class _ModuleCall(NamedTuple):
    """A hooked module whose forward is running."""

    module: nn.Module
    unit: Unit | None  # None if its unsharded parameters were in place already
    entry_index: int = 0  # of its entry in the execution order
    first_node: int = 0  # the number of the first autograd node that it may make


def _cast_floats(argument: Any, dtype: torch.dtype) -> Any:
    """Cast the floating-point tensors in an argument. A container is copied only then: the model may write to it."""
    if any(x.is_floating_point() and x.dtype != dtype for x in tensors_in(argument)):
        return tree_map_only(Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, argument)
    return argument


class ShardingEngine:
    """The state of one sharded model, and its hooks.

    Attributes:
        units: The root unit first.
        runs_as: For each of them, the unit that the hooks enter and leave: itself, or the root with the tiny ones.
        in_gathered: True inside `gathered`, where the hooks do nothing.
        allows_sharded_state_dict: True while we take a `state_dict()` ourselves, and know that it has shards.
        uses_fp16: Whether gradients may overflow, which all ranks must then learn of.
    """

    def __init__(
        self, model: nn.Module, units: list[Unit], settings: ShardSettings, comms: MeshComms, comm_stream: CommStream,
        warner: Warner,
    ) -> None:  # fmt: skip
        self.model = model
        self.units = units
        self.runs_as = join_with_root(units, settings.most_joined_bytes)
        self._hooked_units = list(dict.fromkeys(self.runs_as.values()))
        self.root = self._hooked_units[0]
        self.entry_hooks = EntryHooks()
        self.settings = settings
        self.comms = comms
        self.comm_stream = comm_stream
        self.warner = warner
        self.buckets = [bucket for unit in units for bucket in unit.buckets]
        shard_specs: dict[Tensor, ShardSpec] = {}
        for bucket in self.buckets:
            shard_specs.update(zip(bucket.sharded_params, bucket.sharded.specs, strict=True))
        self.bucket_of: dict[Tensor, Bucket] = {x: bucket for bucket in self.buckets for x in bucket.sharded_params}
        self.layout = ModelLayout(shard_specs, comms.world, comms.shard, comms.replicate, comms.tp, comms.pp)
        self.parameter_ids = frozenset(map(id, shard_specs))
        self.reducer = Reducer(self.buckets, settings, comms, comm_stream)
        # With find_unused, ranks may run different units, so no gather may come between the model's own calls.
        paced = comms.tp is not None and not settings.find_unused
        gathering = comms.shard, comm_stream, settings.most_joined_bytes
        self.unsharder: Unsharder = (
            OnDemandUnsharder(*gathering)
            if settings.stage == 3
            else UpfrontUnsharder(*gathering, self.buckets, paced=paced)
        )
        self.in_gathered = False
        self.allows_sharded_state_dict = False
        self.uses_fp16 = torch.float16 in (settings.param_dtype, settings.reduce_dtype)
        syncs_buffers = settings.broadcast_buffers and comms.dp.world_size > 1
        self._buffer_sync = BufferSync(model, comms.dp, warner) if syncs_buffers else None
        self._parameters_are_plain = False
        self._has_compared_replicas = False
        self._has_run_since_step = False
        self._call_stack: list[_ModuleCall] = []
        self._forward_order = ExecutionOrder()
        self._last_order_with_backward = self._forward_order
        self._last_entered = self.root
        self._backward_orders: list[ExecutionOrder] = []  # of the forward passes that backward is going through
        # Until a forward pass has shown their order, the units are prefetched in the model's.
        for unit, following in itertools.pairwise(self._hooked_units):
            unit.next_in_forward = following
        # A loss may come from an activation that the root has kept. Backward then goes on through the outputs of the
        # units before it, whose hooks start it. If there are none, it ends at the root's weights or its first unit's.
        first_joined = [unit for unit in units[1:] if unit.is_trainable and self.runs_as[unit] is self.root][:1]
        for unit in (units[0], *first_joined):
            for bucket in unit.buckets:
                if bucket.key.trainable:
                    bucket.hook_gradients(functools.partial(_on_gradient, weakref.ref(self)))

    def __reduce__(self) -> NoReturn:
        raise TypeError("a sharded model cannot be copied or pickled; use full_state_dict or save_checkpoint")

    # Forward

    def root_pre_forward(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        """The model's own forward pre-hook, which also casts its inputs to `param_dtype`."""
        if self._call_stack and not private_api.in_backward():  # Ctrl-C ended the last pass, and ran no hooks
            self.reset()
        self.pre_forward(self.root, module, args)
        dtype = self.settings.param_dtype
        if dtype is None:
            return None
        if self.in_gathered:  # where the program may have cast all the weights
            buckets = (bucket for bucket in self.buckets if bucket.key.compute_dtype == dtype)
            dtypes = {vars(x)["whole"].dtype for bucket in buckets for x in bucket.sharded_params}
            dtype = dtypes.pop() if len(dtypes) == 1 else dtype
        cast_args = tuple(_cast_floats(value, dtype) for value in args)
        return cast_args, {name: _cast_floats(value, dtype) for name, value in kwargs.items()}

    def pre_forward(self, unit: Unit, module: nn.Module, args: Any) -> None:
        """A unit's forward pre-hook: gather it, prefetch the next, and give its modules the unsharded parameters."""
        if self.in_gathered or (unit.active_passes and (self._call_stack or private_api.in_backward())):
            self._call_stack.append(_ModuleCall(module, None))  # they have those already
            return
        recomputing = private_api.in_backward()  # for activation checkpointing
        if self._call_stack and (replaced := unit.replaced_name()):
            self.warner.warn(
                f"{replaced} was replaced around a call of its unit, as by functional_call, and the unit runs with its "
                "own weight. Choose units= so that the weight and the code that replaces it are in one"
            )
        with private_api.untracked():
            if not any(call.unit for call in self._call_stack):
                self._forward_order = ExecutionOrder()
                if not recomputing:
                    self._begin_forward()
            if self._call_stack and not recomputing:
                self._last_entered.next_in_forward = unit
            self._last_entered = unit
            self.unsharder.unshard(unit, unit.following_in_forward)
            if not recomputing:
                self.unsharder.prefetch(unit.following_in_forward)
        self._enter_unit(unit)
        if unit is self.root:
            self.entry_hooks.suspend(entered_through=module)
        entries = self._forward_order.entries
        self._call_stack.append(_ModuleCall(module, unit, len(entries), private_api.next_node_number()))
        entries.append((unit, False))

    def _begin_forward(self) -> None:
        if self._backward_orders:  # the last backward pass failed
            self.reset()
        self.track_parameters()  # in case an optimizer's step has failed
        self.require_unchanged()
        self.reducer.free_dropped_gradients()
        self.unsharder.begin_forward()

    def post_forward(self, module: nn.Module, args: Any, output: Any) -> Any:
        """A unit's forward hook: put the sharded parameters back, and hook the outputs for the backward pass.

        It is called after an exception too, with None for the output.
        """
        if not self._call_stack or self._call_stack[-1].module is not module:
            return None
        _, unit, entry_index, first_node = self._call_stack.pop()
        if unit is None:
            return None
        tensors = [output] if isinstance(output, Tensor) else list(tensors_in(output))
        if unit is self.root:
            self.entry_hooks.resume()
        replaced = unit.replaced_name()
        with_kept_views = copy_old_values(unit.buckets, tensors, first_node)
        self._leave_unit(unit)
        if with_kept_views:
            self.warner.warn(KEPT_VIEW.format(with_kept_views[0]))
        if replaced:
            self.warner.warn(
                f"a pass replaced {replaced} by another Parameter, which has been undone. Assign its .data instead"
            )
        if any(bucket.is_view_of_unsharded(x) for bucket in unit.buckets for x in tensors):
            output = _clone_returned_weights(unit, module, output)
            tensors = list(tensors_in(output))

        order = self._forward_order
        # A view's node is dropped when the view is written in place, so its base gets the hook too.
        nodes = {x.grad_fn for tensor in tensors for x in (tensor, private_api.base_of(tensor)) if x is not None}
        nodes -= {None}
        if torch.is_grad_enabled() and (nodes or unit.is_trainable):
            for node in nodes:
                node.register_prehook(functools.partial(self._pre_backward, order, len(order.entries)))  # type: ignore[union-attr]
            order.entries.append((unit, True))
            device_type = self.comm_stream.device.type
            if torch.is_autocast_enabled(device_type) and torch.get_autocast_dtype(device_type) == torch.float16:
                self.uses_fp16 = True
            if not unit.reshard_after_forward and not private_api.in_backward():
                self.unsharder.keep_until_backward(unit)
        elif entry_index == len(order.entries) - 1:
            order.entries.pop()  # backward needs neither this unit nor any inside it
        if not (self._call_stack or private_api.in_backward()):
            self._end_forward(backward_follows=bool(order.entries), failed=output is None)
        return output

    def _end_forward(self, *, backward_follows: bool, failed: bool) -> None:
        self._last_entered.next_in_forward = None
        self.unsharder.end_forward(backward_follows)
        op_log = self.comm_stream.op_log
        # Below stage 3 only backward compares the ranks, so an evaluation would miss a load that only some have made.
        if op_log.has_new_load and self.settings.stage < 3 and not failed:
            op_log.compare_shards(self.comms.shard)
        if backward_follows:
            self._last_order_with_backward = self._forward_order
            self._has_run_since_step = True
        elif self.settings.stage == 3 and not failed:
            op_log.compare()

    def _enter_unit(self, unit: Unit) -> None:
        unit.active_passes += 1
        for bucket in unit.buckets:
            bucket.use_unsharded_params()

    def _leave_unit(self, unit: Unit) -> None:
        unit.active_passes -= 1
        if not unit.active_passes:
            for bucket in unit.buckets:
                bucket.use_sharded_params()

    # Backward

    def _pre_backward(self, order: ExecutionOrder, exit_index: int, grads: Any) -> None:
        """The hook on a unit's outputs. `exit_index` is that of the entry where the forward pass left the unit."""
        if order not in self._backward_orders:
            self._begin_backward(order)
        with private_api.untracked(), private_api.plain_tensors():
            for other in self._backward_orders:
                if other.pass_number > order.pass_number:  # autograd is done with all later forward passes
                    self._rewind(other, 0)
            self._rewind(order, exit_index)

    def ensure_in_backward(self) -> None:
        """For a backward pass that has come through no unit's outputs."""
        if not self._backward_orders:
            self._begin_backward(self._last_order_with_backward)

    def _begin_backward(self, order: ExecutionOrder) -> None:
        if torch.is_grad_enabled():
            raise ArgumentError("a sharded model has no second derivatives, so backward cannot have create_graph=True")
        if self.in_gathered:
            raise ArgumentError("backward cannot be inside gathered()")
        order.cursor = len(order.entries)
        self._backward_orders.append(order)
        private_api.after_backward(functools.partial(self._end_backward, order))

    def _rewind(self, order: ExecutionOrder, index: int) -> None:
        """Move the cursor back to `index`. Passing a unit's exit gathers it. Passing its entry reduces and frees it."""
        while order.cursor > index:
            order.cursor -= 1
            unit, is_exit = order.entries[order.cursor]
            if is_exit:
                self.unsharder.unshard(unit, order.following_in_backward)
                if self.settings.prefetch == "pre":
                    self.unsharder.prefetch(order.following_in_backward)
                self._enter_unit(unit)  # a checkpoint inside the unit recomputes without coming through `pre_forward`
                order.open_units.append(unit)
            elif order.open_units and order.open_units[-1] is unit:
                copy_old_values(unit.buckets)  # a checkpoint may have repeated the assignments
                self._leave_unit(order.open_units.pop())
                self.unsharder.reshard(unit)
                if self.settings.prefetch == "post":
                    self.unsharder.prefetch(order.following_in_backward)
                for bucket in unit.buckets:
                    self.reducer.post_backward(bucket)

    def _end_backward(self, order: ExecutionOrder) -> None:
        """Autograd calls it at the end of the backward pass, once for each forward pass that it went through."""
        with private_api.untracked(), private_api.plain_tensors(), torch.no_grad():
            self._rewind(order, 0)
            self._backward_orders.remove(order)
            if self._backward_orders:  # such as when a reentrant checkpoint has run a backward pass inside another
                return
            if not self.reducer.is_deferring:
                self.reducer.finish()
                if not self._has_compared_replicas:
                    self._has_compared_replicas = True
                    warn_if_weights_differ(self.buckets, self.comms.replicate, self.warner)
                if self._buffer_sync:
                    self._buffer_sync.run()
                if self.uses_fp16:
                    self.layout.propagate_overflow()
            self.unsharder.end_backward(self.reducer.sync)

    # Between passes

    def end_step(self) -> None:
        """After an optimizer's step. Warn if weights that train have run since the last one, and got no gradient."""
        self.unsharder.invalidate()
        self.comm_stream.op_log.entries.append("step")
        missed = self._has_run_since_step and not self.reducer.has_new_gradients
        self._has_run_since_step = self.reducer.has_new_gradients = False
        if missed and any(unit.is_trainable for unit, _ in self._last_order_with_backward.entries):
            self.warner.warn(f"optimizer.step: no weight has got a gradient since the last step. {BACKWARD_REMEDY}")

    def require_unchanged(self) -> None:
        """Raise an ArgumentError if a parameter has been moved, cast, replaced, frozen or unfrozen since `shard`."""
        with private_api.plain_tensors():
            for bucket in self.buckets:
                bucket.require_unchanged()

    def check_before_gather(self) -> None:
        """On all ranks, before whole weights are handed out: raise or warn of what only the next pass would notice."""
        self.comm_stream.op_log.require_in_step()
        self.comm_stream.op_log.compare_shards(self.comms.shard)
        if name := next((name for bucket in self.buckets for name in bucket.sharded.moved_names()), None):
            self.warner.warn(f"{name} has been moved or cast, and is gathered as it was before. {MOVE_REMEDY}")

    def make_parameters_plain(self) -> None:
        """For the step of an optimizer that is known to be right on shards, until `track_parameters`."""
        self._parameters_are_plain = True
        make_plain(self.bucket_of)

    def track_parameters(self) -> None:
        if self._parameters_are_plain:
            self._parameters_are_plain = False
            for bucket in self.buckets:
                bucket.sharded.track()

    def reset(self) -> None:
        """Become idle: no pass is running, the modules hold sharded parameters, and the comm stream is waited for."""
        if self._call_stack or self._backward_orders:
            # A pass that did not end left unsharded parameters in the modules, so `model.zero_grad()` missed these.
            for parameter in self.layout.shard_specs:
                parameter.grad = None
        self._call_stack = []
        self._backward_orders = []
        self.entry_hooks.resume()
        self.comm_stream.op_log.clear()
        for unit in self._hooked_units:
            unit.active_passes = 0
            for bucket in unit.buckets:
                bucket.use_sharded_params()
        self.reducer.reset()
        self.unsharder.invalidate()

    def ensure_idle(self, op_name: str) -> None:
        """Clean up after a pass that failed, if one did. Raise an ArgumentError inside `gathered`."""
        if self.in_gathered:
            raise ArgumentError(f"{op_name}: it cannot be inside gathered()")
        if self._call_stack or self._backward_orders:
            self.reset()


def _on_gradient(engine: "weakref.ref[ShardingEngine]", parameter: Tensor) -> None:
    """The reference is weak, because Python's collector cannot see a cycle through a tensor's hooks."""
    if alive := engine():
        alive.ensure_in_backward()


# Autograd calls these, maybe from a `backward()` inside compiled code.
private_api.compile_methods_only_inline(ShardingEngine)
private_api.compile_only_inline(_on_gradient)


def _clone_returned_weights(unit: Unit, module: nn.Module, output: Any) -> Any:
    """Replace any of a unit's weights in its output by a copy, because their memory is about to be freed."""

    def is_weight(x: Tensor) -> bool:
        return any(bucket.is_view_of_unsharded(x) for bucket in unit.buckets)

    output = tree_map_only(Tensor, lambda x: x.clone() if is_weight(x) else x, output)
    if any(map(is_weight, tensors_in(output))):  # in an object that a pytree cannot rebuild
        raise ArgumentError(f"a {type(module).__name__} returns one of its weights, expected a clone() of it")
    return output
