"""Turning off the kernels with which vLLM sums past its communicator, and putting in our fused norm."""

import functools
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import Mode
from .hooks import Engine
from .imports import after_import, replace_everywhere

VLLM = Engine("vLLM", "vllm", "0.35.0")

TURNED_OFF = (
    "vLLM's custom, FlashInfer and symmetric-memory all-reduce, fuse_allreduce_rms, and models' fused all-reduces"
)

_VARIABLES = (
    "VLLM_ALLREDUCE_USE_FLASHINFER",
    "VLLM_ALLREDUCE_USE_FLASHINFER_PCIE_IPC",
    "VLLM_ALLREDUCE_USE_SYMM_MEM",
    "VLLM_ENABLE_GEMM_RS",
    "VLLM_KIMI_K3_GEMM_AR",
)

# The functions that set up a fused sum, each with what it returns on hardware that cannot run that sum.
_GATES = {
    "vllm.distributed.device_communicators.flashinfer_all_reduce:_resolve_fi_ar_backend": (None, False),
    "vllm.models.beam.nvidia.allreduce:BeamAllReduceWorkspace.create": None,
    "vllm.models.inkling.nvidia.ops.lamport:initialize_lamport_rs_conv": None,
    "vllm.models.inkling2.nvidia.ops.allreduce:Inkling2AllReduceWorkspace.create": None,
    "vllm.models.minimax_m3.nvidia.ops.finalize_allreduce_norm:supports_fused_moe_finalize": False,
    "vllm.models.muse_spark.nvidia.ops.gemm_rs:maybe_create_gemm_rs": None,
    "vllm.models.muse_spark.nvidia.ops.mnnvl_fusions:_create_on_all_tp_ranks": None,
}
_KIMI = "vllm.models.kimi_k3.nvidia.latent_moe_runner"
_MINIMAX_KERNEL = "vllm.model_executor.layers.minimax_rms_norm.rms_norm_tp:_MINIMAX_FUSED_AR_RMS_QK"

# What models that are not compiled call for a sum and the norm after it, each with the offset of the norm's weight.
_FUSED_NORMS = {
    "vllm.models.common.ops.fused_allreduce_rms_norm:fused_allreduce_rms_norm": 0.0,
    "vllm.model_executor.layers.fused_allreduce_gemma_rms_norm:fused_allreduce_gemma_rms_norm": 1.0,
}


def install(mode: Mode) -> None:
    for name in _VARIABLES:
        os.environ[name] = "0"
        if VLLM.find(f"vllm.envs:{name}"):
            raise VLLM.changed(f"{name} was read before the plugin could turn it off")

    VLLM.find("vllm.config:ParallelConfig", "disable_custom_all_reduce")
    VLLM.find("vllm.config:PassConfig", "fuse_allreduce_rms")
    VLLM.wrap("vllm.config:VllmConfig.__post_init__", _finish_config)
    # Models trace other code with the gates shut, and vLLM loads a compiled model by this key with no other check.
    VLLM.wrap(
        "vllm.config:VllmConfig.compile_factors",
        lambda original, *args, **kwargs: original(*args, **kwargs) | {"pynccl_lite": mode.value},
    )

    for path, answer in _GATES.items():
        _when_imported(path, _shut_gate, answer)
    _when_imported(_MINIMAX_KERNEL, VLLM.replace, None)
    after_import(VLLM, _KIMI, _shut_kimi_gate)
    if mode is Mode.LOW_LATENCY:
        for path, weight_offset in _FUSED_NORMS.items():
            _when_imported(path, _fuse_norm, weight_offset)


def turn_off_in(config: Any) -> None:
    config.parallel_config.disable_custom_all_reduce = True
    config.compilation_config.pass_config.fuse_allreduce_rms = False


def _finish_config(original: Callable[[Any], None], config: Any) -> None:
    turn_off_in(config)  # first, since the fusion adds a range of sizes to compile for
    original(config)


def _when_imported(path: str, hook: Callable[[str, Any], None], argument: object) -> None:
    after_import(VLLM, path.partition(":")[0], functools.partial(hook, path, argument))


def _shut_gate(path: str, answer: object) -> None:
    replace = VLLM.replace if "." in path.partition(":")[2] else functools.partial(replace_everywhere, VLLM)
    replace(path, lambda *args, **kwargs: answer)


def _shut_kimi_gate() -> None:
    """Only for this module, since others ask the same question for more than sums."""
    unsupported = VLLM.find(f"{_KIMI}:SymmetricMemoryTopology.UNSUPPORTED")
    VLLM.replace(f"{_KIMI}:get_symmetric_memory_topology", lambda group: unsupported)


def _fuse_norm(path: str, weight_offset: float) -> None:
    original = VLLM.find(path, "hidden_states", "residual", "norm")
    get_tp_group = VLLM.find("vllm.distributed.parallel_state:get_tp_group")
    in_microbatch = VLLM.find("vllm.v1.worker.ubatching:dbo_enabled")

    def fused(hidden_states: Tensor, residual: Tensor | None, norm: Any) -> Any:
        # Dynamo cannot trace our call, and between microbatches it is vLLM's all-reduce that changes streams.
        if torch.compiler.is_compiling() or residual is None or in_microbatch():
            return original(hidden_states, residual, norm)
        ours: Any = getattr(get_tp_group().device_communicator, "pynccl_comm", None)
        if not (getattr(ours, "low_latency", False) and _can_fuse(hidden_states, residual, norm.weight)):
            return original(hidden_states, residual, norm)
        # vLLM's versions of both may overwrite the input, and that for RMSNorm the residual. That for Gemma never does.
        if weight_offset:
            residual = residual.clone()
        return ours.communicator.all_reduce_rms_norm(
            hidden_states, residual, norm.weight, eps=norm.variance_epsilon, weight_offset=weight_offset
        )

    replace_everywhere(VLLM, path, fused)


def _can_fuse(x: Tensor, residual: Tensor, weight: Tensor) -> bool:
    same_kind = x.dtype == residual.dtype == weight.dtype and x.shape == residual.shape
    return same_kind and x.is_contiguous() and residual.is_contiguous()
