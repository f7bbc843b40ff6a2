"""What the three `PyNcclCommunicator` classes have in common. "The originals" are the classes that they imitate."""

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
from .bootstrap import BootstrapGroup, join_by_id, join_on_the_host
from .c_types import ncclComm_t, ncclUniqueId
from .library import NCCLLibrary

# Each `all_reduce` turns this into "sum" itself, because looking up a ReduceOp costs a tenth of a call.
SUM = ReduceOp.SUM

Device = int | str | torch.device


class _OpenGroups(threading.local):
    """One thread's open groups, innermost last. As in NCCL, `group_end` closes the innermost, whoever opened it."""

    def __init__(self) -> None:
        self.stack: list[ExitStack] = []


_open_groups = _OpenGroups()


class UnavailableError(DisabledError, RuntimeError):
    """A drop-in that has no communicator behind it was enabled or used."""


class UnavailableCommunicator:
    """Takes the place of a missing communicator and raises on any use, so that data calls need no test for one.

    Args:
        reason: Why there is no communicator, for the message.
    """

    def __init__(self, reason: str) -> None:
        self.reason = reason

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        raise UnavailableError(f"the communicator is unavailable: {self.reason}")


class DropIn:
    """The base of each `PyNcclCommunicator`: joining the other ranks, and being available, disabled or enabled.

    Attributes:
        available: Whether there is a communicator behind it.
        disabled: Whether data calls do nothing. Callers may assign to it.
        communicator: What makes the calls, or an `UnavailableCommunicator`. It is for this package alone.
    """

    _library_class: type[NCCLLibrary]
    _starts_enabled = False
    communicator: Communicator
    unique_id: ncclUniqueId

    def __init__(
        self, group: Any, device: Device, library_path: str | None = None, *, timeout: float = DEFAULT_TIMEOUT,
        on_failure: OnFailure = "raise",
    ) -> None:  # fmt: skip
        """Join the group's other ranks. With one rank, or a libnccl that does not load, it is left unavailable.

        Args:
            group: A torch group that is not NCCL's, None for the default one, or any object with `rank`,
                `world_size` and `broadcast_obj`.
            device: This rank's GPU, or "cpu" for the host engine.
            library_path: The libnccl to load. By default, the one that the project's own variable names.
            timeout: Seconds that joining, or a call, may take. The originals lack this keyword and the next.
            on_failure: "raise", "exit" or a function of the error, as for a `Communicator`.

        Raises:
            ArgumentError: The group cannot carry an id, or the device or an option is wrong.
            CollectiveTimeoutError: Some rank did not join in time.
            MismatchError: Some ranks are on the CPU, and others on a GPU.
        """
        self.group = group
        peers = BootstrapGroup(group)
        if self._set_up(peers.rank, peers.world_size, device, library_path, timeout, on_failure):
            self._set_available(self._join(peers))

    def _set_up(
        self, rank: int, world_size: int, device: Device, library_path: str | None, timeout: float,
        on_failure: OnFailure, *, must_load: bool = False,
    ) -> bool:  # fmt: skip
        """Do all that needs no other rank, and tell whether to go on and join them. Until then it is unavailable."""
        self.rank = rank
        self.world_size = world_size
        self._should_warn = world_size > 1  # with one rank, doing nothing is the right result
        library_path = library_path or os.environ.get(self._library_class.path_variable)
        options = checked_options(timeout, check=False, on_failure=on_failure, watch=True, nvtx=False, config={})
        device_name = spell_device(device) or "cuda"
        self.device = torch.device(device_name)
        self._set_unavailable("it has one rank")
        if world_size == 1:
            return False
        if reason := self._switched_off_reason():
            self._set_unavailable(reason)
            return False
        if library_path or device_name != "cpu":
            try:
                self.nccl = self._library_class(library_path)
            except Error as error:
                if must_load:
                    raise UnavailableError(str(error)) from None
                self._set_unavailable(str(error))
                warnings.warn(f"PyNcclCommunicator is unavailable: {error}", RuntimeWarning, stacklevel=3)
                return False
            self.nccl_version = self.nccl.ncclGetRawVersion()
        self._device_index = choose_device(self.device, preferred=rank, keep_current=True)
        self.device = torch.device(device_at(self._device_index))
        self._options = options._replace(library=library_path, config=self._nccl_config())
        return True

    def _switched_off_reason(self) -> str | None:
        """For a subclass: why the user does not want a communicator, if so."""
        return None

    def _nccl_config(self) -> dict[str, int | str]:
        """For a subclass: the fields of ncclConfig_t to set."""
        return {}

    def _join(self, peers: BootstrapGroup) -> Communicator:
        if self._device_index == HOST:
            return join_on_the_host(peers, self._options)
        uid = bytes(self.nccl.ncclGetUniqueId()) if peers.rank == 0 else bytes(UNIQUE_ID_BYTES)
        uid = peers.broadcast_id(uid, self._options.timeout)
        unique_id = self.nccl.unique_id_from_bytes(uid)
        if not hasattr(self, "unique_id"):  # vLLM's `bind_stream` joins again, and the attribute keeps the first id
            self.unique_id = unique_id
        return join_by_id(uid, peers.rank, peers.world_size, self._device_index, self._options)

    def _set_available(self, communicator: Communicator) -> None:
        self.communicator = communicator
        self.available = True
        self.disabled = not self._starts_enabled
        if nccl := internal.nccl_info(communicator):
            self.comm = ncclComm_t(nccl.comm.value)

    def _set_unavailable(self, reason: str) -> None:
        self.communicator = UnavailableCommunicator(reason)  # type: ignore[assignment]
        self.available = False
        self.disabled = True

    def _warn_skipped(self, op_name: str) -> None:
        """A disabled call does nothing, as in the originals. That is a wrong result unless the caller expects it."""
        if self._should_warn:
            self._should_warn = False
            state = (
                f"unavailable ({self.communicator.reason})"
                if isinstance(self.communicator, UnavailableCommunicator)
                else "disabled"
            )
            warnings.warn(
                f"{op_name} did nothing: the communicator of {self.world_size} ranks is {state}. This is said once.",
                RuntimeWarning,
                stacklevel=3,
            )

    @contextmanager
    def _change_enabled(self, enable: bool | None) -> Iterator[None]:
        """Enable or disable it for a block. None enables it if it is available."""
        if enable and isinstance(self.communicator, UnavailableCommunicator):
            raise UnavailableError(
                f"change_state: cannot enable an unavailable communicator: {self.communicator.reason}"
            )
        if enable is None:
            enable = self.available
        was_disabled = self.disabled
        self.disabled = not enable
        try:
            yield
        finally:
            self.disabled = was_disabled

    def __repr__(self) -> str:
        state = "disabled" if self.disabled else "enabled"
        if not self.available:
            state = "unavailable"
        return f"<{type(self).__module__}.PyNcclCommunicator rank {self.rank} of {self.world_size}, {state}>"


class ExtendedDropIn(DropIn):
    """The base of vLLM's and SGLang's classes, which both have groups and windows. Aphrodite's has neither."""

    def _communicators(self) -> list[Communicator]:
        """Every communicator behind it."""
        return [] if isinstance(self.communicator, UnavailableCommunicator) else [self.communicator]

    def _open_group(self) -> ExitStack:
        """Open a group on each of them. Closing the result launches the calls."""
        with ExitStack() as stack:
            for communicator in self._communicators():
                stack.enter_context(communicator.group())
            return stack.pop_all()

    def group_start(self) -> None:
        """Queue this communicator's calls until `group_end`. Unlike NCCL's group, it covers no other communicator."""
        _open_groups.stack.append(self._open_group())

    def group_end(self) -> None:
        """Close this thread's innermost group, on whichever communicator it was opened, and launch its calls.

        Raises:
            ArgumentError: This thread has no group open.
        """
        if not _open_groups.stack:
            raise ArgumentError("group_end: this thread has no group open, expected group_start first")
        _open_groups.stack.pop().close()

    def _flatten_if_uneven(self, x: torch.Tensor) -> torch.Tensor:
        """The originals split a tensor by elements and we by rows, so flatten one whose rows do not split evenly."""
        if isinstance(x, torch.Tensor) and x.ndim > 1 and len(x) % self.world_size != 0 and x.is_contiguous():
            return x.view(-1)
        return x

    # A window is in the caller's own memory, and is often made in a capture. `Communicator.register` allows neither.

    def register_comm_window(self, tensor: torch.Tensor) -> object:
        """Register a tensor's memory as a symmetric window. Every rank calls it.

        Args:
            tensor: On this rank's GPU. It is kept alive until the window is deregistered.

        Returns:
            The window, for `deregister_comm_window`.

        Raises:
            ArgumentError: The tensor is strided or on another device, or NCCL is older than 2.27.3.
            DisabledError: The communicator is unavailable.
        """
        address, nbytes = internal.memory_range(self.communicator, "tensor", tensor)
        return internal.register_window(self.communicator, "register_comm_window", tensor, address, nbytes)

    def register_comm_window_raw(self, ptr: int, size: int) -> object:
        """Register GPU memory as a symmetric window. Every rank calls it.

        Args:
            ptr: The memory's address. The caller keeps it allocated.
            size: Its length in bytes.

        Returns:
            The window, for `deregister_comm_window`.

        Raises:
            ArgumentError: NCCL is older than 2.27.3.
            DisabledError: The communicator is unavailable.
        """
        return internal.register_window(self.communicator, "register_comm_window", None, ptr, size)

    def deregister_comm_window(self, window: object) -> None:
        """Wait for the enqueued calls, and then free a window.

        Args:
            window: What `register_comm_window` or `register_comm_window_raw` returned.

        Raises:
            ArgumentError: It is not a window of this communicator.
            DisabledError: The communicator is unavailable.
        """
        internal.deregister_window(self.communicator, "deregister_comm_window", window)
