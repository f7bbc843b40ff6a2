"""vLLM's pynccl, as of version 0.35."""

import os
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import irecv, isend

from ..comm import Communicator, internal
from ..comm.arguments import checked_rank_and_size
from ..comm.arrays.device import spell_device
from ..comm.options import OnFailure
from ..errors import ArgumentError
from ..nccl import UniqueId
from ..nccl.abi import UNIQUE_ID_BYTES as NCCL_UNIQUE_ID_BYTES
from . import library
from .bootstrap import BootstrapGroup, join_by_id
from .c_types import (
    buffer_type,
    cudaStream_t,
    ncclComm_t,
    ncclDataTypeEnum,
    ncclRedOpTypeEnum,
    ncclUniqueId,
    ncclWindow_t,
)
from .call_groups import grouped, thread_group
from .dropin import SUM, Device, ExtendedDropIn, UnavailableCommunicator, data_call
from .tensors import both_in_memory_order, flattened_if_uneven, in_memory_order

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


class NCCLLibrary(library.NCCLLibrary):
    """vLLM's wrapper of libnccl."""

    path_variable = "VLLM_NCCL_SO_PATH"


class PyNcclCommunicator(ExtendedDropIn):
    """vLLM's communicator. It starts enabled, and its `all_reduce` leaves the input alone.

    Ranks count within the group, and sizes count rows of the first dimension. While it is disabled, a data call does
    nothing, and the first one warns. Every data call may raise:

    - `ArgumentError`, for a tensor that has gaps or is on another device, for tensors and sizes that do not match,
      and for a rank or a reduction that does not exist;
    - `DisabledError`, while it is suspended;
    - the communicator's error, such as `CollectiveTimeoutError`, once that has failed.
    """

    _library_class = NCCLLibrary
    _starts_enabled = True
    _joined_by_id = False
    # The communicators of `bind_stream`, by cudaStream_t. Instances share this default, so it is never changed.
    _by_stream: dict[int, Communicator] = {}  # noqa: RUF012
    _suspended = False  # vLLM's executor for CUDA checkpoints compares this with True and False
    _set_aside: tuple[Communicator, dict[int, Communicator]]  # while suspended: `communicator` and `_by_stream`

    @classmethod
    def from_unique_id_bytes(
        cls, unique_id_bytes: bytes, rank: int, world_size: int, device: Device, library_path: str | None = None, *,
        timeout: float | None = None, on_failure: OnFailure | None = None,
    ) -> "PyNcclCommunicator":  # fmt: skip
        """Join with no group. All that it sends is one all-reduce of one float32, which every peer must match.

        Args:
            unique_id_bytes: The same 128 bytes on all ranks.
            rank: This rank's number.
            world_size: The number of ranks.
            device: This rank's GPU.
            library_path: The libnccl to load. By default, the one that VLLM_NCCL_SO_PATH names.
            timeout: Seconds that joining, or a call, may take. None is $PYNCCL_LITE_TIMEOUT, or else 600.
            on_failure: As for a `Communicator`. None is $PYNCCL_LITE_ON_FAILURE, or else "raise".

        Returns:
            The communicator, whose `group` is None.

        Raises:
            ArgumentError: The id, a number or an option is wrong, or the device is not a GPU.
            RuntimeError: libnccl does not load.
            CollectiveTimeoutError: Some rank did not join in time.
        """
        uid = bytes(UniqueId.from_bytes(unique_id_bytes))
        rank, world_size = checked_rank_and_size(rank, world_size)
        if world_size > 1 and spell_device(device) == "cpu":
            raise ArgumentError("device is 'cpu', expected a GPU for a unique id; on the CPU pass a group")
        self = cls.__new__(cls)
        self.group = None
        if self._set_up(rank, world_size, device, library_path, timeout, on_failure, must_load=True):
            self._joined_by_id = True
            communicator = join_by_id(uid, rank, world_size, self._device_index, self._options)
            self._set_available(self._add(communicator, uid))
        return self

    def _switched_off_reason(self) -> str | None:
        if os.environ.get("VLLM_DISABLE_PYNCCL", "").lower() in ("1", "true"):
            return "VLLM_DISABLE_PYNCCL is set"
        return None

    def _communicator_for(self, stream: Any) -> Communicator:
        if not self._by_stream:
            return self.communicator
        stream = stream or torch.cuda.current_stream(self.device)
        return self._by_stream.get(stream.cuda_stream, self.communicator)

    @data_call
    def bind_stream(self, stream: Any) -> None:
        """Give a stream a communicator of its own, so that its calls may overlap with others. Every rank calls it.

        Args:
            stream: A torch stream. Binding it again does nothing.

        Raises:
            ArgumentError: It is no stream of this GPU, or the communicator has no group.
        """
        if self._joined_by_id:
            raise ArgumentError("bind_stream: a new id travels over the group, and from_unique_id_bytes has none")
        handle = internal.stream_handle(self.communicator, stream, "bind_stream")
        if handle not in self._by_stream:
            self._by_stream = self._by_stream | {handle: self._join(BootstrapGroup(self.group))}

    # Data calls

    @data_call
    def all_reduce(
        self, in_tensor: Tensor, out_tensor: Tensor | None = None, op: object = SUM, stream: Any = None
    ) -> Tensor:
        """Reduce over all ranks.

        Args:
            in_tensor: The input.
            out_tensor: The output, which may be the input. By default a new tensor.
            op: A ReduceOp.
            stream: By default the current one.

        Returns:
            The output, or None while disabled.
        """
        out = torch.empty_like(in_tensor) if out_tensor is None else out_tensor
        # With no stream bound, this saves a method call.
        communicator = self._communicator_for(stream) if self._by_stream else self.communicator
        source, target = both_in_memory_order(in_tensor, out)
        communicator.all_reduce(source, op="sum" if op is SUM else op, out=target, stream=stream)
        return out

    @data_call
    def all_gather(self, output_tensor: Tensor, input_tensor: Tensor, stream: Any = None) -> None:
        """Join all ranks' inputs, which are of one size, in rank order.

        Args:
            output_tensor: Gets all the inputs.
            input_tensor: This rank's part.
            stream: By default the current one.
        """
        self._communicator_for(stream).all_gather(input_tensor, out=output_tensor, stream=stream)

    @data_call
    def all_gatherv(
        self, output_tensor: Tensor, input_tensor: Tensor, sizes: Sequence[int], stream: Any = None
    ) -> None:
        """Like `all_gather`, for inputs of different sizes.

        Args:
            output_tensor: Gets all the inputs.
            input_tensor: This rank's part.
            sizes: Each rank's rows.
            stream: By default the current one.
        """
        self._communicator_for(stream).all_gather(input_tensor, out=output_tensor, sizes=sizes, stream=stream)

    @data_call
    def reduce_scatter(self, output_tensor: Tensor, input_tensor: Tensor, op: object = SUM, stream: Any = None) -> None:
        """Reduce over all ranks, and give each an equal part of the result.

        Args:
            output_tensor: Gets this rank's part.
            input_tensor: The input.
            op: A ReduceOp.
            stream: By default the current one.
        """
        x = flattened_if_uneven(input_tensor, self.world_size)
        self._communicator_for(stream).reduce_scatter(x, op=op, out=output_tensor, stream=stream)

    @data_call
    def reduce_scatterv(
        self, output_tensor: Tensor, input_tensor: Tensor, sizes: Sequence[int], op: object = SUM,
        stream: Any = None,
    ) -> None:  # fmt: skip
        """Like `reduce_scatter`, for parts of different sizes.

        Args:
            output_tensor: Gets this rank's part.
            input_tensor: The input.
            sizes: Each rank's rows.
            op: A ReduceOp.
            stream: By default the current one.
        """
        self._communicator_for(stream).reduce_scatter(
            input_tensor, op=op, out=output_tensor, sizes=sizes, stream=stream
        )

    @data_call
    def reduce(
        self, output_tensor: Tensor, input_tensor: Tensor, root: int, op: object = SUM, stream: Any = None
    ) -> None:
        """Reduce over all ranks, for one rank alone.

        Args:
            output_tensor: Gets the result on the root, and is ignored elsewhere.
            input_tensor: The input.
            root: The rank that gets the result.
            op: A ReduceOp.
            stream: By default the current one.
        """
        if self.rank == root:
            x, out = both_in_memory_order(input_tensor, output_tensor)
        else:
            x, out = in_memory_order(input_tensor), None
        self._communicator_for(stream).reduce(x, root, op=op, out=out, stream=stream)

    @data_call
    def scatter(
        self, output_tensor: Tensor, input_tensor: Tensor, sizes: Sequence[int], root: int = 0, stream: Any = None
    ) -> None:
        """Give each rank its part of one rank's input.

        Args:
            output_tensor: Gets this rank's part.
            input_tensor: The input on the root. It is ignored elsewhere.
            sizes: Each rank's rows.
            root: The rank that sends.
            stream: By default the current one.
        """
        x = input_tensor if self.rank == root else None
        self._communicator_for(stream).scatter(x, root, out=output_tensor, sizes=sizes, stream=stream)

    @data_call
    def all_to_all_single(
        self, output_tensor: Tensor, input_tensor: Tensor, output_split_sizes: Sequence[int],
        input_split_sizes: Sequence[int], stream: Any = None,
    ) -> None:  # fmt: skip
        """Send each rank its part of the input.

        Args:
            output_tensor: Gets the parts sent to this rank, in rank order.
            input_tensor: The input.
            output_split_sizes: The rows that come from each rank.
            input_split_sizes: The rows that go to each rank.
            stream: By default the current one.
        """
        self._communicator_for(stream).all_to_all(
            input_tensor, out=output_tensor, send_sizes=input_split_sizes, recv_sizes=output_split_sizes, stream=stream
        )

    @data_call
    def send(self, tensor: Tensor, dst: int, stream: Any = None) -> None:
        """Send to one rank.

        Args:
            tensor: The input.
            dst: The rank that receives.
            stream: By default the current one.
        """
        self._communicator_for(stream).send(in_memory_order(tensor), dst, stream=stream)

    @data_call
    def recv(self, tensor: Tensor, src: int, stream: Any = None) -> None:
        """Receive from one rank.

        Args:
            tensor: The output.
            src: The rank that sends.
            stream: By default the current one.
        """
        self._communicator_for(stream).recv(in_memory_order(tensor), src, stream=stream)

    @data_call
    def broadcast(self, tensor: Tensor, src: int, stream: Any = None) -> None:
        """Copy one rank's tensor to all the others.

        Args:
            tensor: The input on `src`, and the output elsewhere.
            src: The rank that sends.
            stream: By default the current one.
        """
        self._communicator_for(stream).broadcast(in_memory_order(tensor), src, stream=stream)

    @data_call
    def batch_isend_irecv(self, p2p_ops: Iterable[Any], stream: Any = None) -> None:
        """Launch sends and receives as one group.

        Args:
            p2p_ops: torch's P2POps, or any objects with `op`, `tensor` and `group_peer`.
            stream: By default the current one.

        Raises:
            ArgumentError: An op is neither `isend` nor `irecv`. Then none is launched.
        """
        with grouped(self._communicators):
            for p2p_op in p2p_ops:
                if p2p_op.op is isend:
                    self.send(p2p_op.tensor, p2p_op.group_peer, stream)
                elif p2p_op.op is irecv:
                    self.recv(p2p_op.tensor, p2p_op.group_peer, stream)
                else:
                    raise ArgumentError(f"batch_isend_irecv: an op is {p2p_op.op!r}, expected isend or irecv")

    # Pausing and ending

    def suspend(self) -> None:
        """Free NCCL's GPU memory until `resume`, and refuse calls meanwhile. Every rank calls it.

        It does nothing on the CPU, and only warns before NCCL 2.29.7.

        Raises:
            CollectiveTimeoutError: Some rank did not call it in time.
        """
        if self.disabled or self._suspended or self.device.type == "cpu":
            return
        if not self.nccl.has_symbol("ncclCommSuspend"):
            problem = f"suspend frees nothing: it needs NCCL 2.29.7, and this is {self.nccl.ncclGetVersion()}"
            warnings.warn(problem, RuntimeWarning, stacklevel=2)
            return
        thread_group.require_none("suspend")
        for communicator in self._communicators:
            communicator.suspend()
        self._suspended, self._set_aside = True, (self.communicator, self._by_stream)
        self.communicator = UnavailableCommunicator("it is suspended until resume()")  # type: ignore[assignment]
        self._by_stream = {}

    def resume(self) -> None:
        """Undo `suspend`, if it is suspended. Every rank calls it.

        Raises:
            CollectiveTimeoutError: Some rank did not call it in time.
        """
        if self._suspended:
            self.communicator, self._by_stream = self._set_aside
            self._suspended = False
            for communicator in self._communicators:
                communicator.resume()

    def _set_unavailable(self, reason: str) -> None:
        self._by_stream, self._suspended = {}, False
        super()._set_unavailable(reason)
