"""A config's `distributed` section, applied to a model."""

import multiprocessing
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import torch
from torch import nn

from ..comm import Communicator, Mesh
from ..comm.mesh import resolved_shape
from ..errors import ArgumentError
from ..parallel import ops, tensor_parallel
from ..parallel.plans import TPPlan
from ..parallel.sharding import shard
from ..parallel.sharding.meta import InitFn
from ..parallel.sharding.units import Units, find_units
from . import float8
from .activation_checkpointing import checkpoint_activations, costly_operators, expand_overloads
from .config.fields import validate
from .config.schema import DistributedConfig

Model = TypeVar("Model", bound=nn.Module)

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def parallelize(
    model: Model,
    mesh: Mesh | Communicator,
    config: Mapping[str, Any],
    *,
    units: Units = None,
    tp_plan: TPPlan | None = None,
    no_recompute_ops: Iterable[Any] | None = None,
    init_fn: InitFn | None = None,
) -> Model:
    """Apply tensor parallelism, float8, activation checkpointing, `torch.compile` and `shard`, in place and in order.

    Every rank calls it. Those of torch's global switches that the config names are set for the whole process.

    Args:
        model: The model, which may be on the meta device.
        mesh: The ranks. It must agree with any sizes in the config.
        config: The keys of a training config's `distributed` section.
        units: As for `shard`, and by default the config's. The innermost are what is checkpointed and compiled.
        tp_plan: How to split the layers if the mesh has `tp` over 1. By default a Hugging Face model's own plan.
        no_recompute_ops: The operators whose results selective checkpointing keeps, such as `torch.ops.aten.mm`.
            By default matrix products and attention.
        init_fn: Initializes one module's weights, for a model on the meta device.

    Returns:
        `model` itself.

    Raises:
        ArgumentError: If the config has a bad key, or does not fit the mesh, the model or the device.
    """
    if not (isinstance(model, nn.Module) and isinstance(mesh, Mesh | Communicator) and isinstance(config, Mapping)):
        got = ", ".join(type(each).__name__ for each in (model, mesh, config))
        raise ArgumentError(f"parallelize: got {got}, expected a torch module, a Mesh or Communicator, and a dict")
    options = validate(DistributedConfig, dict(config), lambda _: "parallelize")
    if units is None:
        units = options.units
    try:
        _require_matching_mesh(mesh, options)
        all_units = find_units(model, units, options.reshard_after_forward)
        saved_operators = _saved_operators(options, no_recompute_ops)
        if options.float8_recipe:
            comm = mesh.comm if isinstance(mesh, Mesh) else mesh
            float8.require_hardware(torch.device(comm.device))
    except ArgumentError as error:
        raise ArgumentError(f"parallelize: {error}") from None
    if options.cuda_graph:
        warnings.warn("parallelize: cuda_graph is of a whole step; pass yours to capture_step", stacklevel=2)
    _set_global_switches(options)

    if isinstance(mesh, Mesh) and mesh.shape["tp"] > 1:
        tensor_parallel(model, mesh, tp_plan)
        # Recomputing collectives would cost traffic, and torch 2.13 cannot compile that.
        saved_operators += ops.operators()
    if options.float8_recipe:
        float8.convert(model, options.float8_recipe, options.float8_filter)
    for unit in all_units:
        # Only the innermost units are wrapped, so that no hook of `shard` is recomputed or compiled.
        if any(inner in all_units for inner in unit.modules() if inner is not unit):
            continue
        if options.activation_checkpointing or options.selective_activation_checkpointing:
            checkpoint_activations(unit, saved_operators)
        if options.compile:
            unit.forward = torch.compile(unit.forward)
    return shard(
        model,
        mesh,
        stage=options.stage,
        units=units,
        param_dtype=DTYPES[options.model_dtype] if "model_dtype" in options.model_fields_set else None,
        reduce_dtype=DTYPES[options.reduce_dtype] if options.reduce_dtype else None,
        init_fn=init_fn,
        find_unused=options.find_unused,
        reshard_after_forward=options.reshard_after_forward,
        prefetch=options.prefetch,
    )


def _require_matching_mesh(mesh: Mesh | Communicator, options: DistributedConfig) -> None:
    if isinstance(mesh, Mesh):
        shape = mesh.shape
        world_size = mesh.comm.world_size
    else:
        shape = {"dp_replicate": 1, "dp_shard": mesh.world_size, "tp": 1}
        world_size = mesh.world_size
    for key, axis in (("dp_replicate", "dp_replicate"), ("dp_shard", "dp_shard"), ("tp_size", "tp")):
        if key in options.model_fields_set and getattr(options, key) not in (-1, shape[axis]):
            wanted_shape = resolved_shape(options.mesh_sizes, world_size)
            wanted = ", ".join(f"{name}={size}" for name, size in wanted_shape.items())
            actual = ", ".join(f"{name}={shape[name]}" for name in wanted_shape)
            raise ArgumentError(f"the mesh has {actual}, expected the config's: Mesh(comm, {wanted})")


def _saved_operators(options: DistributedConfig, no_recompute_ops: Iterable[Any] | None) -> list[Any]:
    if not options.selective_activation_checkpointing:
        return []
    return costly_operators() if no_recompute_ops is None else expand_overloads(no_recompute_ops)


def _set_global_switches(options: DistributedConfig) -> None:
    matmul = torch.backends.cuda.matmul
    if options.matmul_allow_tf32 is not None:
        matmul.allow_tf32 = options.matmul_allow_tf32
    if options.allow_bf16_reduced_precision_reduction is not None:
        matmul.allow_bf16_reduced_precision_reduction = options.allow_bf16_reduced_precision_reduction
    if options.detect_anomaly is not None:
        torch.autograd.set_detect_anomaly(options.detect_anomaly)
    if options.compile_cache_size_limit is not None:
        torch.compiler.config.recompile_limit = options.compile_cache_size_limit
    if options.spawn_method is not None:
        multiprocessing.set_start_method(options.spawn_method, force=True)
