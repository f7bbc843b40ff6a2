"""The parts of one communicator."""

from .backends.base import Backend
from .lifecycle import FORKED
from .membership.member import Member
from .membership.view import View
from .ops.dispatch import Dispatcher
from .shutdown import Shutdown


class Core:
    """All that stands behind a `Communicator`. Making it from a connected backend ends the STARTING state.

    Without a control channel it has no `member`. Nor has it once `recover` or `grow` has handed that on.
    """

    def __init__(self, backend: Backend, member: Member | None = None, view: View | None = None) -> None:
        self.backend = backend
        self.faults = backend.faults
        self.dispatcher = Dispatcher(backend)
        self.shutdown = Shutdown(backend)
        self.member = member
        self.view = view
        self.address = member.address(view) if member and view else None
        self.generation = view.generation if view else 0
        self.faults.lifecycle.start()

    def leave_job(self, was_open: bool) -> None:
        """After closing: the other ranks need not wait for this one to call `recover`.

        A `recover` that is under way closes the communicator itself, and a second closing must not end that.
        """
        member = self.member
        if member and self.faults.lifecycle.state is not FORKED and (was_open or not member.in_use.locked()):
            member.close()
