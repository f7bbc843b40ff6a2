"""One thread at a time in a communicator. The calls of two would mix their bytes, or pair up differently on each rank.

A call on the fast path holds the communicator through `Activity.launching`, and anything longer through a `Claim`.
Neither takes a lock. Each tests both flags and then sets its own, with no call in between, so Python cannot switch
threads there. Python 3.10 can after a jump, so the flag is set where the test falls through, or in a `try` just
after it, before which it never switches.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from threading import get_ident

from ...errors import ArgumentError
from ..arrays.streams import current_streams
from ..backends.base import Backend
from ..fault.activity import Activity


class Claim:
    """A block in which other threads' calls on these communicators are refused. A thread's own claims nest."""

    __slots__ = ("_backends", "_op_name", "_taken")

    def __init__(self, backends: Iterable[Backend], op_name: str) -> None:
        self._backends = backends
        self._op_name = op_name
        self._taken: list[Activity] = []

    def __enter__(self) -> None:
        thread = get_ident()
        try:
            for backend in self._backends:
                activity = backend.faults.activity
                if activity.owner == thread:
                    continue
                if activity.capturer and activity.capturer != thread and not _works_for_a_capture(backend):
                    raise _refusal(backend, self._op_name, "is capturing")
                if not (activity.launching or activity.owner):
                    activity.owner = thread
                    self._taken.append(activity)
                else:
                    raise _refusal(backend, self._op_name)
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        for activity in self._taken:
            activity.owner = 0


@contextmanager
def capturing(activity: Activity) -> Iterator[None]:
    """Around `pl.capture`, which cannot keep a claim: autograd's thread must get in, though no other may."""
    try:
        activity.capturer = get_ident()
        yield
    finally:
        activity.capturer = 0


def require_claim(backend: Backend, op_name: str) -> None:
    """For a launch that finds the communicator in use: refuse it, unless that is by this thread's claim."""
    if backend.faults.activity.owner != get_ident():
        raise _refusal(backend, op_name)


def _works_for_a_capture(backend: Backend) -> bool:
    """Whether this thread's current stream is being captured, as that of autograd's thread is in a captured step."""
    return backend.streams is not None and any(map(backend.streams.capturing, current_streams(backend.device)))


def _refusal(backend: Backend, op_name: str, doing: str = "is in a call or a group() on") -> ArgumentError:
    backend.faults.require_open(op_name)  # an `on_failure` function gets the failure, wherever the program's thread is
    return ArgumentError(f"{op_name}: another thread {doing} this communicator, expected one thread at a time")
