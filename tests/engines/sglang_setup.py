"""Start SGLang's groups in a rank process as its scheduler does, with no model and none of its compiled kernels."""

import functools
import importlib.util
import inspect
import os
import sys

import torch

from .stubs import stub

OPERATORS = (
    "inplace_all_reduce",
    "outplace_all_reduce",
    "reg_all_gather_into_tensor",
    "reg_all_to_all_single",
    "reg_reduce_scatter_tensor",
)


@functools.cache
def prepare():
    """Make SGLang importable. Call it before importing SGLang."""
    # Stubbed: torchvision, which ServerArgs imports for image models. Its binary does not load with torch's CPU build.
    if not importlib.util.find_spec("torchvision"):
        from transformers.utils import is_torchvision_available

        is_torchvision_available()  # transformers remembers the answer, and so leaves the stub alone
        stub("torchvision")
    # Stubbed: SGLang's kernels, which its layers import wherever torch sees a GPU, even for ranks on the CPU.
    if torch.cuda.is_available():
        stub("sgl_kernel")
    sys.modules["vllm"] = None  # SGLang borrows from vLLM if it can, and its users do not have both
    # SGLang's own all-reduce kernels need a GPU for each rank. Without this module, the older ones turn themselves off.
    sys.modules["sgl_kernel.allreduce"] = None
    os.environ["SGLANG_OPT_USE_CUSTOM_ALL_REDUCE_V2"] = "0"


def import_scheduler():
    """Return the scheduler's module, which its process has imported before it loads the plugins."""
    prepare()
    # Stubbed: what the scheduler imports for tool calls, images, hashes, logit processors and its title.
    stub("sglang.srt.entrypoints.openai", "sglang.srt.managers.multimodal_processor")
    stub("blake3", "dill", "partial_json_parser", "setproctitle")
    return importlib.import_module("sglang.srt.managers.scheduler")


def start(rank, world_size, port, device, **options):
    """Load the plugins, start the groups over gloo, and return the tensor-parallel `GroupCoordinator`.

    `device` is "cpu" or "cuda", where all ranks share the first GPU. `options` go to `ServerArgs`.
    """
    prepare()
    from sglang.srt.plugins import load_plugins

    load_plugins()

    from sglang.srt.distributed import bootstrap, parallel_state
    from sglang.srt.runtime_context import SpawnRanks, publish
    from sglang.srt.server_args import ServerArgs

    if device == "cpu":
        _keep_on_the_host(parallel_state)
    else:
        torch.cuda.set_device(0)
    arguments = ServerArgs(model_path="dummy", device=device, **{"tp_size": world_size} | options)
    publish(arguments, role="scheduler", ranks=SpawnRanks(world_rank=rank, gpu_id=0))
    # Two steps of init_parallel_runtime. The whole would choose torch's NCCL, and on the CPU pin ranks to NUMA nodes.
    bootstrap._set_all_reduce_flags()
    bootstrap._init_parallel_groups(
        backend="gloo", dist_init_method=f"tcp://127.0.0.1:{port}", server_args=arguments, gpu_id=0
    )
    return parallel_state.get_tp_group()


def _keep_on_the_host(parallel_state):
    """SGLang sends CPU tensors straight to gloo, and has its operators for CUDA alone. Have them take a GPU's path."""
    parallel_state._group_coordinator_device = lambda local_rank: torch.device("cpu")
    torch.Tensor.is_cpu = property(lambda self: False)
    for name in OPERATORS:
        torch.library.impl(f"sglang::{name}", "cpu", inspect.unwrap(getattr(parallel_state, name)))
