"""Our kernels under compute-sanitizer. There is no NCCL, and each array is an allocation of its exact size."""

import itertools
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from pynccl_lite import cuda
from pynccl_lite.comm.backends.low_latency import abi, build, grid
from pynccl_lite.comm.backends.low_latency.team import Team
from pynccl_lite.comm.backends.steps import RmsNorm, Step
from pynccl_lite.nccl import DataType

from ..programs import ROOT

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs the toolkit")]

RANKS = 3
SHAPES = (1, 1), (3, 1001), (2, 16384), (30, 4096)


def launch_everything(missing_bytes):
    cuda.device_count()
    (gpu := cuda.Gpu(0)).make_current()
    streams = [gpu.new_stream() for _ in range(RANKS)]
    teams = [Team(gpu, rank, RANKS, max_blocks=2) for rank in range(RANKS)]
    inboxes = [gpu.allocate(abi.inbox_bytes(team.channels, RANKS)) for team in teams]
    for team, stream in zip(teams, streams, strict=True):
        team.connect(inboxes, stream)
        team.set_timeout(10)

    def put(values, misalignment=0):
        address = gpu.allocate(misalignment + values.nbytes - missing_bytes) + misalignment
        gpu.upload(address, values.tobytes()[: values.nbytes - missing_bytes], streams[0])
        gpu.synchronize()
        return address

    def holds(address, like, value):
        return (np.frombuffer(gpu.download(address, like.nbytes, streams[0]), like.dtype) == value).all()

    for dtype, (rows, hidden) in itertools.product(("float16", "float32", "float64"), SHAPES):
        ones = np.ones((rows, hidden), dtype)
        step = Step("AllReduce", ones.size, DataType[dtype], norm=RmsNorm(put(ones[0]), hidden, 0, 0))
        grid.for_rms_norm(step).launcher(build.rms_norm_module(gpu), put(ones), out := put(ones), streams[0])()
        assert holds(out, ones, 2)
        for fused, two_shot in itertools.product((False, True), repeat=2) if dtype != "float64" else ():
            outs = [put(ones) for _ in teams]
            binds = [team.compile(step if fused else step._replace(norm=None), two_shot) for team in teams]
            launches = [bind(put(ones, 4 * rank), outs[rank], streams[rank]) for rank, bind in enumerate(binds)]
            with ThreadPoolExecutor(RANKS, initializer=gpu.make_current) as threads:
                list(threads.map(lambda launch: launch(), launches))
            gpu.synchronize()
            assert all(holds(out, ones, RANKS + fused) for out in outs)


def sanitize(tool, missing_bytes=0):
    program = f"from {__name__} import launch_everything; launch_everything({missing_bytes})"
    command = "compute-sanitizer", "--tool", tool, "--error-exitcode", "9", sys.executable, "-c", program
    environment = os.environ | {"CUDA_DEVICE_MAX_CONNECTIONS": "32"}
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=120)
    if "Device not supported" in result.stdout:
        pytest.skip("compute-sanitizer does not support this GPU, or this sandbox")
    return result


@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck"])
def test_it_finds_nothing(tool):
    result = sanitize(tool)
    assert result.returncode == 0, result.stdout[:3000] + result.stderr


def test_it_finds_an_array_that_is_a_byte_too_short():
    assert "Invalid __global__ read" in sanitize("memcheck", missing_bytes=1).stdout
