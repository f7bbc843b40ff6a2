"""What to measure, read from the flags of nccl-tests."""

import importlib.util
import math
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from ..cluster.launch.placement import Placement
from ..errors import ArgumentError
from ..nccl import DataType, RedOp
from .collectives import COLLECTIVES

# nccl-tests' names. NumPy's and torch's are accepted too.
TYPE_NAMES = {dtype: dtype.name for dtype in DataType} | {
    DataType.float16: "half",
    DataType.float32: "float",
    DataType.float64: "double",
    DataType.float8_e4m3fn: "f8e4m3",
    DataType.float8_e5m2: "f8e5m2",
}
MIN_BW_VARIABLE = "NCCL_TESTS_MIN_BW"
_USUAL_BYTES = 32 << 20


def parse_size(text: str, flag: str) -> int:
    """Bytes, with K, M and G as powers of 1,024."""
    match = re.fullmatch(r"(\d{1,20}(?:\.\d{0,20})?|\.\d{1,20})(?:([kmg])(?:i?b)?|b)?", text.strip().lower(), re.ASCII)
    if not match:
        raise ArgumentError(f"{flag} is {text!r}, expected a size such as 8, 4K, 32M or 1.5G")
    return int(Fraction(match[1]) * (1 << 10 * " kmg".index(match[2] or " ")))


@dataclass(frozen=True)
class Sizes:
    first: int
    last: int
    step: int = 1 << 20
    factor: int = 1  # wins over `step` when above 1

    @classmethod
    def from_flags(cls, b: str | None, e: str | None, i: str | None, f: int | None, *, large: bool) -> "Sizes":
        step = 1 << 20 if i is None else parse_size(i, "-i")
        if b is None and e is None:
            first, last = 1 << 10, 256 << 20 if large else 16 << 20
            f = 4 if i is None and f is None else f
        else:
            last = _USUAL_BYTES if e is None else parse_size(e, "-e")
            first = min(_USUAL_BYTES, last) if b is None else parse_size(b, "-b")
            last = max(first, last) if e is None else last
        if first > last:
            raise ArgumentError(f"-b is {first} bytes, expected at most -e, {last}")
        if step == 0 and (f or 1) == 1:
            raise ArgumentError("-i is 0, expected at least 1 byte, or -f above 1")
        return cls(first, last, step, f or 1)

    def __iter__(self) -> Iterator[int]:
        size = self.first
        while size <= self.last:
            yield size
            size = max(size * self.factor, 1) if self.factor > 1 else size + self.step


@dataclass(frozen=True)
class Settings:
    placement: Placement
    collectives: Sequence[str]
    dtypes: Sequence[DataType]
    ops: Sequence[str]
    roots: Sequence[int]
    array: str
    pass_mark: float | None  # GB/s
    sizes: Sizes
    iters: int
    warmup_iters: int
    agg_iters: int
    graph_launches: int
    average: int
    cycles: int
    checks: int
    register: int  # 0 not, 1 locally, 2 as symmetric windows

    @classmethod
    def from_flags(
        cls, placement: Placement, *, collective: str, datatype: str, op: str, root: str, array: str | None,
        min_busbw: float | None, **rest: Any,
    ) -> "Settings":  # fmt: skip
        if rest["graph_launches"] and placement.device == "cpu":
            raise ArgumentError("-G replays CUDA graphs, and these ranks run on the CPU")
        if rest["register"] and placement.device == "cpu":
            raise ArgumentError("-R registers memory with NCCL, and these ranks run on the CPU")
        collective = collective.removesuffix("_perf").replace("all_to_all", "alltoall")
        if datatype in DataType.__members__:
            datatype = TYPE_NAMES[DataType[datatype]]
        return cls(
            placement,
            _one_or_all("the collective", collective, {name: name for name in COLLECTIVES}),
            _one_or_all("-d", datatype, {name: dtype for dtype, name in TYPE_NAMES.items()}),
            _one_or_all("-o", op, {name: name for name in RedOp.__members__}),
            _one_or_all("-r", root, {str(rank): rank for rank in range(placement.ranks)}),
            _array_library(array, placement.device),
            _pass_mark(min_busbw),
            **rest,
        )


def _one_or_all(flag: str, text: str, choices: dict[str, Any]) -> list[Any]:
    if text == "all":
        return list(choices.values())
    if text not in choices:
        raise ArgumentError(f"{flag} is {text!r}, expected {', '.join(choices)} or all")
    return [choices[text]]


def _array_library(name: str | None, device: str) -> str:
    suitable = ("torch", "cupy") if device == "cuda" else ("numpy", "torch")
    name = name or suitable[0]
    if name not in suitable:
        raise ArgumentError(f"--array is {name!r}, expected {' or '.join(suitable)} on the device {device}")
    if importlib.util.find_spec(name) is None:
        raise ArgumentError(f"--array is {name}, which is not installed; the extras cu12 and cu13 bring CuPy")
    return name


def _pass_mark(min_busbw: float | None) -> float | None:
    """The flag is the mark itself. nccl-tests' variable passes from nine tenths of its value."""
    text = os.environ.get(MIN_BW_VARIABLE)
    try:
        mark = 0.9 * float(text) if text and min_busbw is None else min_busbw
    except ValueError:
        mark = math.nan
    if mark is not None and not 0 <= mark < math.inf:
        name, value = (MIN_BW_VARIABLE, text) if min_busbw is None else ("--min-busbw", min_busbw)
        raise ArgumentError(f"{name} is {value!r}, expected a bandwidth in GB/s")
    return mark
