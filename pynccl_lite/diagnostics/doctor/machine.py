"""What NCCL needs of the operating system: shared memory, locked memory and a network."""

import fcntl
import ipaddress
import os
import resource
import shutil
import socket
import struct
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ...cluster.job import detect
from ...errors import ArgumentError, spell_bytes
from .checks import Check

SHARED_MEMORY, INFINIBAND = "/dev/shm", "/sys/class/infiniband"

_ENOUGH_SHARED_BYTES = 1 << 30
_GET_FLAGS, _GET_ADDRESS, _RUNNING = 0x8913, 0x8915, 0x40


class Interface(NamedTuple):
    name: str
    up: bool
    addresses: list[str]


def interfaces() -> list[Interface]:
    ipv6: list[list[str]] = []
    with suppress(OSError):
        ipv6 = [line.split() for line in Path("/proc/net/if_inet6").read_text().splitlines()]
    found = []
    with socket.socket(type=socket.SOCK_DGRAM) as asker:
        for _, name in socket.if_nameindex():
            request, up, addresses = struct.pack("256s", os.fsencode(name)), False, []
            with suppress(OSError):  # it has no IPv4 address
                up = bool(struct.unpack_from("H", fcntl.ioctl(asker, _GET_FLAGS, request), 16)[0] & _RUNNING)
                addresses.append(socket.inet_ntoa(fcntl.ioctl(asker, _GET_ADDRESS, request)[20:24]))
            addresses += [str(ipaddress.IPv6Address(int(fields[0], 16))) for fields in ipv6 if fields[-1] == name]
            found.append(Interface(name, up, addresses))
    return found


def adapters() -> list[str]:
    """For InfiniBand or RoCE."""
    return sorted(os.listdir(INFINIBAND)) if os.path.isdir(INFINIBAND) else []


def check_machine(found: list[Interface]) -> Iterator[Check]:
    fix = "give the container more: docker run --shm-size=8g, or in Kubernetes an emptyDir with medium: Memory"
    if os.access(SHARED_MEMORY, os.W_OK):
        total, _, free = shutil.disk_usage(SHARED_MEMORY)
        small = free < _ENOUGH_SHARED_BYTES
        detail = f"{spell_bytes(free)} free of {spell_bytes(total)}"
        yield Check("/dev/shm", "warning" if small else "ok", detail, fix if small else None)
    else:
        yield Check("/dev/shm", "warning", "it is missing, or not writable", fix)
    if (limit := resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]) == resource.RLIM_INFINITY:
        yield Check("memlock", "ok", "unlimited")
    elif adapters():
        fix = "ulimit -l unlimited, or docker run --ulimit memlock=-1"
        yield Check("memlock", "warning", f"{spell_bytes(limit)}, and InfiniBand must lock its buffers", fix)
    else:
        yield Check("memlock", "ok", f"{spell_bytes(limit)}, which matters only with InfiniBand")
    usable = [f"{name} {addresses[0]}" for name, up, addresses in found if up and addresses]
    idle = [name for name, up, addresses in found if not (up and addresses)]
    detail = ", ".join(usable or ["none is up"]) + f"; down or with no address: {', '.join(idle)}" * bool(idle)
    yield Check("interfaces", "ok" if usable else "warning", detail)
    yield Check(
        "InfiniBand", "ok" if adapters() else "note", ", ".join(adapters()) or "no adapter; machines talk over sockets"
    )


def check_job(gpus: int) -> Iterator[Check]:
    try:
        job = detect()
    except ArgumentError as error:
        yield Check("job", "failure", str(error))
        return
    if job.launcher:
        meeting = f"rank 0 is at {job.master_addr}, port {job.master_port}"
        yield Check("job", "ok", f"rank {job.rank} of {job.world_size} under {job.launcher}; {meeting}")
    if gpus == 1 and job.launcher == "slurm" and job.world_size > 1:
        fix = "if NCCL's peer-to-peer set-up fails, ask for --gpus-per-node rather than --gpus-per-task or --gpu-bind"
        yield Check("job", "note", "this task sees one GPU, which may be isolated from those of the others", fix)
