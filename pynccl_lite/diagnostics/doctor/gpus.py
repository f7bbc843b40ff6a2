"""What NVML knows of the GPUs. It counts them its own way, so they are matched with CUDA's by UUID."""

import itertools
import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import pynvml

from ...cuda import driver
from ...errors import Error, spell_bytes
from .checks import Check
from .processes import GpuProcess, identify

_DRIVERS_OWN_BYTES = 1 << 30  # an idle GPU shows up to about this much as used
_PATHS = {
    pynvml.NVML_TOPOLOGY_INTERNAL: "one board",
    pynvml.NVML_TOPOLOGY_SINGLE: "one PCIe switch",
    pynvml.NVML_TOPOLOGY_MULTIPLE: "PCIe switches",
    pynvml.NVML_TOPOLOGY_HOSTBRIDGE: "a host bridge",
    pynvml.NVML_TOPOLOGY_NODE: "one CPU",
    pynvml.NVML_TOPOLOGY_SYSTEM: "two CPUs",
}


class Gpu(NamedTuple):
    device: str | None  # "cuda:0"; None for one that is hidden from this process
    name: str
    uuid: str
    total: int | None
    used: int | None
    free: int | None
    processes: list[GpuProcess]


class Link(NamedTuple):
    devices: tuple[str | None, str | None]
    path: str | None
    peer_to_peer: bool | None


class Survey(NamedTuple):
    driver: str | None
    gpus: list[Gpu]
    links: list[Link]
    problem: str | None = None  # why NVML said nothing


def survey() -> Survey:
    visible: list[str] = []
    with suppress(Error):  # which has a check of its own
        visible = [str(uuid.UUID(driver.uuid_of(index))) for index in range(driver.device_count())]
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        return Survey(None, [], [], str(error))
    try:
        by_uuid = pynvml.nvmlDeviceGetHandleByUUID
        seen = {
            f"cuda:{index}": handle
            for index, each in enumerate(visible)
            if (handle := _ask(by_uuid, f"GPU-{each}") or _ask(by_uuid, f"MIG-{each}"))
        }
        gpus = list(itertools.starmap(_describe, seen.items()))
        every = (_ask(pynvml.nvmlDeviceGetHandleByIndex, index) for index in range(pynvml.nvmlDeviceGetCount()))
        known = {gpu.uuid for gpu in gpus}
        gpus += [gpu for handle in every if handle and (gpu := _describe(None, handle)).uuid not in known]
        links = [_link((a, b), seen[a], seen[b]) for a, b in itertools.combinations(seen, 2)]
        return Survey(pynvml.nvmlSystemGetDriverVersion(), gpus, links)
    finally:
        pynvml.nvmlShutdown()


def _ask(function: Callable[..., Any], *arguments: object) -> Any:
    """None where a GPU does not support the question, or this user may not ask it."""
    with suppress(pynvml.NVMLError):
        return function(*arguments)


def _describe(device: str | None, handle: object) -> Gpu:
    memory = _ask(pynvml.nvmlDeviceGetMemoryInfo, handle)
    kinds = pynvml.nvmlDeviceGetComputeRunningProcesses, pynvml.nvmlDeviceGetGraphicsRunningProcesses
    used = {each.pid: each.usedGpuMemory for kind in kinds for each in _ask(kind, handle) or ()}
    return Gpu(
        device,
        _ask(pynvml.nvmlDeviceGetName, handle) or "a GPU",
        _ask(pynvml.nvmlDeviceGetUUID, handle) or "no UUID",
        memory and memory.total,
        memory and memory.used,
        memory and memory.free,
        [identify(pid, nbytes) for pid, nbytes in used.items() if pid != os.getpid()],
    )


def _link(devices: tuple[str, str], a: object, b: object) -> Link:
    read, nvlink = (
        _ask(pynvml.nvmlDeviceGetP2PStatus, a, b, kind) for kind in (0, pynvml.NVML_P2P_CAPS_INDEX_NVLINK)
    )  # 0 is "read", which some releases of pynvml define as a tuple
    path = _PATHS.get(_ask(pynvml.nvmlDeviceGetTopologyCommonAncestor, a, b))
    works = pynvml.NVML_P2P_STATUS_OK
    return Link(devices, "NVLink" if nvlink == works else path, None if read is None else read == works)


def check_gpus(found: Survey) -> Iterator[Check]:
    for gpu in found.gpus:
        title, place = f"{gpu.name} ({gpu.uuid})", gpu.device or "hidden GPU"
        if gpu.total is None or gpu.used is None or gpu.free is None:
            yield Check(place, "note", f"{title}: NVML does not tell its memory")
        else:
            sizes = (
                f"{title}: {spell_bytes(gpu.total)} total, {spell_bytes(gpu.used)} used, {spell_bytes(gpu.free)} free"
            )
            if gpu.device and gpu.free < gpu.total / 10:
                yield Check(place, "warning", sizes, "end what uses it, or choose another with CUDA_VISIBLE_DEVICES")
            else:
                yield Check(place, "ok" if gpu.device else "note", sizes)
        for process in gpu.processes:
            amount = "" if process.used is None else f" holds {spell_bytes(process.used)}"
            fix = f"if it is yours and stale: pynccl-lite doctor --terminate {process.pid}"
            yield Check(
                place, "warning" if gpu.device else "note", f"{process}{amount}", fix if process.verified else None
            )
        if (rest := (gpu.used or 0) - sum(each.used or 0 for each in gpu.processes)) > _DRIVERS_OWN_BYTES:
            yield Check(place, "note", f"{spell_bytes(rest)} is unattributed: its process may be in another container")
    for (path, works), links in itertools.groupby(
        sorted(found.links, key=lambda each: str(each[1:])), lambda each: each[1:]
    ):
        pairs = ", ".join("-".join(str(device).removeprefix("cuda:") for device in link.devices) for link in links)
        direct = {True: "peer to peer", False: "no peer to peer", None: "peer to peer unknown"}[works]
        yield Check(
            "topology", "ok" if works else "note", f"{direct}, through {path or 'an unknown path'}: GPUs {pairs}"
        )
