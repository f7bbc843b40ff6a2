"""What NCCL needs of the operating system: shared memory, locked memory and a network."""

import os
import resource
import shutil
import socket
from collections.abc import Iterator
from typing import NamedTuple

import psutil

from ...cluster.job import detect
from ...errors import ArgumentError, spell_bytes
from .checks import CheckResult

SHARED_MEMORY = "/dev/shm"
INFINIBAND = "/sys/class/infiniband"

_ENOUGH_SHARED_BYTES = 1 << 30


class NetworkInterface(NamedTuple):
    """A network interface, with its first IPv4 address and then its IPv6 addresses."""

    name: str
    up: bool
    addresses: list[str]

    @property
    def usable(self) -> bool:
        """Whether NCCL could choose it."""
        return self.up and bool(self.addresses)


def interfaces() -> list[NetworkInterface]:
    """List this machine's network interfaces.

    Returns:
        All of them, in the kernel's order.
    """
    all_addresses = psutil.net_if_addrs()
    running = {name for name, stats in psutil.net_if_stats().items() if stats.isup}
    found = []
    for _, name in socket.if_nameindex():
        addresses = all_addresses.get(name, [])
        ipv4 = [each.address for each in addresses if each.family == socket.AF_INET]
        ipv6 = [each.address.partition("%")[0] for each in addresses if each.family == socket.AF_INET6]
        found.append(NetworkInterface(name, name in running, ipv4[:1] + ipv6))
    return found


def infiniband_adapters() -> list[str]:
    """List the adapters for InfiniBand or RoCE.

    Returns:
        Their names, such as "mlx5_0".
    """
    return sorted(os.listdir(INFINIBAND)) if os.path.isdir(INFINIBAND) else []


def check_machine(network: list[NetworkInterface]) -> Iterator[CheckResult]:
    """Check shared memory, the limit on locked memory, and the network.

    Args:
        network: What `interfaces` has found.

    Yields:
        One result for each.
    """
    yield _check_shared_memory()
    yield _check_memlock()
    yield _check_interfaces(network)
    if adapters := infiniband_adapters():
        yield CheckResult("InfiniBand", "ok", ", ".join(adapters))
    else:
        yield CheckResult("InfiniBand", "note", "no adapter; machines talk over sockets")


def _check_shared_memory() -> CheckResult:
    fix = "give the container more: docker run --shm-size=8g, or in Kubernetes an emptyDir with medium: Memory"
    if not os.access(SHARED_MEMORY, os.W_OK):
        return CheckResult("/dev/shm", "warning", "it is missing, or not writable", fix)
    total, _, free = shutil.disk_usage(SHARED_MEMORY)
    detail = f"{spell_bytes(free)} free of {spell_bytes(total)}"
    if free < _ENOUGH_SHARED_BYTES:
        return CheckResult("/dev/shm", "warning", detail, fix)
    return CheckResult("/dev/shm", "ok", detail)


def _check_memlock() -> CheckResult:
    limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    if limit == resource.RLIM_INFINITY:
        return CheckResult("memlock", "ok", "unlimited")
    if infiniband_adapters():
        fix = "ulimit -l unlimited, or docker run --ulimit memlock=-1"
        return CheckResult("memlock", "warning", f"{spell_bytes(limit)}, and InfiniBand must lock its buffers", fix)
    return CheckResult("memlock", "ok", f"{spell_bytes(limit)}, which matters only with InfiniBand")


def _check_interfaces(network: list[NetworkInterface]) -> CheckResult:
    usable = [f"{each.name} {each.addresses[0]}" for each in network if each.usable]
    unusable = [each.name for each in network if not each.usable]
    detail = ", ".join(usable) or "none is up"
    if unusable:
        detail += f"; down or with no address: {', '.join(unusable)}"
    return CheckResult("interfaces", "ok" if usable else "warning", detail)


def check_job(gpu_count: int) -> Iterator[CheckResult]:
    """Check the variables that a launcher has set for this process.

    Args:
        gpu_count: How many GPUs this process sees.

    Yields:
        The results. There is none if no launcher has started this process.
    """
    try:
        job = detect()
    except ArgumentError as error:
        yield CheckResult("job", "failure", str(error))
        return
    if job.launcher:
        master = f"rank 0 is at {job.master_addr}, port {job.master_port}"
        yield CheckResult("job", "ok", f"rank {job.rank} of {job.world_size} under {job.launcher}; {master}")
    if gpu_count == 1 and job.launcher == "slurm" and job.world_size > 1:
        fix = "if NCCL's peer-to-peer set-up fails, ask for --gpus-per-node rather than --gpus-per-task or --gpu-bind"
        yield CheckResult("job", "note", "this task sees one GPU, which may be isolated from those of the others", fix)
