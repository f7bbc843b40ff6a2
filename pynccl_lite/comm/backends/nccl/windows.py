"""Memory that is registered with NCCL: plainly, or on all ranks at once as a symmetric window."""

from collections.abc import Callable
from ctypes import c_void_p
from typing import NamedTuple

from ....cluster.deadline import Deadline
from ....errors import ArgumentError
from ....nccl import Result, abi
from ..base import RegistrationKey
from . import memory
from .handle import Handle

_WINDOW_ALIGNMENT = 4096
_SYMMETRIC = 1  # NCCL_WIN_COLL_SYMMETRIC


class _Registered(NamedTuple):
    """What a registration keeps alive, and NCCL's function that undoes it."""

    array: object
    deregister: Callable[..., object]


class Registrations:
    """All that one ncclComm_t has registered."""

    def __init__(self, handle: Handle) -> None:
        self._handle = handle
        self._registered: dict[object, _Registered] = {}

    def __len__(self) -> int:
        return len(self._registered)

    def __contains__(self, key: object) -> bool:
        return any(key is own for own in self._registered)  # a user's key need not be hashable

    def require_support(self, symmetric: bool) -> None:
        function, feature = ("ncclCommWindowRegister", "a window") if symmetric else ("ncclCommRegister", "it")
        self._handle.library.require(abi.SIGNATURES[function].since, feature, ArgumentError)

    def register(self, array: object, address: int, nbytes: int, symmetric: bool, deadline: Deadline) -> object:
        handle, library = self._handle, self._handle.library
        key = RegistrationKey()
        # Listed first, so that the array outlives a call that is given up on.
        deregister = library.ncclCommWindowDeregister if symmetric else library.ncclCommDeregister
        self._registered[key] = _Registered(array, deregister)

        def register() -> None:
            if symmetric:
                library.ncclCommWindowRegister(handle.pointer, address, nbytes, key, _SYMMETRIC)
                handle.check_result(Result.ncclInProgress, "register", deadline)
            else:
                library.ncclCommRegister(handle.pointer, address, nbytes, key)

        handle.run_interruptibly(register, "register", deadline)
        handle.poll_async_error()  # a stopped call may report success
        return key

    def address_on(self, rank: int, key: object) -> int | None:
        """Where this GPU reaches a rank's side of a window, or None if it cannot."""
        address = c_void_p()
        if key:  # NCCL makes no window where the ranks cannot reach each other's memory
            with self._handle.in_use(), self._handle.gpu.entered():
                self._handle.library.ncclGetPeerDevicePointer(key, 0, rank, address)
        return address.value

    def deregister(self, key: object, deadline: Deadline) -> None:
        self._handle.run_interruptibly(lambda: self._undo(key), "close", deadline)
        del self._registered[key]

    def deregister_all(self) -> None:
        for key in self._registered:
            self._undo(key)

    def release_arrays(self) -> None:
        """Once the ncclComm_t is gone."""
        self._registered.clear()

    def _undo(self, key: object) -> None:
        if key:  # NCCL leaves it null where it had nothing to register
            self._registered[key].deregister(self._handle.pointer, key)


def checked_window_memory(address: int, nbytes: int) -> str:
    """Say where the range lies in its allocation. NCCL maps whole allocations, so that must be alike on all ranks."""
    place = memory.place_in_allocation(address, nbytes)
    if place is None:
        raise ArgumentError("x is in other memory, expected that of comm.empty for a symmetric window")
    offset, size = place
    if offset % _WINDOW_ALIGNMENT:
        raise ArgumentError(f"x begins {offset} bytes into its memory, expected a multiple of {_WINDOW_ALIGNMENT}")
    return f"{nbytes} bytes at byte {offset} of an allocation of {size}"
