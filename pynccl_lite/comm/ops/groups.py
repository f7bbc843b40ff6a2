"""Several calls as one launch.

NCCL cannot cancel an open group, so calls queue here and reach it only when the block has ended well.
"""

import functools
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from ...errors import ArgumentError
from ..backends.base import Work
from .calls import Call, in_group, open_group
from .dispatch import Dispatcher
from .launch import launch_calls


@contextmanager
def group(dispatcher: Dispatcher) -> Iterator[None]:
    dispatcher.require_open("group")
    outer: list[Call] | None = open_group.calls if in_group() else None
    calls = open_group.calls = [] if outer is None else outer
    start, thread = len(calls), threading.get_ident()

    def enqueue(call: Call) -> None:
        if threading.get_ident() != thread:
            raise ArgumentError(f"{call.route.name}: another thread has a group open on this communicator")
        calls.append(dispatcher.admit(call))

    before = dispatcher.set(sink=enqueue)
    try:
        yield
    except BaseException:
        del calls[start:]
        raise
    finally:
        dispatcher.set(**before)
        open_group.calls = outer
    if outer is None:
        _launch(calls)


def _launch(calls: list[Call]) -> None:
    dispatchers: list[Dispatcher] = list(dict.fromkeys(call.dispatcher for call in calls))
    for dispatcher in dispatchers:
        dispatcher.require_open("group")
    _check_overlap(calls)
    _check_own_sends(calls)
    # NCCL first: it only enqueues, while the host engine waits for its peers.
    for name in ("nccl", "host"):
        if batch := [call for call in calls if call.work.engine.name == name]:
            launch_calls(batch, "group", functools.partial(_together, [call.work for call in batch]))


def _together(batch: list[Work]) -> None:
    if code := batch[0].engine.launch_together(batch):
        for engine in dict.fromkeys(work.engine for work in batch):
            engine.settle(code, "group")


def _check_overlap(calls: list[Call]) -> None:
    """The calls of a group run in no order, so none may touch what another writes."""
    spans = sorted((*span, index) for index, call in enumerate(calls) for span in call.spans if span[1] > span[0])
    unfinished: list[tuple[int, bool, int]] = []
    for start, end, writes, index in spans:
        unfinished = [entry for entry in unfinished if entry[0] > start]
        for _, other_writes, other in unfinished:
            if other != index and (writes or other_writes):
                first, second = (f"call {i + 1} ({calls[i].route.name})" for i in sorted((other, index)))
                raise ArgumentError(f"group: {first} and {second} overlap where one writes, expected separate buffers")
        unfinished.append((end, writes, index))


def _check_own_sends(calls: list[Call]) -> None:
    sizes: dict[Dispatcher, dict[str, list[int]]] = defaultdict(lambda: {"Send": [], "Recv": []})
    for call in calls:
        for step in call.work.steps:
            if step.name in ("Send", "Recv") and step.peer == call.work.engine.rank:
                sizes[call.dispatcher][step.name].append(step.count)
    for own in sizes.values():
        if own["Send"] != own["Recv"]:
            raise ArgumentError(
                f"group: this rank receives {own['Recv']} bytes from itself, "
                f"expected {own['Send']} (what it sends itself)"
            )
