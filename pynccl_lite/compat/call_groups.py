"""`group_start` and `group_end`. As in NCCL, a group is a thread's, and takes the calls of every drop-in.

The engines put no try/finally around the two. If an error left the group open, all later calls would queue in it and
never run. So an error ends the group.
"""

import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Any

from ..comm import Communicator, internal
from ..errors import ArgumentError


@contextmanager
def grouped(communicators: Iterable[Communicator]) -> Iterator[None]:
    """`group()` on each of them."""
    with ExitStack() as stack:
        for communicator in communicators:
            stack.enter_context(communicator.group())
        yield


class ThreadGroup(threading.local):
    """The calling thread's group. Groups nest, and the end of the outermost launches their calls.

    The communicators are in a `group()` only during a drop-in's call, so nothing can leave one of them in it.
    """

    def __init__(self) -> None:
        self.queue: list[Any] | None = None  # its calls: while it is open, and after an error until the next call
        self._members: set[Communicator] = set()  # those of the drop-ins that have started it or called in it
        self._depth = 0
        self._owed_ends = 0  # the depth at which an error ended it. A caller may still unwind that.
        self._dropped = 0  # calls that it had queued by then

    def start(self, communicators: Iterable[Communicator]) -> None:
        if not self._depth:
            self._drop_queue()
            self.queue = []
        self._members.update(communicators)
        self._depth += 1

    def end(self) -> None:
        if self._depth:
            self._depth -= 1
            if not self._depth:
                self._launch_queue()
            return
        if not self._owed_ends:
            raise ArgumentError("group_end: this thread has no group open, expected group_start first")
        self._owed_ends -= 1
        if self._owed_ends:
            return
        if self.queue is not None:  # no call has overtaken its calls
            self._launch_queue()
        elif self._dropped:
            raise ArgumentError(
                f"group_end: an error ended the group, and the calls queued before it ({self._dropped}) were not made"
            )

    def interrupt(self) -> None:
        """End an open group early. Its calls are made only if `end` comes before any other call."""
        if self._depth:
            self._owed_ends, self._depth, self._dropped = self._depth, 0, 0
            self._members.clear()

    def leave(self, communicators: Iterable[Communicator]) -> None:
        """These are about to be freed. That interrupts the group if they have a part in it."""
        if not self._members.isdisjoint(communicators):
            self.interrupt()

    def require_none(self, op_name: str) -> None:
        """For a call that must not overtake queued ones."""
        if self._depth:
            self.interrupt()
            raise ArgumentError(f"{op_name}: this thread has a group open, expected group_end first")
        self._drop_queue()

    @contextmanager
    def ended_by_errors(self) -> Iterator[None]:
        """Around a call that is made at once, even in a group."""
        try:
            yield
        except BaseException:
            self.interrupt()
            raise

    @contextmanager
    def around_call(self, communicators: Sequence[Communicator]) -> Iterator[None]:
        """Queue the block's calls on these communicators, if the group is open. After an error, queue none of them."""
        if not self._depth or self.queue is None:
            self._drop_queue()
            yield
            return
        self._members.update(communicators)
        queue, first_own = self.queue, len(self.queue)
        try:
            with closing(internal.CallQueue()) as own, grouped(communicators):
                yield
        except BaseException:
            del queue[first_own:]  # one drop-in's call may consist of others
            self.interrupt()
            raise
        queue += own.calls

    def _launch_queue(self) -> None:
        calls, self.queue = self.queue or [], None
        self._members.clear()
        launched = internal.CallQueue()
        launched.calls += calls
        launched.launch()

    def _drop_queue(self) -> None:
        if self.queue is not None:
            self._dropped = len(self.queue)
            self.queue = None


thread_group = ThreadGroup()
