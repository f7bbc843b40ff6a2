"""What the three `PyNcclCommunicator` classes have in common."""

import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

import torch
from torch.distributed import ReduceOp

from ..comm import Communicator, internal
from ..comm.arrays.device import HOST, choose_device, device_at, spell_device
from ..comm.options import OnFailure, checked_options
from ..errors import ArgumentError, DisabledError, Error
from ..nccl.abi import UNIQUE_ID_BYTES
from ..timing import DEFAULT_TIMEOUT
from .joining import Peers, join_by_id, join_on_the_host
from .library import NCCLLibrary, ncclComm_t, ncclUniqueId

SUM = ReduceOp.SUM  # each `all_reduce` spells it out, since looking an op up is a tenth of a call

Device = int | str | torch.device

_open_groups = threading.local()  # .stack: as in NCCL, a group belongs to a thread, and an end closes the innermost


class UnavailableError(DisabledError, RuntimeError):
    """A communicator that has nothing behind it was enabled or used."""


class Refusal:
    """Stands where a communicator would, so that no call has to ask whether there is one."""

    def __init__(self, reason: str) -> None:
        self.reason = reason

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        raise UnavailableError(f"the communicator is unavailable: {self.reason}")


class DropIn:
    """`timeout` and `on_failure` are ours, and mean what they do for a `Communicator`."""

    _library: type[NCCLLibrary]
    _born_enabled = False
    _core: Communicator
    unique_id: ncclUniqueId

    def __init__(
        self, group: Any, device: Device, library_path: str | None = None, *, timeout: float = DEFAULT_TIMEOUT,
        on_failure: OnFailure = "raise",
    ) -> None:  # fmt: skip
        self.group, peers = group, Peers(group)
        if self._prepare(peers.rank, peers.size, device, library_path, timeout, on_failure):
            self._start(self._join(peers))

    def _prepare(
        self, rank: int, size: int, device: Device, path: str | None, timeout: float, on_failure: OnFailure,
        *, must_load: bool = False,
    ) -> bool:  # fmt: skip
        """Leave it unavailable, and tell whether it should go on to join its peers."""
        self.rank, self.world_size = rank, size
        self._warned = size == 1
        path = path or os.environ.get(self._library.path_variable)
        self._options = checked_options(timeout, False, on_failure, True, False, {})._replace(library=path)
        self.device, on_the_host = torch.device(spell_device(device) or "cuda"), spell_device(device) == "cpu"
        self._refuse("it has one rank")
        if size == 1 or self._is_switched_off():
            return False
        if path or not on_the_host:
            try:
                self.nccl = self._library(path)
            except Error as error:
                if must_load:
                    raise UnavailableError(str(error)) from None
                self._refuse(str(error))
                warnings.warn(f"PyNcclCommunicator is unavailable: {error}", RuntimeWarning, stacklevel=3)
                return False
            self.nccl_version = self.nccl.ncclGetRawVersion()
        self._index = choose_device(self.device, preferred=rank, keep_current=True)
        self.device = torch.device(device_at(self._index))
        self._options = self._options._replace(config=self._config())
        return True

    def _is_switched_off(self) -> bool:
        return False

    def _config(self) -> dict[str, int | str]:
        return {}

    def _join(self, peers: Peers) -> Communicator:
        if self._index == HOST:
            return join_on_the_host(peers, self._options)
        uid = peers.share(bytes(UNIQUE_ID_BYTES if peers.rank else self.nccl.ncclGetUniqueId()), self._options.timeout)
        vars(self).setdefault("unique_id", self.nccl.unique_id_from_bytes(uid))  # that of the first communicator
        return join_by_id(uid, peers.rank, peers.size, self._index, self._options)

    def _start(self, core: Communicator) -> None:
        self._core, self.available, self.disabled = core, True, not self._born_enabled
        if nccl := internal.nccl_info(core):
            self.comm = ncclComm_t(nccl.comm.value)

    def _refuse(self, reason: str) -> None:
        self._core, self.available, self.disabled = Refusal(reason), False, True  # type: ignore[assignment]

    def _skip(self, call: str) -> None:
        """A disabled call does nothing, as in the originals. That is a wrong result unless the caller expects it."""
        if not self._warned:
            self._warned = True
            why = f"unavailable ({self._core.reason})" if isinstance(self._core, Refusal) else "disabled"
            message = f"{call} did nothing: the communicator of {self.world_size} ranks is {why}. This is said once."
            warnings.warn(message, RuntimeWarning, stacklevel=3)

    @contextmanager
    def _enabled(self, enable: bool | None) -> Iterator[None]:
        if enable and isinstance(self._core, Refusal):
            raise UnavailableError(f"change_state: cannot enable an unavailable communicator: {self._core.reason}")
        before, self.disabled = self.disabled, not (self.available if enable is None else enable)
        try:
            yield
        finally:
            self.disabled = before

    def __repr__(self) -> str:
        state = "unavailable" if not self.available else "disabled" if self.disabled else "enabled"
        return f"<{type(self).__module__}.PyNcclCommunicator rank {self.rank} of {self.world_size}, {state}>"


class LaterDropIn(DropIn):
    """What vLLM's and SGLang's classes have beyond Aphrodite's, and alike."""

    def _cores(self) -> list[Communicator]:
        return [] if isinstance(self._core, Refusal) else [self._core]

    def _group(self) -> ExitStack:
        with ExitStack() as stack:
            for core in self._cores():
                stack.enter_context(core.group())
            return stack.pop_all()

    def group_start(self) -> None:
        vars(_open_groups).setdefault("stack", []).append(self._group())

    def group_end(self) -> None:
        if not (stack := getattr(_open_groups, "stack", None)):
            raise ArgumentError("group_end: this thread has no group open, expected group_start first")
        stack.pop().close()

    def _in_equal_parts(self, x: torch.Tensor) -> torch.Tensor:
        """The originals cut a tensor by its elements, whatever its rows."""
        uneven = isinstance(x, torch.Tensor) and x.ndim > 1 and len(x) % self.world_size and x.is_contiguous()
        return x.view(-1) if uneven else x

    # A window is in the caller's own memory, and is often made in a capture. `Communicator.register` allows neither.

    def register_comm_window(self, tensor: torch.Tensor) -> object:
        address, nbytes = internal.memory_range(self._core, "tensor", tensor)
        return internal.register_window(self._core, "register_comm_window", tensor, address, nbytes)

    def register_comm_window_raw(self, ptr: int, size: int) -> object:
        return internal.register_window(self._core, "register_comm_window", None, ptr, size)

    def deregister_comm_window(self, window: object) -> None:
        internal.deregister_window(self._core, "deregister_comm_window", window)
