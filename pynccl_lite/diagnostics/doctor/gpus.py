"""What NVML knows of the GPUs. It numbers them its own way, so they are matched with CUDA's by UUID."""

import itertools
import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import pynvml

from ...cuda import driver
from ...errors import Error, spell_bytes
from .checks import CheckResult
from .processes import GpuProcess, identify

_IDLE_BYTES = 1 << 30  # An idle GPU shows up to about this much as used.
_P2P_READ = 0  # NVML_P2P_CAPS_INDEX_READ, which some releases of pynvml define as a tuple by mistake.
_PATH_NAMES = {
    pynvml.NVML_TOPOLOGY_INTERNAL: "one board",
    pynvml.NVML_TOPOLOGY_SINGLE: "one PCIe switch",
    pynvml.NVML_TOPOLOGY_MULTIPLE: "PCIe switches",
    pynvml.NVML_TOPOLOGY_HOSTBRIDGE: "a host bridge",
    pynvml.NVML_TOPOLOGY_NODE: "one CPU",
    pynvml.NVML_TOPOLOGY_SYSTEM: "two CPUs",
}


class GpuInfo(NamedTuple):
    """One GPU of this machine. Sizes are in bytes, and None if NVML does not tell them."""

    device: str | None  # Such as "cuda:0". None if the GPU is hidden from this process.
    name: str
    uuid: str
    total: int | None
    used: int | None
    free: int | None
    processes: list[GpuProcess]  # All but this one.


class GpuLink(NamedTuple):
    """How two visible GPUs are joined. What NVML does not tell is None."""

    devices: tuple[str | None, str | None]
    path: str | None
    peer_to_peer: bool | None


class GpuSurvey(NamedTuple):
    """All that NVML says about this machine."""

    driver: str | None  # Its version.
    gpus: list[GpuInfo]  # The visible ones come first, in CUDA's order.
    links: list[GpuLink]
    problem: str | None = None  # Why NVML did not start, if it did not.


def survey() -> GpuSurvey:
    """Ask NVML about the driver, the GPUs and their links.

    Returns:
        What it says. If it does not start, the survey is empty and has a `problem`.
    """
    visible_uuids: list[str] = []
    with suppress(Error):  # `check_driver` reports a broken driver.
        visible_uuids = [str(uuid.UUID(driver.uuid_of(index))) for index in range(driver.device_count())]
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        return GpuSurvey(None, [], [], str(error))
    try:
        handles = _handles_by_device(visible_uuids)
        gpus = [_describe(device, handle) for device, handle in handles.items()]
        gpus += _hidden_gpus({gpu.uuid for gpu in gpus})
        links = [_link((a, b), handles[a], handles[b]) for a, b in itertools.combinations(handles, 2)]
        return GpuSurvey(pynvml.nvmlSystemGetDriverVersion(), gpus, links)
    finally:
        pynvml.nvmlShutdown()


def _query(function: Callable[..., Any], *arguments: object) -> Any:
    """Call NVML. The answer is None if a GPU does not support the query, or this user may not make it."""
    with suppress(pynvml.NVMLError):
        return function(*arguments)


def _handles_by_device(visible_uuids: list[str]) -> dict[str, object]:
    by_uuid = pynvml.nvmlDeviceGetHandleByUUID
    handles = {}
    for index, each in enumerate(visible_uuids):
        if handle := _query(by_uuid, f"GPU-{each}") or _query(by_uuid, f"MIG-{each}"):
            handles[f"cuda:{index}"] = handle
    return handles


def _hidden_gpus(visible_uuids: set[str]) -> list[GpuInfo]:
    handles = [_query(pynvml.nvmlDeviceGetHandleByIndex, index) for index in range(pynvml.nvmlDeviceGetCount())]
    all_gpus = [_describe(None, handle) for handle in handles if handle]
    return [gpu for gpu in all_gpus if gpu.uuid not in visible_uuids]


def _describe(device: str | None, handle: object) -> GpuInfo:
    memory = _query(pynvml.nvmlDeviceGetMemoryInfo, handle)
    bytes_by_pid = {}
    for list_processes in (pynvml.nvmlDeviceGetComputeRunningProcesses, pynvml.nvmlDeviceGetGraphicsRunningProcesses):
        for process in _query(list_processes, handle) or ():
            bytes_by_pid[process.pid] = process.usedGpuMemory
    return GpuInfo(
        device,
        name=_query(pynvml.nvmlDeviceGetName, handle) or "a GPU",
        uuid=_query(pynvml.nvmlDeviceGetUUID, handle) or "no UUID",
        total=memory.total if memory else None,
        used=memory.used if memory else None,
        free=memory.free if memory else None,
        processes=[identify(pid, used) for pid, used in bytes_by_pid.items() if pid != os.getpid()],
    )


def _link(devices: tuple[str, str], a: object, b: object) -> GpuLink:
    read_status = _query(pynvml.nvmlDeviceGetP2PStatus, a, b, _P2P_READ)
    peer_to_peer = None if read_status is None else read_status == pynvml.NVML_P2P_STATUS_OK
    if _query(pynvml.nvmlDeviceGetP2PStatus, a, b, pynvml.NVML_P2P_CAPS_INDEX_NVLINK) == pynvml.NVML_P2P_STATUS_OK:
        return GpuLink(devices, "NVLink", peer_to_peer)
    return GpuLink(devices, _PATH_NAMES.get(_query(pynvml.nvmlDeviceGetTopologyCommonAncestor, a, b)), peer_to_peer)


def check_gpus(found: GpuSurvey) -> Iterator[CheckResult]:
    """Check each GPU's memory and other processes, and report how the GPUs are joined.

    Args:
        found: What `survey` has found.

    Yields:
        The results. Those of a hidden GPU are only notes.
    """
    for gpu in found.gpus:
        name = gpu.device or "hidden GPU"
        yield _check_memory(name, gpu)
        yield from _check_processes(name, gpu)
    yield from _check_topology(found.links)


def _check_memory(name: str, gpu: GpuInfo) -> CheckResult:
    title = f"{gpu.name} ({gpu.uuid})"
    if gpu.total is None or gpu.used is None or gpu.free is None:
        return CheckResult(name, "note", f"{title}: NVML does not tell its memory")
    detail = f"{title}: {spell_bytes(gpu.total)} total, {spell_bytes(gpu.used)} used, {spell_bytes(gpu.free)} free"
    if not gpu.device:
        return CheckResult(name, "note", detail)
    if gpu.free < gpu.total / 10:
        return CheckResult(name, "warning", detail, "end what uses it, or choose another with CUDA_VISIBLE_DEVICES")
    return CheckResult(name, "ok", detail)


def _check_processes(name: str, gpu: GpuInfo) -> Iterator[CheckResult]:
    for process in gpu.processes:
        detail = str(process)
        if process.used is not None:
            detail += f" holds {spell_bytes(process.used)}"
        fix = f"if it is yours and stale: pynccl-lite doctor --terminate {process.pid}" if process.verified else None
        yield CheckResult(name, "warning" if gpu.device else "note", detail, fix)
    unattributed = (gpu.used or 0) - sum(process.used or 0 for process in gpu.processes)
    if unattributed > _IDLE_BYTES:
        detail = f"{spell_bytes(unattributed)} is unattributed: its process may be in another container"
        yield CheckResult(name, "note", detail)


def _check_topology(links: list[GpuLink]) -> Iterator[CheckResult]:
    """One line for all pairs that are joined in the same way."""
    pairs_by_kind: dict[tuple[str | None, bool | None], list[str]] = {}
    for link in links:
        pair = "-".join(str(device).removeprefix("cuda:") for device in link.devices)
        pairs_by_kind.setdefault((link.path, link.peer_to_peer), []).append(pair)
    for path, peer_to_peer in sorted(pairs_by_kind, key=str):
        access = {True: "peer to peer", False: "no peer to peer", None: "peer to peer unknown"}[peer_to_peer]
        detail = f"{access}, through {path or 'an unknown path'}: GPUs {', '.join(pairs_by_kind[path, peer_to_peer])}"
        yield CheckResult("topology", "ok" if peer_to_peer else "note", detail)
