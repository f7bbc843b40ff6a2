"""SGLang's `PyNcclCommunicator`, as of 1.0: born disabled, in place, and always on the current stream."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from ..nccl import abi
from . import library
from .dropin import SUM, Device, LaterDropIn
from .library import (
    buffer_type,
    cudaStream_t,
    ncclComm_t,
    ncclConfig_t,
    ncclDataTypeEnum,
    ncclRedOpTypeEnum,
    ncclUniqueId,
    ncclWindow_t,
)

__all__ = [
    "NCCLLibrary",
    "PyNcclCommunicator",
    "buffer_type",
    "cudaStream_t",
    "ncclComm_t",
    "ncclConfig_t",
    "ncclDataTypeEnum",
    "ncclRedOpTypeEnum",
    "ncclUniqueId",
    "ncclWindow_t",
]

_ONE_GRAPH_AT_A_TIME = 1


class NCCLLibrary(library.NCCLLibrary):
    path_variable = "SGLANG_NCCL_SO_PATH"


class PyNcclCommunicator(LaterDropIn):
    _library = NCCLLibrary

    def __init__(
        self, group: Any, device: Device, library_path: str | None = None, is_symmetric_memory_enabled: bool = False,
        cta_policy: int | None = None, **options: Any,
    ) -> None:  # fmt: skip
        self._symmetric, self._cta_policy = is_symmetric_memory_enabled, cta_policy
        super().__init__(group, device, library_path, **options)

    def _config(self) -> dict[str, int | str]:
        config: dict[str, int | str] = {}
        if self._cta_policy is not None:
            config["CTAPolicy"] = self._cta_policy
        # It only saves NCCL some events, so symmetric memory must not fail for the lack of it.
        if self._symmetric and getattr(self, "nccl_version", 0) >= abi.CONFIG_OPTIONS["graphUsageMode"]:
            config["graphUsageMode"] = _ONE_GRAPH_AT_A_TIME
        return config

    def change_state(self, enable: bool | None = None) -> AbstractContextManager[None]:
        """Enable or disable it for a block. None enables it if it is available."""
        return self._enabled(enable)

    def all_reduce(self, tensor: Tensor, op: object = SUM) -> None:
        if self.disabled:
            return self._skip("all_reduce")
        self._core.all_reduce(tensor, op="sum" if op is SUM else op)

    def outplace_all_reduce(
        self, in_tensor: Tensor, out_tensor: Tensor | None = None, op: object = SUM
    ) -> Tensor | None:
        if self.disabled:
            self._skip("outplace_all_reduce")
            return None
        out = torch.empty_like(in_tensor) if out_tensor is None else out_tensor
        return self._core.all_reduce(in_tensor, op="sum" if op is SUM else op, out=out)

    def all_gather(self, output_tensor: Tensor, input_tensor: Tensor, sizes: Sequence[int] | None = None) -> None:
        if self.disabled:
            return self._skip("all_gather")
        self._core.all_gather(input_tensor, out=output_tensor, sizes=sizes)

    def reduce_scatter(
        self, output_tensor: Tensor, input_tensor: Tensor, op: object = SUM, sizes: Sequence[int] | None = None
    ) -> None:
        if self.disabled:
            return self._skip("reduce_scatter")
        x = self._in_equal_parts(input_tensor) if sizes is None else input_tensor
        self._core.reduce_scatter(x, op=op, out=output_tensor, sizes=sizes)

    def all_to_all_single(self, output_tensor: Tensor, input_tensor: Tensor) -> None:
        if self.disabled:
            return self._skip("all_to_all_single")
        self._core.all_to_all(self._in_equal_parts(input_tensor), out=output_tensor)

    def send(self, tensor: Tensor, dst: int) -> None:
        if self.disabled:
            return self._skip("send")
        self._core.send(tensor, dst)

    def recv(self, tensor: Tensor, src: int) -> None:
        if self.disabled:
            return self._skip("recv")
        self._core.recv(tensor, src)

    def broadcast(self, tensor: Tensor, src: int) -> None:
        if self.disabled:
            return self._skip("broadcast")
        self._core.broadcast(tensor, src)
