"""`group_start` and `group_end`. As in NCCL, a group is a thread's, and takes the calls of every drop-in.

The engines put no try/finally around the two. If an error left the group open, all later calls would queue in it and
never run. So an error ends the group.
"""

import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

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
    """The calling thread's group. Groups nest, and the end of the outermost launches their calls."""

    def __init__(self) -> None:
        self.queue: internal.CallQueue | None = None  # while it is open, and after an error until the next call
        self._depth = 0
        self._owed_ends = 0  # the depth at which an error ended it. A caller may still unwind that.
        self._dropped = 0  # calls that it had queued by then

    def start(self) -> None:
        if not self._depth:
            self._drop_queue()
            self.queue = internal.CallQueue()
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
        if self._depth and self.queue is not None:
            self.queue.close()
            self._owed_ends, self._depth, self._dropped = self._depth, 0, 0

    @contextmanager
    def around_call(self, communicators: Iterable[Communicator]) -> Iterator[None]:
        """Queue the block's calls on these communicators, if the group is open."""
        if not self._depth:
            self._drop_queue()
            yield
            return
        try:
            with grouped(communicators):
                yield
        except BaseException:
            self.interrupt()
            raise

    def _launch_queue(self) -> None:
        queue, self.queue = self.queue, None
        assert queue is not None
        queue.launch()

    def _drop_queue(self) -> None:
        if self.queue is not None:
            self._dropped = len(self.queue.calls)
            self.queue = None


thread_group = ThreadGroup()
