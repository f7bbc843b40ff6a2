"""Start vLLM's groups in a rank process as its GPU worker does, with no model and none of its compiled kernels."""

import functools
import os
import sys
from contextlib import ExitStack, nullcontext
from types import SimpleNamespace

import torch

from pynccl_lite.nccl import Library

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
    sys.modules["vllm.cumem_allocator"] = None  # a binary that vLLM can do without, unless it fails to load
    for name in KERNELS:
        torch.library.define(f"_C::{name}", "() -> ()")
    for name in QUESTIONS:
        torch.library.define(f"_C::{name}", "(int capability) -> bool")
        torch.library.impl(f"_C::{name}", "default", lambda capability: False)
    if device == "cuda":  # the one for which the ranks' way of sharing the GPU was chosen
        os.environ["VLLM_NCCL_SO_PATH"] = str(Library().path)

    import vllm.platforms
    from vllm.platforms import cuda

    class OnTheHost(cuda.NonNvmlCudaPlatform):
        device_type = "cpu"
        dispatch_key = "CPU"
        supported_dtypes = (torch.bfloat16, torch.float32)

        @classmethod
        def get_device_capability(cls, device_id=0):
            return None

    vllm.platforms.current_platform = OnTheHost() if device == "cpu" else cuda.CudaPlatform()


def load_plugins(device):
    """As each of vLLM's processes does, through the entry points of the installed packages."""
    prepare(device)
    from vllm.plugins import load_general_plugins

    load_general_plugins()


def start(rank, world_size, port, device, **options):
    """Load the plugins, start the groups over gloo, and return the tensor-parallel `GroupCoordinator`.

    `device` is "cpu" or "cuda", where all ranks share the first GPU. `options` go to `VllmConfig`, which then stays
    the current one.
    """
    load_plugins(device)

    import vllm.ir
    from vllm.config import DeviceConfig, ParallelConfig, VllmConfig, set_current_vllm_config
    from vllm.distributed import parallel_state
    from vllm.v1.worker.gpu_worker import init_worker_distributed_environment

    if device == "cpu":
        keep_on_the_host()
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


def worker_with(**runner):
    """vLLM's GPU worker, with these methods in place of a model runner."""
    from vllm.config import get_current_vllm_config
    from vllm.v1.worker.gpu_worker import Worker

    worker = Worker.__new__(Worker)
    worker.vllm_config = get_current_vllm_config()
    worker.model_runner = SimpleNamespace(eplb=SimpleNamespace(suppress=nullcontext), **runner)
    worker.profiler = None
    worker.elastic_ep_executor = SimpleNamespace(shutdown=lambda: None)
    return worker


def warm_up(function):
    """Run a function where the worker compiles its model and captures its graphs."""
    worker = worker_with()
    worker._compile_or_warm_up_model = function
    return worker.compile_or_warm_up_model()


def shut_down(release_model=lambda: None):
    """End as a worker process does."""
    from vllm.v1.executor.multiproc_executor import WorkerProc

    process = WorkerProc.__new__(WorkerProc)
    process.rpc_broadcast_mq = process.worker_response_mq = None
    process.worker = worker_with(shutdown=release_model)
    process.shutdown()


def keep_on_the_host():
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
