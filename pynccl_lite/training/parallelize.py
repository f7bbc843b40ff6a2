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
from ..parallel.plans import Plan
from ..parallel.sharding import shard
from ..parallel.sharding.meta import InitFn
from ..parallel.sharding.units import Units, find_units
from . import float8
from .config.fields import checked
from .config.schema import Distributed
from .recompute import costly_operators, overloads, recompute

Model = TypeVar("Model", bound=nn.Module)

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def parallelize(
    model: Model, mesh: Mesh | Communicator, config: Mapping[str, Any], *, units: Units = None,
    tp_plan: Plan | None = None, no_recompute_ops: Iterable[Any] | None = None, init_fn: InitFn | None = None,
) -> Model:  # fmt: skip
    """Apply tensor parallelism, float8, activation checkpointing, `torch.compile` and `shard`, in place and in order.

    `config` has the keys of a training config's `distributed` section. Selective checkpointing keeps the results of
    `no_recompute_ops`, which by default are matrix products and attention.
    """
    if not (isinstance(model, nn.Module) and isinstance(mesh, Mesh | Communicator) and isinstance(config, Mapping)):
        got = ", ".join(type(each).__name__ for each in (model, mesh, config))
        raise ArgumentError(f"parallelize: got {got}, expected a torch module, a Mesh or Communicator, and a dict")
    chosen = checked(Distributed, dict(config), lambda _: "parallelize")
    units = chosen.units if units is None else units
    try:
        _require_mesh(mesh, chosen)
        found = find_units(model, units, chosen.reshard_after_forward)
        kept = _kept_operators(chosen, no_recompute_ops)
        if chosen.float8_recipe:
            float8.require_hardware(torch.device((mesh.comm if isinstance(mesh, Mesh) else mesh).device))
    except ArgumentError as error:
        raise ArgumentError(f"parallelize: {error}") from None
    if chosen.cuda_graph:
        warnings.warn("parallelize: cuda_graph is of a whole step; pass yours to capture_step", stacklevel=2)
    _set_switches(chosen)
    if isinstance(mesh, Mesh) and mesh.shape["tp"] > 1:
        tensor_parallel(model, mesh, tp_plan)
        kept += ops.operators()  # recomputing them would cost traffic, and torch 2.13 cannot compile it
    if chosen.float8_recipe:
        float8.convert(model, chosen.float8_recipe, chosen.float8_filter)
    for unit in found:
        if not any(inner in found for inner in unit.modules() if inner is not unit):  # our hooks must stay outside
            if chosen.activation_checkpointing or chosen.selective_activation_checkpointing:
                recompute(unit, kept)
            if chosen.compile:
                unit.forward = torch.compile(unit.forward)
    return shard(
        model,
        mesh,
        stage=chosen.stage,
        units=units,
        param_dtype=DTYPES[chosen.model_dtype] if "model_dtype" in chosen.model_fields_set else None,
        reduce_dtype=chosen.reduce_dtype and DTYPES[chosen.reduce_dtype],
        init_fn=init_fn,
        find_unused=chosen.find_unused,
        reshard_after_forward=chosen.reshard_after_forward,
        prefetch=chosen.prefetch,
    )


def _require_mesh(mesh: Mesh | Communicator, chosen: Distributed) -> None:
    plain = {"pp": 1, "dp_replicate": 1, "dp_shard": getattr(mesh, "world_size", 0), "tp": 1}
    shape, size = (mesh.shape, mesh.comm.world_size) if isinstance(mesh, Mesh) else (plain, mesh.world_size)
    axes = {"dp_replicate": "dp_replicate", "dp_shard": "dp_shard", "tp_size": "tp"}
    given = {axis: getattr(chosen, key) for key, axis in axes.items() if key in chosen.model_fields_set}
    if any(wanted not in (-1, shape[axis]) for axis, wanted in given.items()):
        sizes = resolved_shape(chosen.mesh_sizes, size)
        wanted, actual = (", ".join(f"{axis}={each[axis]}" for axis in sizes) for each in (sizes, shape))
        raise ArgumentError(f"the mesh has {actual}, expected the config's: Mesh(comm, {wanted})")


def _kept_operators(chosen: Distributed, given: Iterable[Any] | None) -> list[Any]:
    if chosen.selective_activation_checkpointing:
        return costly_operators() if given is None else overloads(given)
    return []


def _set_switches(chosen: Distributed) -> None:
    matmul = torch.backends.cuda.matmul
    if chosen.matmul_allow_tf32 is not None:
        matmul.allow_tf32 = chosen.matmul_allow_tf32
    if chosen.allow_bf16_reduced_precision_reduction is not None:
        matmul.allow_bf16_reduced_precision_reduction = chosen.allow_bf16_reduced_precision_reduction
    if chosen.detect_anomaly is not None:
        torch.autograd.set_detect_anomaly(chosen.detect_anomaly)
    if chosen.compile_cache_size_limit is not None:
        torch.compiler.config.recompile_limit = chosen.compile_cache_size_limit
    if chosen.spawn_method is not None:
        multiprocessing.set_start_method(chosen.spawn_method, force=True)
