"""The plugin for SGLang: which of its groups get our communicator, and when they start and end.

SGLang loads it in the launcher, the detokenizer and each scheduler. To import even its `parallel_state` initialises
CUDA, so each hook is set when SGLang imports that module.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from ...comm.fault.announce import log
from ...errors import Error
from . import VARIABLE, Mode, sglang_collectives, sglang_kernels, sglang_scheduler
from .imports import after_import, replace_everywhere
from .sglang_collectives import GROUP, PARALLEL_STATE, SGLANG, PyNcclCommunicator

_PYNCCL = "sglang.srt.distributed.device_communicators.pynccl"

# SGLang gives these no PyNcclCommunicator, though a decode step sums over them.
_EXPERT_GROUPS = ("moe_ep", "moe_tp")
# The groups over which layers sum, as the runtime context names them. The first is the main one.
_SUMMING_GROUPS = ("tp_group", "attn_tp_group", "moe_ep_group", "moe_tp_group")

_UNWATCHED = (
    "calls that SGLang makes on torch.distributed (pipeline stages, tensor dicts, CPU tensors, the sampler, grammars, "
    "caches, EPLB, weight updates), all-to-all libraries such as DeepEP and MegaMoE, KV transfer, monokernels, and the "
    "kernels with which models, speculation and context parallelism exchange through peer memory of their own"
)


def install(mode: Mode) -> None:
    if torch.version.hip:
        raise Error(f"the plugin needs NVIDIA GPUs, and this torch is for ROCm. Unset {VARIABLE}.")
    after_import(SGLANG, _PYNCCL, _replace_communicator)
    after_import(SGLANG, PARALLEL_STATE, functools.partial(_hook_groups, mode))
    after_import(SGLANG, "sglang.srt.ray.scheduler_actor", _refuse_ray)
    sglang_collectives.install()
    sglang_kernels.install(mode)
    sglang_scheduler.install()


def _refuse_ray() -> None:
    raise Error(f"SGLang's schedulers load no plugin under Ray, so nothing would be watched. Unset {VARIABLE}.")


def _replace_communicator() -> None:
    SGLANG.require_drop_in(f"{_PYNCCL}:PyNcclCommunicator", PyNcclCommunicator)
    replace_everywhere(SGLANG, f"{_PYNCCL}:PyNcclCommunicator", PyNcclCommunicator)


def _hook_groups(mode: Mode) -> None:
    SGLANG.wrap(f"{GROUP}.__init__", _make_group, "use_pynccl", "group_name")
    SGLANG.wrap(f"{GROUP}.destroy", _destroy_group)
    path = f"{PARALLEL_STATE}:initialize_model_parallel"
    original = SGLANG.find(path)

    @functools.wraps(original)
    def initialize_model_parallel(*args: Any, **kwargs: Any) -> None:
        if _option("moe.elastic_ep_backend"):
            raise Error(f"elastic EP goes on when a rank is lost, and the plugin would end it. Unset {VARIABLE}.")
        if _read(SGLANG.find("sglang.srt.runtime_context:get_disagg")(), "encoder_only"):
            raise Error(f"SGLang's --encoder-only starts ranks that load no plugin. Unset {VARIABLE}.")
        sglang_kernels.turn_off()
        original(*args, **kwargs)
        _start(mode)

    replace_everywhere(SGLANG, path, initialize_model_parallel)


def _option(name: str) -> Any:
    return _read(SGLANG.find("sglang.srt.runtime_context:get_exec")(), name)


def _read(owner: object, name: str) -> Any:
    try:
        return functools.reduce(getattr, name.split("."), owner)
    except AttributeError as error:
        raise SGLANG.changed(f"{name} was not found ({error})") from error


def _make_group(original: Callable[..., None], group: Any, *args: Any, **kwargs: Any) -> None:
    call = inspect.signature(original).bind(group, *args, **kwargs)
    name = call.arguments.get("group_name")
    if name in _EXPERT_GROUPS:
        call.arguments["use_pynccl"] = True
    original(*call.args, **call.kwargs)

    # SGLang keeps each of its ways to sum in an attribute whose name ends in _comm.
    ours = _read(group, "pynccl_comm")
    if others := [key for key, each in vars(group).items() if key.endswith("_comm") and each and each is not ours]:
        raise SGLANG.changed(f"its {name} group would sum past our communicator, with {', '.join(others)}")
    if ours is None:
        if name == "tp" and group.world_size > 1:
            raise Error(
                f"SGLang makes no PyNcclCommunicator on this platform, so nothing is watched. Unset {VARIABLE}."
            )
    elif not isinstance(ours, PyNcclCommunicator):
        raise SGLANG.changed("GroupCoordinator.pynccl_comm is not our communicator")
    elif ours.available:
        ours.identify_ranks(f"SGLang's {name} group", needs_plugin=True)  # or its eager calls go past us
        # SGLang turns to torch.distributed while it is disabled. That suits a pipeline, whose stages may wait long.
        ours.disabled = name == "pp"


def _destroy_group(original: Callable[[Any], None], group: Any) -> None:
    """SGLang only drops its communicators, the group's own and those that KV pools have made from it."""
    PyNcclCommunicator.destroy_all_of(group.cpu_group)
    original(group)


def _start(mode: Mode) -> None:
    parallel = SGLANG.find("sglang.srt.runtime_context:get_parallel")()
    groups = dict.fromkeys(_read(parallel, name) for name in _SUMMING_GROUPS)  # one group may have several names
    communicators = {group.unique_name.partition(":")[0]: group.pynccl_comm for group in groups if group.pynccl_comm}
    if mode is Mode.LOW_LATENCY:
        for each in communicators.values():
            if _option("deterministic.enable_deterministic_inference"):
                each.forgo_low_latency("inference is to be deterministic, and they add in another order than NCCL")
            else:
                each.try_low_latency()
    if torch.distributed.get_rank() != 0:
        return
    main = communicators.get("tp")
    if main is None:
        log.warning("pynccl_lite: %s runs without tensor parallelism, so its collectives are NOT watched", SGLANG)
        return
    where = f"{SGLANG}'s tp group"
    if unlike := [name for name, each in communicators.items() if each.low_latency != main.low_latency]:
        where += f" (our kernels are {'NOT ' if main.low_latency else ''}in use in {' and '.join(unlike)})"
    main.report(mode, where, sglang_kernels.TURNED_OFF, _UNWATCHED)
