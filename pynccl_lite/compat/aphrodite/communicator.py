"""Aphrodite's `PyNcclCommunicator`: born disabled, in place, with a stream of its own."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from .. import library
from ..dropin import SUM, DropIn


class NCCLLibrary(library.NCCLLibrary):
    path_variable = "APHRODITE_NCCL_SO_PATH"


class PyNcclCommunicator(DropIn):
    """Until a stream is chosen, calls go on the current one.

    The original puts them on `.stream`, unordered against the stream on which its callers fill and read their tensors.
    """

    _library = NCCLLibrary
    _chosen: Any = None

    @property
    def stream(self) -> Any:
        """The stream that was chosen, else a side stream that is fit for capture."""
        return self._core.stream if self._chosen is None and self.available else self._chosen

    @stream.setter
    def stream(self, stream: Any) -> None:
        self._chosen = stream

    @contextmanager
    def change_state(self, enable: bool | None = None, stream: Any = None) -> Iterator[None]:
        """For a block. None enables it if it is available, and keeps the stream."""
        before = self._chosen
        with self._enabled(enable and self.world_size > 1):  # alone, a call has nothing to do
            self._chosen = before if stream is None else stream
            try:
                yield
            finally:
                self._chosen = before

    def all_reduce(self, tensor: Tensor, op: object = SUM, stream: Any = None) -> None:
        if self.disabled:
            return self._skip("all_reduce")
        self._core.all_reduce(tensor, op="sum" if op is SUM else op, stream=self._chosen if stream is None else stream)

    def send(self, tensor: Tensor, dst: int, stream: Any = None) -> None:
        if self.disabled:
            return self._skip("send")
        self._core.send(tensor, dst, stream=self._chosen if stream is None else stream)

    def recv(self, tensor: Tensor, src: int, stream: Any = None) -> None:
        if self.disabled:
            return self._skip("recv")
        self._core.recv(tensor, src, stream=self._chosen if stream is None else stream)
