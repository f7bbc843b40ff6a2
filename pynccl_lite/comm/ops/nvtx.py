"""NVTX ranges for profilers, through the array library: CUDA 13 has no libnvToolsExt to call."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from ...errors import ArgumentError
from ..arrays.streams import torch_with_cuda


def functions() -> tuple[Callable[[str], Any], Callable[[], Any]]:
    if torch := torch_with_cuda():
        return torch.cuda.nvtx.range_push, torch.cuda.nvtx.range_pop
    try:
        cupy = sys.modules.get("cupy") or __import__("cupy")
    except ImportError:
        raise ArgumentError("nvtx is True, which needs CuPy, or torch for CUDA imported beforehand") from None
    return cupy.cuda.nvtx.RangePush, cupy.cuda.nvtx.RangePop


def ranges() -> Callable[[str], AbstractContextManager[None]]:
    push, pop = functions()

    @contextmanager
    def named(doing: str) -> Iterator[None]:
        push(f"pynccl_lite.{doing}")
        try:
            yield
        finally:
            pop()

    return named
