"""The calls that wait for their result, such as `barrier` and `split`. They can be neither grouped nor captured."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from ...cluster.deadline import Deadline
from ...errors import ArgumentError, Error
from ..arrays.streams import current_streams
from ..fault.flight_recorder import OpInfo
from .calls import in_group
from .dispatch import Dispatcher
from .order import wait_for_side_stream


@contextmanager
def blocking_call(
    dispatcher: Dispatcher, op_name: str, collective: OpInfo | None = None, deadline: Deadline | None = None
) -> Iterator[Deadline]:
    """Synchronize, then run the block under the deadline that this yields. An error in it fails the communicator.

    `collective` describes the block, if other ranks take part in it. It is then compared and recorded like a data call,
    and an interrupt fails the communicator too. A given `deadline` covers both the synchronizing and the block.
    """
    backend, faults, launcher = dispatcher.backend, dispatcher.faults, dispatcher.launcher
    if collective:
        dispatcher.require_enabled(op_name)
    else:
        faults.require_open(op_name)
    with nullcontext() if op_name == "synchronize" else dispatcher.claim(op_name):  # any thread may wait
        require_eager(dispatcher, op_name, "it waits for its result")
        try:
            faults.activity.waiting = True
            with launcher.nvtx_range(op_name):
                try:
                    if collective:
                        wait_for_side_stream(backend)
                    backend.wait(deadline or backend.stream_deadline())
                except Error as error:  # an interrupt here leaves the ranks in step
                    raise launcher.handle_error(error) from None
                deadline = deadline or faults.deadline()
                if collective:
                    launcher.compare_with_other_ranks(collective, deadline)
                    if faults.recorder:
                        faults.recorder.write(collective)
                try:
                    with backend.together(op_name, [collective] if collective else [], deadline):
                        yield deadline
                except BaseException as error:
                    if collective or isinstance(error, Error):
                        raise launcher.handle_error(error) from None
                    raise
        finally:
            faults.activity.waiting = False


def require_eager(dispatcher: Dispatcher, op_name: str, reason: str) -> None:
    """Refuse a call inside `group()`, or inside anyone's graph capture."""
    if in_group():
        raise ArgumentError(f"{op_name}: {reason}, so it cannot be inside group()")
    streams = dispatcher.backend.streams
    if streams and any(map(streams.capturing, (streams.own.ptr, *current_streams(dispatcher.backend.device)))):
        raise ArgumentError(f"{op_name}: {reason}, so it cannot be inside a graph capture")


def barrier_and_compare(dispatcher: Dispatcher, op_name: str, text: str) -> bool:
    """Whether all ranks came with the same text."""
    with blocking_call(dispatcher, op_name, OpInfo(op_name)) as deadline:
        if control := dispatcher.faults.control:  # quicker than a kernel
            return control.check(OpInfo(op_name, op=text), deadline) is None
        return _compare_through_backend(dispatcher, text)


def compare_without_waiting(dispatcher: Dispatcher, op_name: str, text: str) -> bool:
    """The same, but if there is a control channel it does not wait for the GPU, where earlier calls may never match."""
    control = dispatcher.faults.control
    if control is None or dispatcher.backend.streams is None:  # the host backend notices a peer in another call
        with blocking_call(dispatcher, op_name, OpInfo(op_name)):
            return _compare_through_backend(dispatcher, text)
    dispatcher.require_enabled(op_name)
    with dispatcher.claim(op_name):
        try:
            return control.check(OpInfo(op_name, op=text), dispatcher.faults.deadline()) is None
        except BaseException as error:
            raise dispatcher.launcher.handle_error(error) from None


def _compare_through_backend(dispatcher: Dispatcher, text: str) -> bool:
    return len(set(dispatcher.backend.all_gather_bytes(text.encode()))) == 1
