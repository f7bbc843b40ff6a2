"""Running a schedule through two buffers: while one is sent or received, the other is packed or unpacked.

Copies run on torch's current stream, and NCCL's calls on the communicator's own.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor

from ...comm import Communicator
from .. import private_api
from ..packing import as_copyable, contiguous_strides
from ..sharding.resharding import StridedView
from .schedule import Piece, Round, Schedule

LoadFunction = Callable[[list[tuple[str, Tensor]]], object]


def send(comm: Communicator, schedule: Schedule, tensors: Mapping[str, Tensor]) -> None:
    """Enqueue a sender's part."""
    rounds = [each for batch in schedule for each in batch.rounds]
    buffers = _Buffers(comm, rounds, comm.send)
    for index, each in enumerate(rounds):
        with torch.inference_mode():
            for in_buffer, in_tensors in _paired_views(each.pieces, buffers.wait(index), tensors):
                private_api.copy_all(in_buffer, in_tensors)
        buffers.start(index)


def receive(comm: Communicator, schedule: Schedule, tensors: Mapping[str, Tensor]) -> None:
    """Enqueue the part of a receiver that has tensors."""
    rounds = [each for batch in schedule for each in batch.rounds]
    buffers = _Buffers(comm, rounds, comm.recv)
    if rounds:
        buffers.start(0)
    for index, each in enumerate(rounds):
        if index + 1 < len(rounds):
            buffers.start(index + 1)
        with torch.inference_mode():  # the one mode in which a server's inference tensors can be written too
            for in_buffer, in_tensors in _paired_views(each.pieces, buffers.wait(index), tensors):
                private_api.copy_all(in_tensors, in_buffer)


def receive_whole(comm: Communicator, schedule: Schedule, function: LoadFunction) -> Exception | None:
    """Run the part of a receiver that is a function. If that raises, take the rest unused, and return its error."""
    load_error = None
    for batch in schedule:
        tensors: dict[str, Tensor] = {}
        for target in batch.targets:
            shape = target.spec.full_shape
            tensors |= dict.fromkeys(target.names, torch.empty(shape, dtype=target.dtype, device=comm.device))
        receive(comm, [batch], tensors)
        comm.synchronize()  # so that the function never gets what a failed call has left
        if load_error is None:
            try:
                with torch.no_grad():
                    function(list(tensors.items()))
            except Exception as error:
                load_error = error
    return load_error


class _Buffers:
    """Two buffers, which the rounds take in turn. On the CPU a call has finished when it returns, and nothing waits."""

    def __init__(self, comm: Communicator, rounds: list[Round], call: Callable[..., object]) -> None:
        self._comm = comm
        self._rounds = rounds
        self._call = call
        self._buffers = [torch.empty(size, dtype=torch.uint8, device=comm.device) for size in _buffer_sizes(rounds)]
        self._events: list[torch.cuda.Event | None] = [None, None]  # the end of each buffer's last calls

    def start(self, index: int) -> None:
        """Make a round's calls, after the copies that have been enqueued so far."""
        comm, stream = self._comm, self._comm.stream
        if stream:
            stream.wait_stream(torch.cuda.current_stream(comm.device))
        with comm.group():
            for peer, message in self._rounds[index].messages.items():
                self._call(self._buffers[index % 2][message], peer, stream=stream)
        if stream:
            self._events[index % 2] = stream.record_event()

    def wait(self, index: int) -> Tensor:
        """A round's buffer, once the current stream has waited for its last calls."""
        if event := self._events[index % 2]:
            torch.cuda.current_stream(self._comm.device).wait_event(event)
        return self._buffers[index % 2]


def _buffer_sizes(rounds: list[Round]) -> list[int]:
    return [max((each.nbytes for each in rounds[first::2]), default=0) for first in (0, 1)]


def _paired_views(
    pieces: list[Piece], buffer: Tensor, tensors: Mapping[str, Tensor]
) -> Iterable[tuple[list[Tensor], list[Tensor]]]:
    """Pairs of lists: views of the buffer, and the views of this rank's tensors that have the same elements.

    torch copies a list in one kernel only if all of it is contiguous and of one dtype, so the lists are sorted by both.
    """
    lists: dict[object, tuple[list[Tensor], list[Tensor]]] = defaultdict(lambda: ([], []))
    for name, view, dtype, offset in pieces:
        in_buffer = buffer.view(dtype).as_strided(view.shape, contiguous_strides(view.shape), offset // dtype.itemsize)
        in_tensor = _view_of(tensors[name], view)
        if in_tensor.dtype == dtype:
            in_buffer, in_tensor = as_copyable(in_buffer), as_copyable(in_tensor)
        buffer_views, tensor_views = lists[dtype, in_tensor.dtype, in_tensor.is_contiguous()]
        buffer_views.append(in_buffer)
        tensor_views.append(in_tensor)
    return lists.values()


def _view_of(x: Tensor, view: StridedView) -> Tensor:
    if x.is_contiguous():
        return x.as_strided(view.shape, view.strides, int(x.storage_offset()) + view.offset)
    # `shard` makes only contiguous tensors, so this one has the dimensions that the view counts in.
    offset = view.offset
    for dim, stride in enumerate(view.strides):
        start, offset = divmod(offset, stride)
        x = x.narrow(dim, start, view.shape[dim])
    return x
