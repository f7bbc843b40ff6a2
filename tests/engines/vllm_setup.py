"""Start vLLM's groups in a rank process as its GPU worker does, with no model and none of its compiled kernels."""

import functools
import os
from contextlib import ExitStack, nullcontext
from types import SimpleNamespace

import torch

from .stubs import stub

# The operators of vLLM's binary that its compile passes name. Here they have a name and no kernel.
KERNELS = (
    "dynamic_per_token_scaled_fp8_quant",
    "dynamic_scaled_fp8_quant",
    "fused_add_rms_norm",
    "fused_add_rms_norm_static_fp8_quant",
    "fused_qk_norm_rope",
    "rms_norm",
    "rms_norm_dynamic_per_token_quant",
    "rms_norm_static_fp8_quant",
    "rotary_embedding",
    "silu_and_mul",
    "silu_and_mul_per_block_quant",
    "silu_and_mul_quant",
    "static_scaled_fp8_quant",
)
# What vLLM asks its binary on import. The answer is no.
QUESTIONS = ("cutlass_scaled_mm_supports_block_fp8", "cutlass_scaled_mm_supports_fp8")

_for_good = ExitStack()


@functools.cache
def prepare(device):
    """Make vLLM importable, on its CUDA platform whatever the device. Call it before importing vLLM."""
    # Stubbed: the binaries that vLLM's CUDA platform and its attention layers import. They need torch's CUDA build.
    stub("vllm._C_stable_libtorch", "vllm.vllm_flash_attn._vllm_fa2_C", "vllm.vllm_flash_attn._vllm_fa3_C")
    for name in KERNELS:
        torch.library.define(f"_C::{name}", "() -> ()")
    for name in QUESTIONS:
        torch.library.define(f"_C::{name}", "(int capability) -> bool")
        torch.library.impl(f"_C::{name}", "default", lambda capability: False)
    os.environ["VLLM_ALLREDUCE_USE_SYMM_MEM"] = "0"  # torch's symmetric memory needs a GPU for each rank

    import vllm.platforms
    from vllm.platforms import cuda

    class OnTheHost(cuda.NonNvmlCudaPlatform):
        device_type = "cpu"
        dispatch_key = "CPU"

        @classmethod
        def get_device_capability(cls, device_id=0):
            return None

    vllm.platforms.current_platform = OnTheHost() if device == "cpu" else cuda.CudaPlatform()


def start(rank, world_size, port, device, **options):
    """Load the plugins, start the groups over gloo, and return the tensor-parallel `GroupCoordinator`.

    `device` is "cpu" or "cuda", where all ranks share the first GPU. `options` go to `VllmConfig`, which then stays
    the current one.
    """
    prepare(device)
    from vllm.plugins import load_general_plugins

    load_general_plugins()

    import vllm.ir
    from vllm.config import DeviceConfig, ParallelConfig, VllmConfig, set_current_vllm_config
    from vllm.distributed import parallel_state
    from vllm.v1.worker.gpu_worker import init_worker_distributed_environment

    if device == "cpu":
        _keep_on_the_host()
    else:
        torch.cuda.set_device(0)
    defaults = {
        "device_config": DeviceConfig(device),
        # Left to choose, vLLM refuses more ranks than GPUs.
        "parallel_config": ParallelConfig(tensor_parallel_size=world_size, distributed_executor_backend="mp"),
    }
    config = VllmConfig(**defaults | options)
    _for_good.enter_context(set_current_vllm_config(config))
    config.kernel_config.ir_op_priority.set_default()
    vllm.ir.set_default_torch_wrap(config.compilation_config.ir_enable_torch_wrap)
    init_worker_distributed_environment(config, rank, f"tcp://127.0.0.1:{port}", local_rank=0, backend="gloo")
    return parallel_state.get_tp_group()


def _keep_on_the_host():
    from vllm.distributed.parallel_state import GroupCoordinator
    from vllm.distributed.weight_transfer import nccl_common

    class Stream(torch.cpu.Stream):
        def __init__(self, device=None):
            super().__init__()

    cpu = torch.device("cpu")
    GroupCoordinator.device = property(lambda self: cpu, lambda self, device: None)
    nccl_common.torch = SimpleNamespace(accelerator=SimpleNamespace(current_device_index=lambda: cpu))
    # Stubbed: CUDA's streams, for graph_capture and weight transfer. A communicator on the CPU takes None for a stream.
    torch.cuda.Stream = Stream
    torch.cuda.current_stream = lambda device=None: None
    torch.cuda.stream = nullcontext
