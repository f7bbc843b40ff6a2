"""Several calls as one launch.

NCCL cannot cancel an open group, so calls queue here and reach it only when the block has ended well.
"""

import functools
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from ...errors import ArgumentError
from ..backends.base import Backend
from ..backends.blocks import overlap
from ..backends.steps import has_blocks, has_own_kernel, runs_as_sends
from .calls import OpCall, launch_calls, open_group
from .claim import Claim
from .dispatch import Dispatcher


@contextmanager
def group(dispatcher: Dispatcher) -> Iterator[None]:
    """Groups nest, across communicators too. They share the outermost one's queue, and that one launches."""
    dispatcher.faults.require_open("group")
    outer, outer_claims = open_group.calls, open_group.claims
    calls = [] if outer is None else outer
    first_own = len(calls)
    with ExitStack() as own_claims:
        claims = outer_claims or own_claims
        claims.enter_context(dispatcher.claim("group"))
        try:
            open_group.calls, open_group.claims = calls, claims
            with dispatcher.override(collector=lambda call: calls.append(dispatcher.admit(call))):
                yield
        except BaseException:
            del calls[first_own:]
            raise
        finally:
            open_group.calls, open_group.claims = outer, outer_claims
        if outer is None:
            _launch(calls)


class CallQueue:
    """A group that is no `with` block. Until it is closed, every `group` in this thread nests in it."""

    def __init__(self) -> None:
        self.calls: list[OpCall] = []
        self._outer, open_group.calls = open_group.calls, self.calls

    def close(self) -> None:
        if open_group.calls is self.calls:
            open_group.calls = self._outer

    def launch(self) -> None:
        """Close it, and launch its calls, or leave them to the group around it."""
        self.close()
        if open_group.calls is None:
            with Claim([call.backend for call in self.calls], "group"):
                _launch(self.calls)
        else:
            open_group.calls += self.calls


def _launch(calls: list[OpCall]) -> None:
    for launcher in dict.fromkeys(call.launcher for call in calls):
        launcher.faults.require_open("group")
    moves_blocks = any(has_blocks(call.work.steps) for call in calls)
    if moves_blocks:
        _check_blocks(calls)
    _check_overlap(calls)
    _check_own_sends(calls)
    _check_order([call for call in calls if call.backend.name == "nccl"])
    # Ranks may name the communicators in any order, but must wait for each other on them in one. With no control
    # channel a peer may be another program, which keeps the order that it was given.
    calls = sorted(calls, key=lambda call: call.backend.faults.identity.name if call.backend.faults.control else "")
    # NCCL first: it only enqueues, while the host backend waits for its peers.
    for name in ("nccl", "host"):
        if batch := [call for call in calls if call.backend.name == name]:
            work = [(call.backend, call.work) for call in batch]
            launch = batch[0].backend.launch_blocks if moves_blocks else batch[0].backend.launch_together
            launch_calls(batch, "group", functools.partial(launch, work))


def _check_blocks(calls: list[OpCall]) -> None:
    """Blocks go a piece at a time, so other calls could not be launched as one with them."""
    for call in calls:
        if not has_blocks(call.work.steps):
            raise ArgumentError(
                f"group: it has {call.op.name} beside send_blocks or recv_blocks, expected only those two; "
                "make that call before the group or after it"
            )
    steps = [step for call in calls for step in call.work.steps]
    written = [step.blocks for step in steps if step.blocks and step.name == "Recv"]
    read = [step.blocks for step in steps if step.blocks and step.name == "Send"]
    if overlap(written, read):
        raise ArgumentError("group: a recv_blocks writes a row that another call uses, expected separate rows")


def _check_overlap(calls: list[OpCall]) -> None:
    """The calls of a group run in no order, so none may touch what another writes. One pass over sorted ranges."""
    ranges = sorted((*each, index) for index, call in enumerate(calls) for each in call.ranges if each.end > each.start)
    still_open: list[tuple[int, bool, int]] = []
    for start, end, written, index in ranges:
        still_open = [entry for entry in still_open if entry[0] > start]
        for _, other_written, other in still_open:
            if other != index and (written or other_written):
                first, second = (f"call {i + 1} ({calls[i].op.name})" for i in sorted((other, index)))
                raise ArgumentError(f"group: {first} and {second} overlap where one writes, expected separate buffers")
        still_open.append((end, written, index))


def _check_own_sends(calls: list[OpCall]) -> None:
    """What a rank sends itself, it must receive in the same group, and in the same order."""
    sizes: dict[Backend, dict[str, list[int]]] = defaultdict(lambda: {"Send": [], "Recv": []})
    for call in calls:
        for step in call.work.steps:
            if step.name in ("Send", "Recv") and step.peer == call.backend.rank:
                sizes[call.backend][step.name].append(step.count)
    for own in sizes.values():
        if own["Send"] != own["Recv"]:
            raise ArgumentError(
                f"group: this rank receives {own['Recv']} bytes from itself, "
                f"expected {own['Send']} (what it sends itself)"
            )


def _check_order(calls: list[OpCall]) -> None:
    """Refuse a group that ranks could launch in different orders.

    Sends and receives are moved behind our own kernels, and with them any later all_to_all, gather or scatter of their
    communicator. A rank with no send or receive would launch that collective before the kernel, and deadlock.
    """
    kernels = [(index, call) for index, call in enumerate(calls) if has_own_kernel(call.work.steps)]
    messages: dict[Backend, str] = {}
    for index, call in enumerate(calls):
        if call.work.is_message:
            messages[call.backend] = call.op.name
        elif call.backend in messages and runs_as_sends(call.work.steps):
            for kernel_index, kernel in kernels:
                if kernel_index > index or kernel.backend is not call.backend:  # communicators run in any order
                    raise ArgumentError(
                        f"group: {call.op.name} after {messages[call.backend]} could deadlock with {kernel.op.name}, "
                        "which NCCL cannot group with them. Make that call outside the group."
                    )
