"""SGLang's pynccl, as of version 1.0."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from ..nccl import abi
from . import library
from .c_types import (
    buffer_type,
    cudaStream_t,
    ncclComm_t,
    ncclConfig_t,
    ncclDataTypeEnum,
    ncclRedOpTypeEnum,
    ncclUniqueId,
    ncclWindow_t,
)
from .dropin import SUM, Device, ExtendedDropIn, data_call
from .tensors import both_in_memory_order, flattened_if_uneven, in_memory_order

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

_ONE_GRAPH_AT_A_TIME = 1  # a value of NCCL's graphUsageMode


class NCCLLibrary(library.NCCLLibrary):
    """SGLang's wrapper of libnccl."""

    path_variable = "SGLANG_NCCL_SO_PATH"


class PyNcclCommunicator(ExtendedDropIn):
    """SGLang's communicator. It starts disabled, its `all_reduce` works in place, and it uses the current stream.

    Ranks count within the group, and sizes count rows of the first dimension. While it is disabled, a data call does
    nothing, and the first one warns. A data call raises `ArgumentError` for a tensor that has gaps or is on another
    device, and the communicator's error once that has failed.
    """

    _library_class = NCCLLibrary

    def __init__(
        self, group: Any, device: Device, library_path: str | None = None, is_symmetric_memory_enabled: bool = False,
        cta_policy: int | None = None, **options: Any,
    ) -> None:  # fmt: skip
        """Join the group's other ranks. With one rank, or a libnccl that does not load, it is left unavailable.

        Args:
            group: A torch group that is not NCCL's, None for the default one, or any object with `rank`,
                `world_size` and `broadcast_obj`.
            device: This rank's GPU, or "cpu" for the host engine.
            library_path: The libnccl to load. By default, the one that SGLANG_NCCL_SO_PATH names.
            is_symmetric_memory_enabled: Whether to tell NCCL, from 2.29.2, that one graph runs at a time.
            cta_policy: NCCL's CTAPolicy, or None to leave it unset.
            **options: `timeout` and `on_failure`, as for a `Communicator`. The original lacks them.

        Raises:
            ArgumentError: The group cannot carry an id, or the device or an option is wrong.
            CollectiveTimeoutError: Some rank did not join in time.
            MismatchError: Some ranks are on the CPU, and others on a GPU.
        """
        self._symmetric_memory = is_symmetric_memory_enabled
        self._cta_policy = cta_policy
        super().__init__(group, device, library_path, **options)

    def _nccl_config(self) -> dict[str, int | str]:
        config: dict[str, int | str] = {}
        if self._cta_policy is not None:
            config["CTAPolicy"] = self._cta_policy
        # This option only saves NCCL some events, so with a version that lacks it we do without.
        if self._symmetric_memory and self.nccl_version >= abi.CONFIG_OPTIONS["graphUsageMode"]:
            config["graphUsageMode"] = _ONE_GRAPH_AT_A_TIME
        return config

    def change_state(self, enable: bool | None = None) -> AbstractContextManager[None]:
        """Enable or disable the communicator for a block.

        Args:
            enable: Which of the two. None enables it if it is available.

        Returns:
            A context manager, which restores the earlier state at its end.

        Raises:
            RuntimeError: On entering the block, if `enable` is True and the communicator is unavailable.
        """
        return self._change_enabled(enable)

    @data_call
    def all_reduce(self, tensor: Tensor, op: object = SUM) -> None:
        """Reduce over all ranks, in place.

        Args:
            tensor: The input, and the output.
            op: A ReduceOp.

        Raises:
            ArgumentError: NCCL has no such op, or cannot reduce the dtype.
        """
        self.communicator.all_reduce(in_memory_order(tensor), op="sum" if op is SUM else op)

    @data_call
    def outplace_all_reduce(self, in_tensor: Tensor, out_tensor: Tensor | None = None, op: object = SUM) -> Tensor:
        """Reduce over all ranks, and leave the input alone.

        Args:
            in_tensor: The input.
            out_tensor: The output. By default a new tensor.
            op: A ReduceOp.

        Returns:
            The output, or None while disabled.

        Raises:
            ArgumentError: The output does not match the input, or NCCL cannot make that reduction.
        """
        out = torch.empty_like(in_tensor) if out_tensor is None else out_tensor
        source, target = both_in_memory_order(in_tensor, out)
        self.communicator.all_reduce(source, op="sum" if op is SUM else op, out=target)
        return out

    @data_call
    def all_gather(self, output_tensor: Tensor, input_tensor: Tensor, sizes: Sequence[int] | None = None) -> None:
        """Join all ranks' inputs, in rank order.

        Args:
            output_tensor: Gets all the inputs.
            input_tensor: This rank's part.
            sizes: Each rank's rows, if they differ.

        Raises:
            ArgumentError: The tensors and sizes do not match.
        """
        self.communicator.all_gather(input_tensor, out=output_tensor, sizes=sizes)

    @data_call
    def reduce_scatter(
        self, output_tensor: Tensor, input_tensor: Tensor, op: object = SUM, sizes: Sequence[int] | None = None
    ) -> None:
        """Reduce over all ranks, and give each its part of the result.

        Args:
            output_tensor: Gets this rank's part.
            input_tensor: The input.
            op: A ReduceOp.
            sizes: Each rank's rows. By default each gets as many elements.

        Raises:
            ArgumentError: The tensors and sizes do not match, or NCCL cannot make that reduction.
        """
        x = flattened_if_uneven(input_tensor, self.world_size) if sizes is None else input_tensor
        self.communicator.reduce_scatter(x, op=op, out=output_tensor, sizes=sizes)

    @data_call
    def all_to_all_single(self, output_tensor: Tensor, input_tensor: Tensor) -> None:
        """Split the input into equal parts, and send one to each rank.

        Args:
            output_tensor: Gets the parts sent to this rank, in rank order.
            input_tensor: The input.

        Raises:
            ArgumentError: The tensors do not match, or do not split evenly.
        """
        self.communicator.all_to_all(flattened_if_uneven(input_tensor, self.world_size), out=output_tensor)

    @data_call
    def send(self, tensor: Tensor, dst: int) -> None:
        """Send to one rank.

        Args:
            tensor: The input.
            dst: The rank that receives.

        Raises:
            ArgumentError: There is no such rank.
        """
        self.communicator.send(in_memory_order(tensor), dst)

    @data_call
    def recv(self, tensor: Tensor, src: int) -> None:
        """Receive from one rank.

        Args:
            tensor: The output.
            src: The rank that sends.

        Raises:
            ArgumentError: There is no such rank.
        """
        self.communicator.recv(in_memory_order(tensor), src)

    @data_call
    def broadcast(self, tensor: Tensor, src: int) -> None:
        """Copy one rank's tensor to all the others.

        Args:
            tensor: The input on `src`, and the output elsewhere.
            src: The rank that sends.

        Raises:
            ArgumentError: There is no such rank.
        """
        self.communicator.broadcast(in_memory_order(tensor), src)
