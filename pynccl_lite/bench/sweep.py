"""One rank's part in a sweep. Every rank builds the same report, and rank 0 prints it as it grows."""

import itertools
import os
import platform
import socket
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ..comm import Communicator
from ..comm.arrays.dtypes import to_numpy
from ..comm.internal import NcclInfo, nccl_info
from ..errors import ArgumentError, Error
from ..nccl import DataType, abi
from . import table
from .buffers import SweepBuffers, slot_bytes
from .collectives import COLLECTIVES, OpArgs
from .measure import Measurement
from .report import CollectiveResult, SweepReport, SweepRow
from .settings import TYPE_NAMES, SizeRange, SweepSettings


def run_sweep(comm: Communicator, settings: SweepSettings) -> SweepReport:
    """Measure and check each collective at each size. Every rank calls it.

    Args:
        comm: The ranks.
        settings: What to measure.

    Returns:
        The results, which are the same on every rank.

    Raises:
        ArgumentError: The first size does not fit in memory.
        Error: Standard output was closed, or a rank failed.
    """
    report = _start_report(comm, settings)
    settings = report.settings
    buffer_bytes = slot_bytes(settings.sizes.last) * settings.agg_iters
    buffers = SweepBuffers(comm, settings.array, buffer_bytes, settings.register)
    for name in settings.collectives:
        result = CollectiveResult(name, settings.min_bus_bw)
        report.results.append(result)
        _print_on_rank_0(comm, table.header(report, name))
        for row in _measure_rows(comm, settings, buffers, name):
            result.add(row, keep=not settings.endless)
            _print_on_rank_0(comm, table.row_line(row))
            if result.wrong and settings.endless:  # it has no other way to report that
                break
        _print_on_rank_0(comm, table.footer(report, result))
    return report


def _print_on_rank_0(comm: Communicator, text: str) -> None:
    if comm.rank != 0:
        return
    try:
        print(text, flush=True)
    except BrokenPipeError:  # as in `bench | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python's flush at exit would fail again
        raise Error("the output was closed") from None


def _start_report(comm: Communicator, settings: SweepSettings) -> SweepReport:
    """A report with no results yet. Its settings leave out the sizes and types that some rank cannot run."""
    nccl = nccl_info(comm)
    devices = comm.all_gather_json(_describe_rank(comm, nccl))
    largest = min(device.pop("max_buffer_bytes") for device in devices) // settings.agg_iters
    uuids = {device.pop("uuid") for device in devices}
    notes = []
    if settings.sizes.first > largest:
        raise ArgumentError(f"-b is {settings.sizes.first} bytes, expected at most {largest}, which fits in memory")
    if settings.sizes.last > largest:
        notes.append(f"Reducing maxBytes to {largest}, which fits in memory")
        settings = replace(settings, sizes=replace(settings.sizes, last=largest))
    if nccl and len(settings.dtypes) > 1 and not all(comm.all_gather_json(nccl.reduces_float8)):
        notes.append("Leaving out the float8 types, which this NCCL or GPU cannot reduce")
        settings = replace(settings, dtypes=[dtype for dtype in settings.dtypes if dtype not in abi.FLOAT8])
    nccl_version = nccl.library.version_code if nccl else None
    return SweepReport(settings, devices, nccl_version, shared_gpu=len(uuids) < len(devices), notes=notes)


def _describe_rank(comm: Communicator, nccl: NcclInfo | None) -> dict[str, Any]:
    """This rank under nccl-tests' keys, with two more: its device's "uuid", and "max_buffer_bytes"."""
    process = {"rank": comm.rank, "group": 0, "pid": os.getpid(), "hostname": socket.gethostname()}
    if nccl is None:
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        return process | {
            "device": -1,
            "device_hex": "",
            "device_info": f"CPU ({platform.machine()}, {os.cpu_count()} cores)",
            "uuid": str(comm.rank),
            # Each rank has two buffers, and as much again for the parts that a reduction receives. A third is spare.
            "max_buffer_bytes": memory // (6 * comm.world_size),
        }
    gpu = nccl.gpu
    ranks_on_gpu = comm.all_gather_json(gpu.uuid).count(gpu.uuid)
    with gpu.entered():
        free_bytes, _ = gpu.free_and_total_bytes()
    return process | {
        "device": gpu.index,
        "device_hex": gpu.bus_id.partition(".")[0],
        "device_info": gpu.name,
        "uuid": gpu.uuid,
        "max_buffer_bytes": free_bytes // (3 * ranks_on_gpu),  # each rank has two buffers, and a third is spare
    }


def _measure_rows(comm: Communicator, settings: SweepSettings, buffers: SweepBuffers, name: str) -> Iterator[SweepRow]:
    """Warm up one collective, and then measure each row of its table."""
    collective = COLLECTIVES[name]
    ops = settings.ops
    if not collective.reduces:
        ops = ["sum" if name == "sendrecv" else "none"]  # what nccl-tests prints in that column
    roots = settings.roots if collective.rooted else [-1]
    variants = list(itertools.product(settings.dtypes, ops, roots))

    def measurement(nbytes: int, dtype: DataType, op: str, root: int, *, in_place: bool) -> Measurement:
        count = collective.count_for(nbytes, to_numpy(dtype).itemsize, comm.world_size)
        args = OpArgs(comm.rank, comm.world_size, count, op, root)
        return Measurement(comm, settings, buffers, collective, args, dtype, in_place)

    # The warm-up covers the whole range, because NCCL connects each algorithm when a size first needs it.
    for dtype, op, root in variants:
        for nbytes in SizeRange(settings.sizes.first, settings.sizes.last, factor=2):
            measurement(nbytes, dtype, op, root, in_place=False).warm_up()
        comm.synchronize()

    cycles = itertools.count() if settings.endless else range(settings.cycles)
    for _ in cycles:
        for dtype, op, root in variants:
            for nbytes in settings.sizes:
                out_of_place = measurement(nbytes, dtype, op, root, in_place=False)
                in_place = measurement(nbytes, dtype, op, root, in_place=True)
                yield SweepRow(
                    size=out_of_place.nbytes,
                    count=out_of_place.args.count,
                    type=TYPE_NAMES[dtype],
                    redop=op,
                    root=root,
                    out_of_place=out_of_place.run(),
                    in_place=in_place.run(),
                )
