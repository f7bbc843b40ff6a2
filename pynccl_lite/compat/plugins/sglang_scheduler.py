"""The phases of SGLang's scheduler in which ranks may be minutes apart."""

from collections.abc import Callable
from typing import Any

from .communicator import run_patiently
from .imports import after_import
from .sglang_collectives import SGLANG

_SCHEDULER = "sglang.srt.managers.scheduler"

# The server's warm-up comes as ordinary requests, and a kernel is compiled when it is first used. Every rank of a
# group runs as many batches, so the ranks that wait are patient when the one that compiles is.
PATIENT_BATCHES = 16

_SLOW_REQUESTS = (
    "AttachHiCacheStorageReqInput",
    "BeginWeightUpdateReqInput",
    "CheckWeightsReqInput",
    "CheckpointReqInput",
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

    def run_batch(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        nonlocal patient_batches
        if not patient_batches:
            return original(*args, **kwargs)
        patient_batches -= 1
        return run_patiently(original, *args, **kwargs)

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
