"""The plugin for vLLM.

vLLM loads it in the API server before it makes the config, in the engine core, and in each worker once that has been
sent the config. Only workers need most of the hooks, so each is set when vLLM imports its module.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from ...errors import Error
from . import VARIABLE, Mode, vllm_kernels
from .communicator import run_in_background, run_patiently
from .imports import after_import, replace_everywhere
from .vllm_communicator import PyNcclCommunicator, Role, role
from .vllm_kernels import TURNED_OFF, VLLM

_PYNCCL = "vllm.distributed.device_communicators.pynccl:PyNcclCommunicator"
_DEVICE_COMMUNICATOR = "vllm.distributed.device_communicators.cuda_communicator"
_WORKER = "vllm.v1.worker.gpu_worker"
_RAY = "vllm.ray.ray_env"  # which variables its actors inherit
_ELASTIC = "vllm.distributed.elastic_ep.elastic_execute"

# The worker's methods in which ranks may be minutes apart.
_SLOW_PHASES = (
    "init_device",
    "load_model",
    "determine_available_memory",
    "initialize_from_config",
    "extend_kv_cache",
    "compile_or_warm_up_model",  # with the capture of graphs
    "reload_weights",
    "init_weight_transfer_engine",
    "start_weight_update",
    "start_draft_weight_update",
    "update_weights",
    "finish_weight_update",
    "sleep",
    "wake_up",
    "checkpoint_prepare",
    "checkpoint_restore",
    "save_sharded_state",
    "save_tensorized_model",
    "elastic_ep_execute",
)
# A stage waits for all the stages before it, and each rank moves experts when its own thread gets to it.
_GROUPS_THAT_WAIT_LONG = ("pp", "eplb")

_UNWATCHED = (
    "calls that vLLM makes on torch.distributed (between pipeline stages, broadcasts, gathers to one rank), "
    "all-to-all libraries such as DeepEP, KV transfer, --monokernel, and the kernels with which models and context "
    "parallelism gather through peer memory"
)

_has_reported = False


def install(mode: Mode) -> None:
    VLLM.require_drop_in(_PYNCCL, PyNcclCommunicator)
    replace_everywhere(VLLM, _PYNCCL, PyNcclCommunicator)
    VLLM.find("vllm.config:ParallelConfig", "enable_fault_tolerance", "enable_elastic_ep")
    vllm_kernels.install(mode)
    after_import(VLLM, _DEVICE_COMMUNICATOR, functools.partial(_hook_device_communicator, mode))
    after_import(VLLM, _WORKER, _hook_worker)
    after_import(VLLM, _RAY, lambda: VLLM.find(f"{_RAY}:DEFAULT_ENV_VAR_PREFIXES").add("PYNCCL_LITE_"))
    # A thread sends weights to workers that are still starting, while the server goes on.
    after_import(VLLM, _ELASTIC, lambda: VLLM.wrap(f"{_ELASTIC}:ElasticEPScalingExecutor.execute", run_in_background))


def _hook_worker() -> None:
    for method in _SLOW_PHASES:
        VLLM.wrap(f"{_WORKER}:Worker.{method}", run_patiently)
    VLLM.wrap(f"{_WORKER}:init_worker_distributed_environment", _start_groups, "vllm_config")


def _start_groups(original: Callable[..., None], vllm_config: Any, *args: Any, **kwargs: Any) -> None:
    if not VLLM.find("vllm.platforms:current_platform.is_cuda")():
        raise Error(f"the plugin needs vLLM's platform for NVIDIA GPUs. Unset {VARIABLE}.")
    vllm_kernels.turn_off_in(vllm_config)  # it may come from a process that lacks the plugin
    original(vllm_config, *args, **kwargs)


def _hook_device_communicator(mode: Mode) -> None:
    set_custom_all_reduce = VLLM.find("vllm.distributed.parallel_state:set_custom_all_reduce", "enable")
    current_config = VLLM.find("vllm.config:get_current_vllm_config_or_none")

    def construct(original: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
        unique_name = inspect.signature(original).bind(self, *args, **kwargs).arguments.get("unique_name", "")
        group = unique_name.partition(":")[0]
        set_custom_all_reduce(False)  # with it go AITER's all-reduce and quick reduce
        token = role.set(_role_of(group, current_config()))
        try:
            original(self, *args, **kwargs)
        finally:
            role.reset(token)
        if self.world_size > 1:
            _start(_only_communicator_of(self), group, mode)

    VLLM.wrap(f"{_DEVICE_COMMUNICATOR}:CudaCommunicator.__init__", construct, "unique_name")


def _role_of(group: str, config: Any) -> Role:
    parallel = config and config.parallel_config
    replicas_may_go = bool(parallel and (parallel.enable_fault_tolerance or parallel.enable_elastic_ep))
    return Role(waits_long=group in _GROUPS_THAT_WAIT_LONG, outlives_peers=replicas_may_go and group != "tp")


def _only_communicator_of(device_communicator: Any) -> PyNcclCommunicator:
    """vLLM keeps each of its ways to sum in an attribute whose name ends in _comm."""
    found = {name: each for name, each in vars(device_communicator).items() if name.endswith("_comm") and each}
    ours = found.pop("pynccl_comm", None)
    if not isinstance(ours, PyNcclCommunicator):
        raise VLLM.changed("CudaCommunicator.pynccl_comm is not our communicator")
    if found:
        raise VLLM.changed(f"CudaCommunicator would sum past our communicator, with {', '.join(found)}")
    return ours


def _start(ours: PyNcclCommunicator, group: str, mode: Mode) -> None:
    """The main group is the tensor-parallel one, or else the first that has several ranks."""
    global _has_reported
    ours.identify_ranks(f"vLLM's {group} group", needs_plugin=group == "tp")  # vLLM's own kernels are only there
    if group != "tp" and _has_reported:
        return
    _has_reported = True
    if mode is Mode.LOW_LATENCY:
        if group != "tp":
            ours.forgo_low_latency("they are for tensor parallelism")
        elif VLLM.find("vllm.envs:VLLM_BATCH_INVARIANT"):
            ours.forgo_low_latency("VLLM_BATCH_INVARIANT is set, and they add in another order than NCCL")
        else:
            ours.try_low_latency()
    ours.report(mode, f"{VLLM}'s {group} group", TURNED_OFF, _UNWATCHED)
