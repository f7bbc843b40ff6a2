"""Turning off SGLang's own kernels for collectives, in which a hang is out of our sight, and using our fused norm."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...comm.low_latency import DEFAULT_MAX_BYTES
from . import Mode
from .imports import after_import
from .sglang_collectives import PARALLEL_STATE, SGLANG

TURNED_OFF = (
    "custom all-reduce and the fused kernels that share its workspace, FlashInfer's all-reduce and its fusion, "
    "PCIe IPC all-reduce, MSCCL++, torch's symmetric-memory all-reduce, and the multimem all-gather"
)

_COMMUNICATORS = "sglang.srt.distributed.device_communicators"
_FUSIONS = "sglang.srt.layers.layer_boundary.fusions.allreduce"

# Models and layers read these. SGLang itself turns on FlashInfer's fusion for some models.
_OPTIONS = {
    "disable_custom_all_reduce": True,  # with it goes quick reduce
    "enable_mscclpp": False,
    "enable_torch_symm_mem": False,
    "enforce_disable_flashinfer_allreduce_fusion": True,
    "flashinfer_allreduce_fusion_backend": None,
}
# Groups read what these have set from the options.
_SWITCHES = ("set_custom_all_reduce", "set_flashinfer_allreduce_only", "set_mscclpp", "set_torch_symm_mem_all_reduce")

_Pair = tuple[Tensor, Tensor]


def install(mode: Mode) -> None:
    _answer_no("pcie_ipc_ar", "eligible_group")
    _answer_no("symm_workspace", "is_symm_workspace_supported")  # some models ask for one whatever the options say
    module = f"{_COMMUNICATORS}.triton_symm_mem_ag"
    after_import(SGLANG, module, lambda: SGLANG.wrap(f"{module}:MultimemAllGatherer.__init__", _disabled, "enabled"))
    if mode is Mode.LOW_LATENCY:
        after_import(SGLANG, _FUSIONS, _hook_norms)


def turn_off() -> None:
    """In a scheduler that is about to make its groups. SGLang has settled its options by then."""
    SGLANG.find("sglang.srt.runtime_context:RuntimeContext.override", "source")
    context = SGLANG.find("sglang.srt.runtime_context:get_context")()
    try:
        context.override("pynccl_lite", **_OPTIONS)
    except ValueError as error:
        raise SGLANG.changed(str(error)) from error
    for switch in _SWITCHES:
        SGLANG.find(f"{PARALLEL_STATE}:{switch}", "enable")(enable=False)


def _answer_no(module: str, function: str) -> None:
    module = f"{_COMMUNICATORS}.{module}"
    after_import(SGLANG, module, lambda: SGLANG.replace(f"{module}:{function}", lambda *args, **kwargs: False))


def _disabled(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    original(*args, **kwargs | {"enabled": False})


def _hook_norms() -> None:
    """Between attention and the FFN, and between layers, SGLang offers the sum, the residual and the norm to a fused
    kernel. None declines. `GroupCoordinator.fused_allreduce_rmsnorm` would not do, since only ROCm calls it.
    """
    parallel = SGLANG.find(f"{_FUSIONS}:get_parallel")
    output_group = SGLANG.find(f"{_FUSIONS}:post_experts_reduction_group")
    unreduced = SGLANG.find(f"{_FUSIONS}:UnreducedOutput", "partial", "group")
    gemma_norm = SGLANG.find(f"{_FUSIONS}:GemmaRMSNorm")
    plain_norm = SGLANG.find(
        f"{_FUSIONS}:RMSNorm", "var_hidden_size", "cast_x_before_out_mul", "fp32_residual", "override_orig_dtype"
    )

    def fuse(group: Any, norm: Any, x: Tensor, residual: Tensor | None) -> _Pair | None:
        # A compiled graph serves all batch sizes, and fuses the norm with what follows it.
        if torch.compiler.is_compiling() or residual is None or parallel().attn_dp_enabled:
            return None
        if type(norm) is gemma_norm:
            return _sum_and_norm(group, x, residual, norm, weight_offset=1.0)
        if type(norm) is plain_norm and not (
            norm.variance_size_override or norm.cast_x_before_out_mul or norm.fp32_residual or norm.override_orig_dtype
        ):
            return _sum_and_norm(group, x, residual, norm, weight_offset=0.0)
        return None

    def before_ffn(
        _: object, plan: Any, hidden_states: Tensor, residual: Tensor | None, forward_batch: object, *,
        use_attn_tp_group: bool = True,
    ) -> _Pair | None:  # fmt: skip
        group = parallel().attn_tp_group if use_attn_tp_group else output_group()
        return fuse(group, plan.norm, hidden_states, residual)

    def before_attention(
        _: object, plan: Any, owed: Any, residual: Tensor | None, forward_batch: object,
        post_residual_addition: Tensor | None, **quantization: bool,
    ) -> _Pair | None:  # fmt: skip
        if isinstance(owed, unreduced) and post_residual_addition is None and owed.group is output_group():
            return fuse(owed.group, plan.norm, owed.partial, residual)
        return None

    SGLANG.wrap(f"{_FUSIONS}:fused_ffn_input", before_ffn, "plan", "hidden_states", "residual", "use_attn_tp_group")
    SGLANG.wrap(f"{_FUSIONS}:fused_attn_input", before_attention, "plan", "owed", "residual", "post_residual_addition")


def _sum_and_norm(group: Any, x: Tensor, residual: Tensor, norm: Any, weight_offset: float) -> _Pair | None:
    """All ranks decide alike, since they have tensors of the same form."""
    ours, weight = group.pynccl_comm, norm.weight.data
    if ours is None or not ours.low_latency or not 0 < x.nbytes <= DEFAULT_MAX_BYTES:
        return None
    if x.shape != residual.shape or x.shape[-1:] != weight.shape:
        return None
    if not all(t.dtype == x.dtype and t.device == x.device and t.is_contiguous() for t in (x, residual, weight)):
        return None
    ours.communicator.all_reduce_rms_norm(x, residual, weight, eps=norm.variance_epsilon, weight_offset=weight_offset)
    return x, residual
