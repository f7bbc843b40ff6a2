"""Trying the kernels on the very GPUs and links that will run them, against values that NumPy computes."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ....cuda import Gpu
from ....errors import Error
from ....nccl import DataType
from ..steps import RmsNorm, Step
from . import abi
from .team import Team

SCRATCH_BYTES = 2 << 20
_EPS = 1e-5


class _Case(NamedTuple):
    """One launch. The rows of its inputs are by rank."""

    step: Step
    two_shot: bool
    x: int  # offsets into the scratch memory
    out: int
    inputs: Any
    residual: Any = None
    weight: Any = None


class SelfTest:
    """All ranks make the same cases, of small integers, whose sums every type holds exactly."""

    def __init__(self, team: Team, gpu: Gpu, scratch: int) -> None:
        self._team, self._gpu, self._scratch = team, gpu, scratch
        self._random = np.random.RandomState(0)  # whose numbers are the same in every version of NumPy
        self._image = bytearray()  # of the scratch memory
        self._cases: list[_Case] = []
        # Every kernel, back to back, which uses each buffer many times.
        for misalignment, two_shot, dtype in itertools.product((0, 4), (False, True), abi.DTYPES):
            self._add(dtype, 1, 2051, two_shot, misalignment)
            self._add(dtype, 3, 1000, two_shot, misalignment, with_norm=True)
        rows = team.channels * abi.WARP * abi.PACKET_BYTES // 8192 + 1  # more than all channels move in one turn
        self._add(DataType.bfloat16, rows, 4096, two_shot=team.world_size > 2)
        self._add(DataType.float16, rows, 4096, two_shot=team.world_size > 2, with_norm=True)
        assert len(self._image) <= SCRATCH_BYTES

    def _add(
        self, dtype: DataType, rows: int, hidden: int, two_shot: bool, misalignment: int = 0, with_norm: bool = False
    ) -> None:
        def place(values: Any) -> int:
            self._image += bytes(-len(self._image) % abi.PACKET_BYTES + misalignment)
            offset = len(self._image)
            self._image += _encoded(values, dtype)
            return offset

        inputs = self._random.randint(-15, 16, (self._team.world_size, rows, hidden), np.int8)
        step = Step("AllReduce", rows * hidden, dtype, low_latency=True)
        x = place(inputs[self._team.rank])
        if not with_norm:
            self._cases.append(_Case(step, two_shot, x, x, inputs))
            return
        residual, weight = (self._random.randint(-15, 16, shape, np.int8) for shape in ((rows, hidden), hidden))
        norm = RmsNorm(self._scratch + place(weight), hidden, _EPS, 1.0)
        self._cases.append(_Case(step._replace(norm=norm), two_shot, x, place(residual), inputs, residual, weight))

    def run(self, stream: int, wait: Callable[[], None]) -> str:
        """Every rank calls it. Returns what went wrong on this one, or the empty string."""
        with self._gpu.entered():
            self._gpu.upload(self._scratch, bytes(self._image), stream)
            refusal = self._launch_all(stream)
            wait()
            results = self._gpu.download(self._scratch, len(self._image), stream)
        if failure := refusal or self._team.failure():
            return str(failure)
        for case in self._cases:
            if not _is_right(case, results):
                kernel = "all_reduce_rms_norm" if case.step.norm else "all_reduce"
                return f"{kernel} of {case.step.count} {case.step.dtype.name} gave wrong values"
        return ""

    def _launch_all(self, stream: int) -> Error | None:
        try:
            for case in self._cases:
                bind = self._team.compile(case.step, case.two_shot)
                bind(self._scratch + case.x, self._scratch + case.out, stream)()
        except Error as error:
            return error
        return None


def _is_right(case: _Case, results: bytes) -> bool:
    def read(offset: int) -> Any:
        return _decoded(results, offset, case.step.count, case.step.dtype).reshape(case.inputs.shape[1:])

    total = case.inputs.sum(0, np.float32)
    if case.step.norm is None:
        return bool(np.array_equal(read(case.out), total))
    total += case.residual
    normalized = total / np.sqrt(np.mean(total**2, -1, keepdims=True) + _EPS) * (1 + case.weight)
    return bool(np.array_equal(read(case.out), total) and np.allclose(read(case.x), normalized, rtol=2**-7, atol=0))


# NumPy has no bfloat16, and ml_dtypes is slow to import. It is the upper half of a float32.


def _encoded(values: Any, dtype: DataType) -> bytes:
    if dtype is DataType.bfloat16:
        return bytes((values.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16).tobytes())
    return bytes(values.astype(dtype.name).tobytes())


def _decoded(data: bytes, offset: int, count: int, dtype: DataType) -> Any:
    if dtype is DataType.bfloat16:
        return (np.frombuffer(data, np.uint16, count, offset).astype(np.uint32) << 16).view(np.float32)
    return np.frombuffer(data, dtype.name, count, offset).astype(np.float32)
