"""Checking that all data-parallel ranks gather, reduce and step alike.

Units are often of one size, so NCCL would silently mix up those of ranks that took different paths.
"""

import zlib

import torch

from ...comm import Communicator, internal
from ...errors import CollectiveTimeoutError, MismatchError
from ..ops import ordered_stream

_OUT_OF_STEP = (
    "the ranks ran different units, got gradients for different ones, or did not all step the optimizer "
    "or call load_state_dict. "
    "To skip units at stages 0 and 1, pass find_unused=True; "
    "at 2 and 3, also choose units= so that every rank runs each, in one order"
)

# Most programs that differ do so from the start. Their calls may never finish, so these passes ask rank 0 and not NCCL.
_PASSES_COMPARED_AT_ONCE = 2


def is_capturing(comm: Communicator) -> bool:
    """Whether the current stream is being captured, so that nothing may wait for it."""
    return comm.engine == "nccl" and torch.cuda.is_current_stream_capturing()


def explained(error: BaseException) -> BaseException:
    """For an error from a sharded model's collective. Calls that never finish because they differ are a mismatch."""
    if isinstance(error, MismatchError) or (isinstance(error, CollectiveTimeoutError) and "first differ" in str(error)):
        return MismatchError(f"{error}\nProbably {_OUT_OF_STEP}", error.ranks)
    return error


def _require_same(comm: Communicator, checksum: int) -> None:
    try:
        is_same = internal.compare_without_waiting(comm, "compare_units_and_loads", str(checksum))
    except (MismatchError, CollectiveTimeoutError) as error:
        raise explained(error) from None
    if not is_same:
        comm.abort()  # its calls may be waiting for ones that will never come
        raise MismatchError(_OUT_OF_STEP)


class OpLog:
    """What this rank has done since the ranks last compared.

    On a GPU they gather their checksums behind the pass's other calls, and read them one pass later, or before any
    weight is handed out. So no step waits for another rank's host.

    Attributes:
        has_new_load: Whether `load_state_dict` has run on this rank since the last comparison.
    """

    def __init__(self, comm: Communicator) -> None:
        self.entries: list[str] = []
        self.has_new_load = False
        self._checksum = 0  # of the entries that `compare_shards` has taken off the list, and `compare` has yet to see
        self._comm = comm
        self._on_gpu = comm.engine == "nccl"
        self._comparisons = 0
        self._is_unread = False  # whether `_checksums` is yet to be found equal
        if self._on_gpu:
            self._checksums = torch.empty(comm.world_size, dtype=torch.int64, device="cpu", pin_memory=True)
            self._arrived = torch.cuda.Event()

    def clear(self) -> None:
        self.entries = []
        self.has_new_load = False
        self._checksum = 0

    def _sum_up(self) -> int:
        self._checksum = zlib.crc32("".join(self.entries).encode(), self._checksum)
        self.entries = []
        return self._checksum

    def compare(self, *, at_once: bool = False) -> None:
        """On all ranks: compare the logs, or start to, and begin a new one."""
        checksum = self._sum_up()
        self.clear()
        comm = self._comm
        if comm.world_size == 1 or is_capturing(comm):
            return
        if not at_once:
            self._comparisons += 1
        if self._on_gpu and not at_once and self._comparisons > _PASSES_COMPARED_AT_ONCE:
            self.require_in_step()
            own = torch.full((1,), checksum, dtype=torch.int64, device=comm.device)
            self._checksums.copy_(comm.all_gather(own, stream=ordered_stream(comm)), non_blocking=True)
            self._arrived.record()
            self._is_unread = True
        else:
            _require_same(comm, checksum)

    def compare_shards(self, comm: Communicator | None) -> None:
        """Compare the logs so far among the ranks of one replica, which may gather alone. It waits for those ranks."""
        if comm and comm.world_size > 1 and not is_capturing(comm):
            self.has_new_load = False
            _require_same(comm, self._sum_up())

    def require_in_step(self) -> None:
        """Wait for the last comparison, and if the logs differed raise a MismatchError, now and at every later call.

        It makes no collective, so one rank may call it alone.
        """
        if not self._is_unread:
            return
        self._arrived.synchronize()  # the watchdog ends this wait if a rank never comes
        if self._comm.failure:  # the checksums may then be garbage
            raise explained(self._comm.failure)
        checksums = self._checksums.tolist()
        differing = [rank for rank, checksum in enumerate(checksums) if checksum != checksums[0]]
        if differing:
            raise MismatchError(_OUT_OF_STEP, differing)
        self._is_unread = False
