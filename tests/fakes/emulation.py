"""With `fake`: ranks as threads whose low-latency kernels really run, on the CPU and in NumPy's memory."""

import functools
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np

import pynccl_lite as pl
from pynccl_lite.comm.backends.low_latency import build
from pynccl_lite.comm.backends.nccl.backend import NcclBackend

from ..jobs import JOB_SECONDS, meet_as_threads
from . import HERE, UID, Array

GUARD = 0x5A
_one_compiler = threading.Lock()


@functools.cache
def _library(folder, source, world_size):
    shutil.copytree(Path(build.__file__).parent / "kernels", sources := folder / "kernels", dirs_exist_ok=True)
    shutil.copy(HERE / "kernels.h", sources / "ptx.cuh")
    output = folder / f"{source}-{world_size}.so"
    flags = "-std=c++17", "-O1", "-shared", "-fPIC", "-ffp-contract=off", "-fno-gnu-unique", f"-DRANKS={world_size}"
    subprocess.run(["c++", *flags, "-w", "-x", "c++", sources / source, "-o", output], check=True)
    return output


@contextmanager
def emulated_kernels(fake):
    def cubin(source, architecture, cuda_major, rank="=0", world_size="=1"):
        with _one_compiler:
            return f"{rank[-1]}{_library(fake.folder, source, world_size[-1])}".encode()

    fake.set(FAKE_VERSION=23207, FAKE_REAL_MEMORY=1)
    with mock.patch.object(build, "cubin", cubin):
        yield


@contextmanager
def emulated_ranks(fake, size, bare_id=False, **options):
    """Gives `on_all(function, *args)`, which calls function(comm, *args) on all ranks at once. It has `.comms`."""
    parts, meeting = [None] * size, threading.Barrier(size, timeout=JOB_SECONDS)

    def all_gather_bytes(backend, data, deadline=None):  # the stand-in for NCCL moves nothing
        parts[backend.rank] = data
        meeting.wait()
        gathered = list(parts)
        meeting.wait()
        return gathered

    def register(*args, real=NcclBackend.register, **kwargs):  # nor does it wait for the other ranks
        key = real(*args, **kwargs)
        meeting.wait()
        return key

    def on_all(function, *args):
        with ThreadPoolExecutor(size) as threads:
            return list(threads.map(lambda comm: function(comm, *args), on_all.comms))

    with emulated_kernels(fake), mock.patch.multiple(NcclBackend, all_gather_bytes=all_gather_bytes, register=register):
        if bare_id:
            on_all.comms = [pl.Communicator(UID, rank, size, device=rank % 2, **options) for rank in range(size)]
        else:
            on_all.comms = meet_as_threads(size, **options)
        yield on_all


class Emulated:
    """Like `Arrays`, for such ranks."""

    def __init__(self, comm):
        self._device = comm.device.index

    def put(self, values, misalignment=0):
        memory = np.full(values.nbytes + 64, GUARD, np.uint8)
        start = 16 + -memory.ctypes.data % 16 + misalignment
        array = Array(memory.ctypes.data + start, values.shape, values.dtype, self._device)
        array.values = memory[start : start + values.nbytes].view(values.dtype).reshape(values.shape)
        array.values[...] = values
        array.surroundings = memory[:start], memory[start + values.nbytes :]
        return array

    def surroundings_are_intact(self, array):
        return all((each == GUARD).all() for each in array.surroundings)

    def get(self, array):
        return array.values.copy()
