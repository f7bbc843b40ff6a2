"""SGLang's scheduler: the phases in which ranks may be minutes apart, and its own waits between steps."""

import functools
import math
from collections.abc import Callable
from typing import Any

from .communicator import patience, run_patiently
from .imports import after_import
from .sglang_collectives import SGLANG

_SCHEDULER = "sglang.srt.managers.scheduler"
_COMPONENTS = "sglang.srt.managers.scheduler_components"
_CONTEXT = "sglang.srt.runtime_context"

# Each step begins with these, over Gloo or shared memory. A rank that hangs mostly leaves the others waiting there.
_EXCHANGES = {
    "request_receiver:SchedulerRequestReceiver._broadcast_reqs_across_ranks": "the schedulers' broadcast of requests",
    "dp_attn:MLPSyncBatchInfo.all_gather": "the schedulers' exchange of batch sizes",
}

# The server's warm-up comes as ordinary requests, and a kernel is compiled when it is first used. Every rank of a
# group runs as many batches, so the ranks that wait are patient when the one that compiles is.
PATIENT_BATCHES = 16

_SLOW_REQUESTS = (
    "AttachHiCacheStorageReqInput",
    "BeginWeightUpdateReqInput",
    "CheckWeightsReqInput",
    "CheckpointReqInput",
    "ClearHiCacheReqInput",
    "DetachHiCacheStorageReqInput",
    "EndWeightUpdateReqInput",
    "ExpertDistributionReq",
    "InitWeightsSendGroupForRemoteInstanceReqInput",
    "InitWeightsUpdateGroupReqInput",
    "LoadLoRAAdapterFromTensorsReqInput",
    "LoadLoRAAdapterReqInput",
    "PdRoleSwitchReqInput",
    "PluginWeightUpdateReqInput",
    "ProfileReq",
    "ReleaseMemoryOccupationReqInput",
    "ResumeMemoryOccupationReqInput",
    "RpcReqInput",  # such as saving the model
    "SendWeightsToRemoteInstanceReqInput",
    "UpdateWeightFromDiskReqInput",
    "UpdateWeightsFromDistributedReqInput",
    "UpdateWeightsFromIPCReqInput",
    "UpdateWeightsFromTensorReqInput",
)


def install() -> None:
    after_import(SGLANG, _SCHEDULER, _hook_scheduler)


def _hook_scheduler() -> None:
    slow_requests = tuple(SGLANG.find(f"{_SCHEDULER}:{name}") for name in _SLOW_REQUESTS)
    patient_batches = PATIENT_BATCHES  # that are left
    get_parallel, get_device = (SGLANG.find(f"{_CONTEXT}:{name}") for name in ("get_parallel", "get_device"))
    is_control_broadcast_local = SGLANG.find(f"{_COMPONENTS}.request_receiver:is_control_broadcast_local")

    def run_batch(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        nonlocal patient_batches
        if not patient_batches:
            return original(*args, **kwargs)
        patient_batches -= 1
        with patience(get_device().watchdog_timeout):  # after which SGLang would end the server, and name no rank
            return original(*args, **kwargs)

    def exchange(name: str, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        parallel = get_parallel()
        ours = parallel.tp_group.pynccl_comm
        if ours is None or not ours.available or parallel.pp_size > 1:  # a stage's leader also waits for other stages
            return original(*args, **kwargs)
        if patient_batches == PATIENT_BATCHES or is_control_broadcast_local():  # a peer may be in a slow phase
            limit = math.inf
        else:
            limit = get_device().watchdog_timeout if patient_batches else 0
        with ours.watch_exchange(name, limit):
            return original(*args, **kwargs)

    def process_request(original: Callable[..., Any], scheduler: object, recv_req: object) -> Any:
        nonlocal patient_batches
        if not isinstance(recv_req, slow_requests):
            return original(scheduler, recv_req)
        patient_batches = PATIENT_BATCHES  # a rank that has finished it goes on, and waits in its next batch
        return run_patiently(original, scheduler, recv_req)

    # The constructor makes the groups, loads the weights, autotunes, compiles, and captures the graphs.
    SGLANG.wrap(f"{_SCHEDULER}:Scheduler.__init__", run_patiently)
    SGLANG.wrap(f"{_SCHEDULER}:Scheduler.run_batch", run_batch)
    SGLANG.wrap(f"{_SCHEDULER}:Scheduler._process_input_request", process_request, "recv_req")
    for path, name in _EXCHANGES.items():
        SGLANG.wrap(f"{_COMPONENTS}.{path}", functools.partial(exchange, name))
