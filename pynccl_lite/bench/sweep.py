"""One rank's part in a sweep. Every rank builds the same report, and rank 0 prints it as it grows."""

import itertools
import os
import platform
import socket
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ..comm import Communicator
from ..comm.arrays.dtypes import DTYPES
from ..comm.internal import NcclInfo, nccl_info
from ..errors import ArgumentError, Error
from ..nccl import DataType, abi
from . import table
from .collectives import COLLECTIVES, Case
from .measure import Trial, slot_bytes
from .memory import Memory
from .report import Report, Row, Section, Timing
from .settings import TYPE_NAMES, Settings, Sizes


def sweep(comm: Communicator, settings: Settings) -> Report:
    def say(text: str) -> None:
        if comm.rank == 0:
            try:
                print(text, flush=True)
            except BrokenPipeError:  # as in `bench | head`
                os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
                raise Error("the output was closed") from None

    nccl = nccl_info(comm)
    devices = comm.all_gather_json(_describe(comm, nccl))
    room = min(device.pop("room") for device in devices) // settings.agg_iters
    gpus = {device.pop("uuid") for device in devices}
    notes = []
    if settings.sizes.first > room:
        raise ArgumentError(f"-b is {settings.sizes.first} bytes, expected at most {room}, which fits in memory")
    if settings.sizes.last > room:
        notes.append(f"Reducing maxBytes to {room}, which fits in memory")
        settings = replace(settings, sizes=replace(settings.sizes, last=room))
    if nccl and len(settings.dtypes) > 1 and not all(comm.all_gather_json(nccl.reduces_float8)):
        notes.append("Leaving out the float8 types, which this NCCL or GPU cannot reduce")
        settings = replace(settings, dtypes=[dtype for dtype in settings.dtypes if dtype not in abi.FLOAT8])
    report = Report(settings, devices, nccl.library.version_code if nccl else None, len(gpus) < len(devices), notes)
    memory = Memory(comm, settings.array, slot_bytes(settings.sizes.last) * settings.agg_iters, settings.register)
    for name in settings.collectives:
        section = Section(name, settings.pass_mark)
        report.sections.append(section)
        say(table.header(report, name))
        for row in _rows(comm, settings, memory, name):
            section.add(row, keep=settings.cycles > 0)
            say(table.row(row))
            if section.wrong and not settings.cycles:  # an endless sweep has no other way to report it
                break
        say(table.footer(report, section))
    return report


def _rows(comm: Communicator, settings: Settings, memory: Memory, name: str) -> Iterator[Row]:
    collective = COLLECTIVES[name]
    ops = settings.ops if collective.reduces else ["sum" if name == "sendrecv" else "none"]
    roots = settings.roots if collective.rooted else [-1]

    def trial(nbytes: int, dtype: DataType, op: str, root: int, in_place: bool) -> Trial:
        count = collective.count_for(nbytes, DTYPES[dtype].itemsize, comm.world_size)
        case = Case(comm.rank, comm.world_size, count, op, root)
        return Trial(comm, settings, memory, collective, case, dtype, in_place)

    def timing(trial: Trial) -> Timing:
        seconds = trial.seconds()
        bandwidth = trial.nbytes / seconds / 1e9
        return Timing(seconds * 1e6, bandwidth, bandwidth * collective.bus_factor(comm.world_size), trial.wrong())

    variants = list(itertools.product(settings.dtypes, ops, roots))
    for dtype, op, root in variants:  # NCCL connects each algorithm when a size first needs it
        for nbytes in Sizes(settings.sizes.first, settings.sizes.last, factor=2):
            trial(nbytes, dtype, op, root, False).loop(settings.warmup_iters)()
        comm.synchronize()
    for _ in range(settings.cycles) if settings.cycles else itertools.count():
        for dtype, op, root in variants:
            for nbytes in settings.sizes:
                apart, in_place = (trial(nbytes, dtype, op, root, placement) for placement in (False, True))
                yield Row(apart.nbytes, apart.case.count, TYPE_NAMES[dtype], op, root, timing(apart), timing(in_place))


def _describe(comm: Communicator, nccl: NcclInfo | None) -> dict[str, Any]:
    """This rank under nccl-tests' keys, with its device's identity and the most that one buffer may take."""
    host = socket.gethostname()
    rank = {"rank": comm.rank, "group": 0, "pid": os.getpid(), "hostname": host}
    if nccl is None:
        # Two buffers, and as much again for the parts that a reduction receives.
        room = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // (6 * comm.world_size)
        info = f"CPU ({platform.machine()}, {os.cpu_count()} cores)"
        return rank | {"device": -1, "device_hex": "", "device_info": info, "uuid": str(comm.rank), "room": room}
    gpu = nccl.gpu
    sharing = comm.all_gather_json(gpu.uuid).count(gpu.uuid)
    with gpu.entered():
        room = gpu.free_and_total_bytes()[0] // (3 * sharing)
    bus = gpu.bus_id.partition(".")[0]
    return rank | {"device": gpu.index, "device_hex": bus, "device_info": gpu.name, "uuid": gpu.uuid, "room": room}
