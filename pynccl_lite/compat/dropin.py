"""What the three `PyNcclCommunicator` classes have in common. "The originals" are the classes that they imitate."""

import ctypes
import functools
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Concatenate, NoReturn, ParamSpec, TypeVar

import torch
from torch.distributed import ReduceOp

from ..comm import Communicator, internal
from ..comm.arrays.device import HOST, choose_device, device_at, spell_device
from ..comm.options import OnFailure, checked_options
from ..errors import DisabledError, Error, RankError
from ..nccl.abi import UNIQUE_ID_BYTES
from ..timing import DEFAULT_TIMEOUT
from .bootstrap import BootstrapGroup, join_by_id, join_on_the_host
from .c_types import ncclComm_t, ncclUniqueId
from .call_groups import thread_group
from .library import NCCLLibrary
from .tensors import in_memory_order
from .variables import on_failure_variable, seconds_variable

# Each `all_reduce` turns this into "sum" itself, because looking up a ReduceOp costs a tenth of a call.
SUM = ReduceOp.SUM

Device = int | str | torch.device

Self = TypeVar("Self", bound="DropIn")
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_DESTROY_SECONDS = 5.0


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


def data_call(
    method: Callable[Concatenate[Self, Arguments], Result],
) -> Callable[Concatenate[Self, Arguments], Result | None]:
    """Make a method do nothing while its drop-in is disabled, and join the thread's group if one is open."""

    @functools.wraps(method)
    def call(self: Self, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result | None:
        if self.disabled:
            self._warn_skipped(method.__name__)
            return None
        if thread_group.queue is None:
            return method(self, *args, **kwargs)
        with thread_group.around_call(self._communicators):
            return method(self, *args, **kwargs)

    return call


def _destroy(communicators: list[Communicator]) -> None:
    """A failure on the way is logged, and not raised."""
    thread_group.leave(communicators)
    for communicator in communicators:
        with suppress(Error):
            communicator.synchronize(_DESTROY_SECONDS)
        if internal.is_running(communicator):  # close() waits for peers that have not made their side of a call
            internal.set_timeout(communicator, _DESTROY_SECONDS)
        with suppress(RankError):
            communicator.close()


def _abort(communicators: list[Communicator]) -> None:
    thread_group.leave(communicators)
    for communicator in communicators:
        communicator.abort()


class DropIn:
    """The base of each `PyNcclCommunicator`: joining the other ranks, and being available, disabled or enabled.

    Attributes:
        available: Whether there is a communicator behind it.
        disabled: Whether data calls do nothing. Callers may assign to it.
        communicator: What makes the calls, or an `UnavailableCommunicator`. It is for this package alone.
    """

    _library_class: type[NCCLLibrary]
    _starts_enabled = False
    _default_timeout = DEFAULT_TIMEOUT
    _default_on_failure: OnFailure = "raise"
    communicator: Communicator
    unique_id: ncclUniqueId

    def __init__(
        self, group: Any, device: Device, library_path: str | None = None, *, timeout: float | None = None,
        on_failure: OnFailure | None = None,
    ) -> None:  # fmt: skip
        """Join the group's other ranks. With one rank, or a libnccl that does not load, it is left unavailable.

        Args:
            group: A torch group that is not NCCL's, None for the default one, or any object with `rank`,
                `world_size` and `broadcast_obj`.
            device: This rank's GPU, or "cpu" for the host engine.
            library_path: The libnccl to load. By default, the one that the project's own variable names.
            timeout: Seconds that joining, or a call, may take. None is $PYNCCL_LITE_TIMEOUT, or else 600.
                The originals lack this keyword and the next.
            on_failure: As for a `Communicator`. None is $PYNCCL_LITE_ON_FAILURE, or else "raise".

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
        self, rank: int, world_size: int, device: Device, library_path: str | None, timeout: float | None,
        on_failure: OnFailure | None, *, must_load: bool = False,
    ) -> bool:  # fmt: skip
        """Do all that needs no other rank, and tell whether to go on and join them. Until then it is unavailable."""
        self.rank = rank
        self.world_size = world_size
        self._should_warn = world_size > 1  # with one rank, doing nothing is the right result
        library_path = library_path or os.environ.get(self._library_class.path_variable)
        self._communicators: list[Communicator] = []  # all that it has joined, `communicator` first
        if timeout is None:
            timeout = seconds_variable("PYNCCL_LITE_TIMEOUT", self._default_timeout)
        if on_failure is None:
            on_failure = on_failure_variable(self._default_on_failure)
        options = checked_options(timeout, check=False, on_failure=on_failure, watch=True, nvtx=False, config={})
        device_name = spell_device(device) or "cuda"
        self.device = torch.device(device_name)
        self._set_unavailable("it has one rank")
        if world_size == 1:
            return False
        if reason := self._switched_off_reason():
            self._set_unavailable(reason)
            return False
        try:
            self.nccl = self._library_class(library_path)
            self.nccl_version = self.nccl.ncclGetRawVersion()
        except Error as error:
            if must_load:
                raise UnavailableError(str(error)) from None
            if library_path or device_name != "cpu":
                self._set_unavailable(str(error))
                warnings.warn(f"PyNcclCommunicator is unavailable: {error}", RuntimeWarning, stacklevel=3)
                return False
            self.nccl, self.nccl_version = None, 0  # type: ignore[assignment]  # the host engine needs none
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
            communicator, uid = join_on_the_host(peers, self._options)
        else:
            uid = bytes(self.nccl.ncclGetUniqueId()) if peers.rank == 0 else bytes(UNIQUE_ID_BYTES)
            uid = peers.broadcast_id(uid, self._options.timeout)
            communicator = join_by_id(uid, peers.rank, peers.world_size, self._device_index, self._options, peers)
        return self._add(communicator, uid)

    def _add(self, communicator: Communicator, uid: bytes) -> Communicator:
        """Take a communicator that has just joined, and return it."""
        if not self._communicators:  # vLLM's `bind_stream` joins again, and the attribute keeps the first id
            self.unique_id = ncclUniqueId.from_buffer_copy(uid)
        self._communicators.append(communicator)
        return communicator

    def _set_available(self, communicator: Communicator) -> None:
        self.communicator = communicator
        self.available = True
        self.disabled = not self._starts_enabled
        if nccl := internal.nccl_info(communicator):
            self.comm = ncclComm_t(nccl.comm.value)
        else:  # SGLang tells communicators apart by this address
            self.comm = ctypes.cast(ctypes.create_string_buffer(64), ncclComm_t)
        if self.nccl:
            self._intercept("ncclCommDestroy", _destroy)
            self._intercept("ncclCommAbort", _abort)

    def _intercept(self, name: str, end: Callable[[list[Communicator]], None]) -> None:
        """SGLang frees `comm` through `nccl`. Our threads still use it, so that has to be done our way."""
        function, own, communicators = getattr(self.nccl, name), self.comm, self._communicators

        def free(comm: Any) -> None:
            if getattr(comm, "value", comm) == own.value:
                end(communicators)
            else:
                function(comm)

        setattr(self.nccl, name, free)

    def _set_unavailable(self, reason: str) -> None:
        self.communicator = UnavailableCommunicator(reason)  # type: ignore[assignment]
        self.available = False
        self.disabled = True

    def _why_unavailable(self) -> str | None:
        return self.communicator.reason if isinstance(self.communicator, UnavailableCommunicator) else None

    def _warn_skipped(self, op_name: str) -> None:
        """A disabled call does nothing, as in the originals. That is a wrong result unless the caller expects it."""
        if self._should_warn:
            self._should_warn = False
            reason = self._why_unavailable()
            state = f"unavailable ({reason})" if reason else "disabled"
            warnings.warn(
                f"{op_name} did nothing: the communicator of {self.world_size} ranks is {state}. This is said once.",
                RuntimeWarning,
                stacklevel=3,
            )

    @contextmanager
    def _change_enabled(self, enable: bool | None) -> Iterator[None]:
        """Enable or disable it for a block. None enables it if it is available."""
        if enable and (reason := self._why_unavailable()):
            thread_group.interrupt()
            raise UnavailableError(f"change_state: cannot enable an unavailable communicator: {reason}")
        if enable is None:
            enable = self.available
        was_disabled = self.disabled
        self.disabled = not enable
        try:
            yield
        finally:
            self.disabled = was_disabled

    # What the originals lack. Each works as on a `Communicator`, and also while the drop-in is disabled.

    @property
    def failure(self) -> BaseException | None:
        """None, or the error that the communicator failed with. Any thread may read it, and it never waits."""
        return next((each.failure for each in self._communicators if each.failure is not None), None)

    def synchronize(self, timeout: float | None = None) -> None:
        """Wait for the enqueued calls and the current stream. Once it has returned, their results can be trusted.

        Args:
            timeout: Seconds to wait. Without it, each call has the communicator's timeout.

        Raises:
            ArgumentError: This is inside a group or a capture.
            CollectiveTimeoutError: They did not finish in time.
        """
        thread_group.require_none("synchronize")
        for communicator in self._communicators:
            communicator.synchronize(timeout)

    def abort(self) -> None:
        """Free the communicator without waiting, from any thread. It fails on the other ranks. Later calls raise."""
        _abort(self._communicators)

    def history(self) -> list[dict[str, Any]]:
        """Tell what this rank has called. It also works after a failure, and after the end.

        Returns:
            The last 2,000 calls, oldest first, with the keys that docs/failures.md lists.
        """
        return self._on_record().history() if self._communicators else []

    def save_history(self, folder: str | os.PathLike[str] | None = None) -> Path:
        """Write the history and the failure to a new JSON file, which `pynccl-lite explain` reads.

        Args:
            folder: Where to. None is $PYNCCL_LITE_RECORD_DIR, or else the temporary folder.

        Returns:
            The file's path.

        Raises:
            DisabledError: It was never available.
            Error: The file cannot be written.
        """
        return self._on_record().save_history(folder)

    def _on_record(self) -> Communicator:
        """vLLM's bound streams have a communicator each. One that has failed matters most, and else the first."""
        failed = [each for each in self._communicators if each.failure is not None]
        return (failed or self._communicators or [self.communicator])[0]

    def __repr__(self) -> str:
        state = "disabled" if self.disabled else "enabled"
        if not self.available:
            state = "unavailable"
        return f"<{type(self).__module__}.PyNcclCommunicator rank {self.rank} of {self.world_size}, {state}>"


class ExtendedDropIn(DropIn):
    """The base of vLLM's and SGLang's classes, which both have groups and windows. Aphrodite's has neither."""

    def group_start(self) -> None:
        """Queue this thread's calls on all drop-ins until `group_end`. A call that raises ends the group."""
        thread_group.start(self._communicators)

    def group_end(self) -> None:
        """Close this thread's innermost group. The end of the outermost launches the calls.

        Raises:
            ArgumentError: This thread has no group open, or an error ended it and later calls overtook its own.
        """
        thread_group.end()

    def destroy(self) -> None:
        """Give enqueued calls a few seconds, then free the communicator whether or not they have finished."""
        _destroy(self._communicators)
        self._set_unavailable("it was destroyed")

    # A window is in the caller's own memory, and is often made in a capture. `Communicator.register` allows neither.

    def register_comm_window(self, tensor: torch.Tensor) -> object:
        """Register a tensor's memory as a symmetric window. Every rank calls it.

        Args:
            tensor: On this rank's GPU. It is kept alive until the window is deregistered.

        Returns:
            The window, for `deregister_comm_window`.

        Raises:
            ArgumentError: The tensor is not dense or is on another device, or NCCL is older than 2.27.3.
            DisabledError: The communicator is unavailable.
        """
        with thread_group.ended_by_errors():
            address, nbytes = internal.memory_range(self.communicator, "tensor", in_memory_order(tensor))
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
        with thread_group.ended_by_errors():
            return internal.register_window(self.communicator, "register_comm_window", None, ptr, size)

    def deregister_comm_window(self, window: object) -> None:
        """Wait for the enqueued calls, and then free a window.

        Args:
            window: What `register_comm_window` or `register_comm_window_raw` returned.

        Raises:
            ArgumentError: It is not a window of this communicator.
            DisabledError: The communicator is unavailable.
        """
        with thread_group.ended_by_errors():
            internal.deregister_window(self.communicator, "deregister_comm_window", window)
