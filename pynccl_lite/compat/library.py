"""`NCCLLibrary`. One class has the functions of all three projects, which agree wherever they overlap."""

import ctypes
import os
from typing import Any

from ..nccl import Config, Library, UniqueId
from .c_types import buffer_type, ncclComm_t, ncclUniqueId, ncclWindow_t

Pointer = ctypes.c_void_p | int | None


class _PrefixedLibrary(Library):
    """A `Library` whose messages begin with "NCCL error:", as those projects' do."""

    def check(self, code: int, op_name: str) -> int:
        return super().check(code, f"NCCL error: {op_name}")


class NCCLLibrary:
    """libnccl's functions, with none of a communicator's checks and deadlines.

    A method raises `NcclError`, which is a RuntimeError, if its function fails, and `Error` if the loaded version
    lacks the function. A pointer, communicator or stream is a `ctypes.c_void_p` or an int.
    """

    path_variable: str  # the environment variable that names the library, which each project's subclass sets

    def __init__(self, so_file: str | None = None) -> None:
        """Load libnccl.

        Args:
            so_file: The file. By default, the one that `path_variable` names, else the one that `nccl.Library` finds.

        Raises:
            Error: The library is not found, does not load, or is too old.
        """
        self._lib = _PrefixedLibrary(so_file or os.environ.get(self.path_variable))

    def has_symbol(self, name: str) -> bool:
        """Tell whether the loaded version has a function.

        Args:
            name: The function's C name.

        Returns:
            True if the library exports it.
        """
        return self._lib.has(name)

    def NCCL_CHECK(self, result: int | ctypes.c_int) -> None:
        """Turn a failed call's result into an exception.

        Args:
            result: An ncclResult_t.

        Raises:
            NcclError: It is neither success nor "in progress".
        """
        self._lib.check(result if isinstance(result, int) else result.value, "a call")

    def ncclGetErrorString(self, result: int | ctypes.c_int) -> str:
        """Describe a result.

        Args:
            result: An ncclResult_t.

        Returns:
            NCCL's words for it.
        """
        return str(self._lib.ncclGetErrorString(result).decode())

    def ncclGetLastError(self) -> str | None:
        """Return the last warning that NCCL logged, or None."""
        warning: bytes | None = self._lib.ncclGetLastError(None)
        return warning.decode(errors="replace") if warning else None

    def ncclGetRawVersion(self) -> int:
        """Return the version as a number, such as 22809."""
        return self._lib.version_code

    def ncclGetVersion(self) -> str:
        """Return the version as text, such as "2.28.9"."""
        return self._lib.version

    # Communicators

    def ncclGetUniqueId(self) -> ncclUniqueId:
        """Return the id of one new communicator, for this rank to hand to the others."""
        return self.unique_id_from_bytes(self._lib.unique_id())

    def unique_id_from_bytes(self, data: bytes) -> ncclUniqueId:
        """Rebuild an id that has travelled as bytes.

        Args:
            data: Its 128 bytes.

        Returns:
            A new structure.

        Raises:
            ArgumentError: `data` is not 128 bytes.
        """
        return ncclUniqueId.from_buffer_copy(UniqueId.from_bytes(data))

    def ncclCommInitRank(self, world_size: int, unique_id: ncclUniqueId, rank: int) -> ctypes.c_void_p:
        """Join a communicator on the current GPU, and wait for all its ranks.

        Args:
            world_size: The number of ranks.
            unique_id: The same id on all of them.
            rank: This rank's number.

        Returns:
            The ncclComm_t.
        """
        comm = ncclComm_t()
        self._lib.ncclCommInitRank(comm, world_size, UniqueId.from_buffer_copy(unique_id), rank)
        return comm

    def ncclCommInitRankConfig(
        self, world_size: int, unique_id: ncclUniqueId, rank: int, config: Config | None = None
    ) -> ctypes.c_void_p:
        """Like `ncclCommInitRank`, with options.

        Args:
            world_size: The number of ranks.
            unique_id: The same id on all of them.
            rank: This rank's number.
            config: An `ncclConfig_t`. By default every option is unset.

        Returns:
            The ncclComm_t.
        """
        comm = ncclComm_t()
        uid = UniqueId.from_buffer_copy(unique_id)
        self._lib.ncclCommInitRankConfig(comm, world_size, uid, rank, config or Config())
        return comm

    def ncclCommDestroy(self, comm: Pointer) -> None:
        """Free a communicator once its calls have finished.

        Args:
            comm: The ncclComm_t.
        """
        self._lib.ncclCommDestroy(comm)

    def ncclCommAbort(self, comm: Pointer) -> None:
        """Stop a communicator's unfinished calls, and free it.

        Args:
            comm: The ncclComm_t.
        """
        self._lib.ncclCommAbort(comm)

    def ncclCommSuspend(self, comm: Pointer, flags: int) -> None:
        """Release a communicator's resources until `ncclCommResume`. It needs NCCL 2.29.7.

        Args:
            comm: The ncclComm_t.
            flags: What to release; 1 is its GPU memory.
        """
        self._lib.ncclCommSuspend(comm, flags)

    def ncclCommResume(self, comm: Pointer) -> None:
        """Undo `ncclCommSuspend`.

        Args:
            comm: The ncclComm_t.
        """
        self._lib.ncclCommResume(comm)

    # Data

    def ncclAllReduce(
        self, sendbuff: Pointer, recvbuff: Pointer, count: int, datatype: int, op: int, comm: Pointer, stream: Pointer
    ) -> None:
        """Enqueue a reduction whose result goes to every rank.

        Args:
            sendbuff: The input.
            recvbuff: The output, which may be the input.
            count: Elements in each.
            datatype: An ncclDataType_t.
            op: An ncclRedOp_t.
            comm: The ncclComm_t.
            stream: The cudaStream_t.
        """
        self._lib.ncclAllReduce(sendbuff, recvbuff, count, datatype, op, comm, stream)

    def ncclReduce(
        self, sendbuff: Pointer, recvbuff: Pointer, count: int, datatype: int, op: int, root: int, comm: Pointer,
        stream: Pointer,
    ) -> None:  # fmt: skip
        """Enqueue a reduction whose result goes to one rank.

        Args:
            sendbuff: The input.
            recvbuff: The output, used on the root alone.
            count: Elements in each.
            datatype: An ncclDataType_t.
            op: An ncclRedOp_t.
            root: The rank that gets the result.
            comm: The ncclComm_t.
            stream: The cudaStream_t.
        """
        self._lib.ncclReduce(sendbuff, recvbuff, count, datatype, op, root, comm, stream)

    def ncclReduceScatter(
        self, sendbuff: Pointer, recvbuff: Pointer, count: int, datatype: int, op: int, comm: Pointer, stream: Pointer
    ) -> None:
        """Enqueue a reduction whose result is split evenly among the ranks.

        Args:
            sendbuff: The input, of `count` elements for each rank.
            recvbuff: The output.
            count: Elements in the output.
            datatype: An ncclDataType_t.
            op: An ncclRedOp_t.
            comm: The ncclComm_t.
            stream: The cudaStream_t.
        """
        self._lib.ncclReduceScatter(sendbuff, recvbuff, count, datatype, op, comm, stream)

    def ncclAllGather(
        self, sendbuff: Pointer, recvbuff: Pointer, count: int, datatype: int, comm: Pointer, stream: Pointer
    ) -> None:
        """Enqueue a gather of all ranks' inputs on every rank, in rank order.

        Args:
            sendbuff: The input.
            recvbuff: The output, of `count` elements for each rank.
            count: Elements in the input.
            datatype: An ncclDataType_t.
            comm: The ncclComm_t.
            stream: The cudaStream_t.
        """
        self._lib.ncclAllGather(sendbuff, recvbuff, count, datatype, comm, stream)

    def ncclBroadcast(
        self, sendbuff: Pointer, recvbuff: Pointer, count: int, datatype: int, root: int, comm: Pointer, stream: Pointer
    ) -> None:
        """Enqueue a copy from one rank to every rank.

        Args:
            sendbuff: The input, used on the root alone.
            recvbuff: The output, which may be the input.
            count: Elements in each.
            datatype: An ncclDataType_t.
            root: The rank that sends.
            comm: The ncclComm_t.
            stream: The cudaStream_t.
        """
        self._lib.ncclBroadcast(sendbuff, recvbuff, count, datatype, root, comm, stream)

    def ncclSend(self, sendbuff: Pointer, count: int, datatype: int, dest: int, comm: Pointer, stream: Pointer) -> None:
        """Enqueue a send to one rank.

        Args:
            sendbuff: The input.
            count: Its elements.
            datatype: An ncclDataType_t.
            dest: The rank that receives.
            comm: The ncclComm_t.
            stream: The cudaStream_t.
        """
        self._lib.ncclSend(sendbuff, count, datatype, dest, comm, stream)

    def ncclRecv(self, recvbuff: Pointer, count: int, datatype: int, src: int, comm: Pointer, stream: Pointer) -> None:
        """Enqueue a receive from one rank.

        Args:
            recvbuff: The output.
            count: Its elements.
            datatype: An ncclDataType_t.
            src: The rank that sends.
            comm: The ncclComm_t.
            stream: The cudaStream_t.
        """
        self._lib.ncclRecv(recvbuff, count, datatype, src, comm, stream)

    def ncclGroupStart(self) -> None:
        """Queue this thread's calls, on every communicator, until `ncclGroupEnd`."""
        self._lib.ncclGroupStart()

    def ncclGroupEnd(self) -> None:
        """Close this thread's innermost group. Closing the outermost launches the queued calls."""
        self._lib.ncclGroupEnd()

    # Memory

    def ncclMemAlloc(self, size: int) -> Any:
        """Allocate memory that is fit for a window, on the current GPU.

        Args:
            size: Its length in bytes.

        Returns:
            Its address, as an int.
        """
        address = buffer_type()
        self._lib.ncclMemAlloc(address, size)
        return address.value

    def ncclMemFree(self, ptr: Pointer) -> None:
        """Undo `ncclMemAlloc`.

        Args:
            ptr: The address that it returned.
        """
        self._lib.ncclMemFree(ptr)

    def ncclCommWindowRegister(self, comm: Pointer, buff: Pointer, size: int, win_flags: int) -> ctypes.c_void_p:
        """Register memory as a window. Every rank calls it.

        Args:
            comm: The ncclComm_t.
            buff: The memory's address.
            size: Its length in bytes.
            win_flags: 1 for a symmetric window, else 0.

        Returns:
            The ncclWindow_t.
        """
        window = ncclWindow_t()
        self._lib.ncclCommWindowRegister(comm, buff, size, window, win_flags)
        return window

    def ncclCommWindowDeregister(self, comm: Pointer, window: Pointer) -> None:
        """Undo `ncclCommWindowRegister`.

        Args:
            comm: The ncclComm_t.
            window: The ncclWindow_t that it returned.
        """
        self._lib.ncclCommWindowDeregister(comm, window)
