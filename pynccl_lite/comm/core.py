"""The parts of one communicator."""

from .backends.base import Backend
from .ops.dispatch import Dispatcher
from .shutdown import Shutdown


class Core:
    """All that stands behind a `Communicator`. Making it from a connected backend ends the STARTING state."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.faults = backend.faults
        self.dispatcher = Dispatcher(backend)
        self.shutdown = Shutdown(backend)
        self.faults.lifecycle.start()
