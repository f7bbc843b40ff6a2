"""Aphrodite's `PyNcclCommunicator` and `NCCLLibrary`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from .. import library
from ..dropin import SUM, DropIn, data_call
from ..tensors import in_memory_order


class NCCLLibrary(library.NCCLLibrary):
    """Aphrodite's wrapper of libnccl."""

    path_variable = "APHRODITE_NCCL_SO_PATH"


class PyNcclCommunicator(DropIn):
    """Aphrodite's communicator. It starts disabled, and its `all_reduce` works in place.

    Calls go on the current stream until one is chosen, by `change_state` or by assigning to `stream`. The original
    puts them on a stream of its own, which is not ordered against the one that fills and reads the caller's tensors.

    Ranks count within the group. While it is disabled, a data call does nothing, and the first one warns. A data call
    raises `ArgumentError` for a tensor that has gaps or is on another device, and the communicator's error once that
    has failed.
    """

    _library_class = NCCLLibrary
    _chosen_stream: Any = None

    @property
    def stream(self) -> Any:
        """The stream that was chosen, else a side stream that is fit for capture, or None if there is neither."""
        if self._chosen_stream is None and self.available:
            return self.communicator.stream
        return self._chosen_stream

    @stream.setter
    def stream(self, stream: Any) -> None:
        self._chosen_stream = stream

    @contextmanager
    def change_state(self, enable: bool | None = None, stream: Any = None) -> Iterator[None]:
        """Enable or disable the communicator for a block, and choose the stream of its calls there.

        Args:
            enable: Which of the two. None enables it if it is available. With one rank it stays disabled.
            stream: The stream to choose. None keeps the present choice.

        Raises:
            RuntimeError: `enable` is True, and a communicator of several ranks is unavailable.
        """
        if self.world_size == 1:
            enable = False  # a call has nothing to do, so asking to enable it is no error
        earlier_stream = self._chosen_stream
        with self._change_enabled(enable):
            if stream is not None:
                self._chosen_stream = stream
            try:
                yield
            finally:
                self._chosen_stream = earlier_stream

    @data_call
    def all_reduce(self, tensor: Tensor, op: object = SUM, stream: Any = None) -> None:
        """Reduce over all ranks, in place.

        Args:
            tensor: The input, and the output.
            op: A ReduceOp.
            stream: By default the chosen one, else the current one.

        Raises:
            ArgumentError: NCCL has no such op, or cannot reduce the dtype.
        """
        self.communicator.all_reduce(
            in_memory_order(tensor),
            op="sum" if op is SUM else op,
            stream=self._chosen_stream if stream is None else stream,
        )

    @data_call
    def send(self, tensor: Tensor, dst: int, stream: Any = None) -> None:
        """Send to one rank.

        Args:
            tensor: The input.
            dst: The rank that receives.
            stream: By default the chosen one, else the current one.

        Raises:
            ArgumentError: There is no such rank.
        """
        self.communicator.send(in_memory_order(tensor), dst, stream=self._chosen_stream if stream is None else stream)

    @data_call
    def recv(self, tensor: Tensor, src: int, stream: Any = None) -> None:
        """Receive from one rank.

        Args:
            tensor: The output.
            src: The rank that sends.
            stream: By default the chosen one, else the current one.

        Raises:
            ArgumentError: There is no such rank.
        """
        self.communicator.recv(in_memory_order(tensor), src, stream=self._chosen_stream if stream is None else stream)
