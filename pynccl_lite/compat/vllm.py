"""vLLM's `PyNcclCommunicator`, as of 0.35: born enabled, with an `all_reduce` that leaves its input alone."""

import functools
import os
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.distributed import irecv, isend

from ..comm import Communicator, internal
from ..comm.arguments import checked_rank_and_size
from ..comm.arrays.device import spell_device
from ..comm.options import OnFailure
from ..errors import ArgumentError, Error
from ..nccl import UniqueId
from ..nccl.abi import UNIQUE_ID_BYTES as NCCL_UNIQUE_ID_BYTES
from ..timing import DEFAULT_TIMEOUT
from . import library
from .dropin import SUM, Device, LaterDropIn, Refusal
from .joining import Peers, join_by_id
from .library import (
    buffer_type,
    cudaStream_t,
    ncclComm_t,
    ncclDataTypeEnum,
    ncclRedOpTypeEnum,
    ncclUniqueId,
    ncclWindow_t,
)

__all__ = [
    "NCCL_UNIQUE_ID_BYTES",
    "NCCLLibrary",
    "PyNcclCommunicator",
    "buffer_type",
    "cudaStream_t",
    "ncclComm_t",
    "ncclDataTypeEnum",
    "ncclRedOpTypeEnum",
    "ncclUniqueId",
    "ncclWindow_t",
]

_DESTROY_SECONDS = 5.0
_SUSPEND_MEMORY = 1


class NCCLLibrary(library.NCCLLibrary):
    path_variable = "VLLM_NCCL_SO_PATH"


class PyNcclCommunicator(LaterDropIn):
    _library = NCCLLibrary
    _born_enabled = True
    _from_id = False
    _bound: dict[int, Communicator] = {}  # noqa: RUF012  by stream; replaced, never changed
    _suspended: tuple[Communicator, dict[int, Communicator]] | None = None

    @classmethod
    def from_unique_id_bytes(
        cls, unique_id_bytes: bytes, rank: int, world_size: int, device: Device, library_path: str | None = None, *,
        timeout: float = DEFAULT_TIMEOUT, on_failure: OnFailure = "raise",
    ) -> "PyNcclCommunicator":  # fmt: skip
        """Join with no group. All that it sends is one all-reduce of one float32, which every peer must match."""
        uid, (rank, world_size) = bytes(UniqueId.from_bytes(unique_id_bytes)), checked_rank_and_size(rank, world_size)
        if world_size > 1 and spell_device(device) == "cpu":
            raise ArgumentError("device is 'cpu', expected a GPU for a unique id; on the CPU pass a group")
        self = cls.__new__(cls)
        self.group = None
        if self._prepare(rank, world_size, device, library_path, timeout, on_failure, must_load=True):
            self.unique_id, self._from_id = self.nccl.unique_id_from_bytes(uid), True
            self._start(join_by_id(uid, rank, world_size, self._index, self._options))
        return self

    def _is_switched_off(self) -> bool:
        if off := os.environ.get("VLLM_DISABLE_PYNCCL", "").lower() in ("1", "true"):
            self._refuse("VLLM_DISABLE_PYNCCL is set")
        return off

    def _cores(self) -> list[Communicator]:
        return [*super()._cores(), *self._bound.values()]

    def _on(self, stream: Any) -> Communicator:
        if not self._bound:
            return self._core
        return self._bound.get((stream or torch.cuda.current_stream(self.device)).cuda_stream, self._core)

    def bind_stream(self, stream: Any) -> None:
        """Give a stream a communicator of its own, so that its calls may overlap with others. Every rank calls it."""
        if self.disabled:
            return self._skip("bind_stream")
        if self._from_id:
            raise ArgumentError("bind_stream: a new id travels over the group, and from_unique_id_bytes has none")
        if (handle := internal.stream_handle(self._core, stream, "bind_stream")) not in self._bound:
            self._bound = self._bound | {handle: self._join(Peers(self.group))}

    # Data. Sizes count rows.

    def all_reduce(
        self, in_tensor: Tensor, out_tensor: Tensor | None = None, op: object = SUM, stream: Any = None
    ) -> Tensor | None:
        if self.disabled:
            self._skip("all_reduce")
            return None
        out = torch.empty_like(in_tensor) if out_tensor is None else out_tensor
        core = self._on(stream) if self._bound else self._core
        return core.all_reduce(in_tensor, op="sum" if op is SUM else op, out=out, stream=stream)

    def all_gather(self, output_tensor: Tensor, input_tensor: Tensor, stream: Any = None) -> None:
        if self.disabled:
            return self._skip("all_gather")
        self._on(stream).all_gather(input_tensor, out=output_tensor, stream=stream)

    def all_gatherv(
        self, output_tensor: Tensor, input_tensor: Tensor, sizes: Sequence[int], stream: Any = None
    ) -> None:
        if self.disabled:
            return self._skip("all_gatherv")
        self._on(stream).all_gather(input_tensor, out=output_tensor, sizes=sizes, stream=stream)

    def reduce_scatter(self, output_tensor: Tensor, input_tensor: Tensor, op: object = SUM, stream: Any = None) -> None:
        if self.disabled:
            return self._skip("reduce_scatter")
        self._on(stream).reduce_scatter(self._in_equal_parts(input_tensor), op=op, out=output_tensor, stream=stream)

    def reduce_scatterv(
        self, output_tensor: Tensor, input_tensor: Tensor, sizes: Sequence[int], op: object = SUM,
        stream: Any = None,
    ) -> None:  # fmt: skip
        if self.disabled:
            return self._skip("reduce_scatterv")
        self._on(stream).reduce_scatter(input_tensor, op=op, out=output_tensor, sizes=sizes, stream=stream)

    def reduce(
        self, output_tensor: Tensor, input_tensor: Tensor, root: int, op: object = SUM, stream: Any = None
    ) -> None:
        if self.disabled:
            return self._skip("reduce")
        out = output_tensor if self.rank == root else None
        self._on(stream).reduce(input_tensor, root, op=op, out=out, stream=stream)

    def scatter(
        self, output_tensor: Tensor, input_tensor: Tensor, sizes: Sequence[int], root: int = 0, stream: Any = None
    ) -> None:
        if self.disabled:
            return self._skip("scatter")
        x = input_tensor if self.rank == root else None
        self._on(stream).scatter(x, root, out=output_tensor, sizes=sizes, stream=stream)

    def all_to_all_single(
        self, output_tensor: Tensor, input_tensor: Tensor, output_split_sizes: Sequence[int],
        input_split_sizes: Sequence[int], stream: Any = None,
    ) -> None:  # fmt: skip
        if self.disabled:
            return self._skip("all_to_all_single")
        self._on(stream).all_to_all(
            input_tensor, out=output_tensor, send_sizes=input_split_sizes, recv_sizes=output_split_sizes, stream=stream
        )

    def send(self, tensor: Tensor, dst: int, stream: Any = None) -> None:
        if self.disabled:
            return self._skip("send")
        self._on(stream).send(tensor, dst, stream=stream)

    def recv(self, tensor: Tensor, src: int, stream: Any = None) -> None:
        if self.disabled:
            return self._skip("recv")
        self._on(stream).recv(tensor, src, stream=stream)

    def broadcast(self, tensor: Tensor, src: int, stream: Any = None) -> None:
        if self.disabled:
            return self._skip("broadcast")
        self._on(stream).broadcast(tensor, src, stream=stream)

    def batch_isend_irecv(self, p2p_ops: Iterable[Any], stream: Any = None) -> None:
        if self.disabled:
            return self._skip("batch_isend_irecv")
        with self._group():
            for each in p2p_ops:
                if each.op not in (isend, irecv):
                    raise ArgumentError(f"batch_isend_irecv: an op is {each.op!r}, expected isend or irecv")
                (self.send if each.op is isend else self.recv)(each.tensor, each.group_peer, stream)

    # Pausing and ending

    def suspend(self) -> None:
        """Free NCCL's GPU memory until `resume`, and refuse calls meanwhile. Every rank calls it."""
        if self.disabled or self._suspended or self.device.type == "cpu":
            return
        if not self.nccl.has_symbol("ncclCommSuspend"):
            problem = f"suspend frees nothing: it needs NCCL 2.29.7, and this is {self.nccl.ncclGetVersion()}"
            warnings.warn(problem, RuntimeWarning, stacklevel=2)
            return
        self._with_each_core("suspend", functools.partial(self.nccl.ncclCommSuspend, flags=_SUSPEND_MEMORY))
        self._suspended = self._core, self._bound
        self._core, self._bound = Refusal("it is suspended until resume()"), {}  # type: ignore[assignment]

    def resume(self) -> None:
        if self._wake():
            self._with_each_core("resume", self.nccl.ncclCommResume)

    def _wake(self) -> bool:
        suspended, self._suspended = self._suspended, None
        if suspended:
            self._core, self._bound = suspended
        return bool(suspended)

    def _with_each_core(self, doing: str, function: Callable[[Any], None]) -> None:
        for core in self._cores():
            internal.call_nccl(core, doing, function)

    def destroy(self) -> None:
        """Give enqueued calls a few seconds, then free the communicator whether or not they have finished."""
        self._wake()
        for core in self._cores():
            with suppress(Error):  # it is logged, and closing then aborts
                core.synchronize(_DESTROY_SECONDS)
            core.close()
        self._bound = {}
        self._refuse("it was destroyed")
