"""`NCCLLibrary` and its C types. One class has the functions of all three dialects, which agree on them."""

import ctypes
import os
from typing import Any

from ..comm.ops.reductions import reduce_op_name
from ..errors import ArgumentError
from ..nccl import Config, DataType, Library, RedOp, UniqueId, abi

ncclComm_t = ncclWindow_t = cudaStream_t = buffer_type = ctypes.c_void_p
Pointer = ctypes.c_void_p | int | None


class ncclUniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_byte * abi.UNIQUE_ID_BYTES),)  # signed, as callers expect


class ncclConfig_t(Config):
    @classmethod
    def create(cls) -> "ncclConfig_t":
        return cls()


class ncclDataTypeEnum:
    ncclInt8 = ncclChar = DataType.int8
    ncclUint8 = DataType.uint8
    ncclInt32 = ncclInt = DataType.int32
    ncclUint32 = DataType.uint32
    ncclInt64 = DataType.int64
    ncclUint64 = DataType.uint64
    ncclFloat16 = ncclHalf = DataType.float16
    ncclFloat32 = ncclFloat = DataType.float32
    ncclFloat64 = ncclDouble = DataType.float64
    ncclBfloat16 = DataType.bfloat16
    ncclFloat8e4m3 = DataType.float8_e4m3fn
    ncclFloat8e5m2 = DataType.float8_e5m2

    @staticmethod
    def try_from_torch(dtype: object) -> int | None:
        return DataType.__members__.get(str(dtype).removeprefix("torch."))

    @classmethod
    def supports_torch_dtype(cls, dtype: object) -> bool:
        return cls.try_from_torch(dtype) is not None

    @classmethod
    def from_torch(cls, dtype: object) -> int:
        if (code := cls.try_from_torch(dtype)) is None:
            raise ArgumentError(f"dtype is {dtype}, expected one that NCCL has: {', '.join(DataType.__members__)}")
        return code


class ncclRedOpTypeEnum:
    ncclSum, ncclProd, ncclMax, ncclMin, ncclAvg = RedOp

    @staticmethod
    def from_torch(op: object) -> int:
        if not isinstance(name := reduce_op_name(op), str) or name not in RedOp.__members__:
            raise ArgumentError(f"op is {op!r}, expected ReduceOp.SUM, PRODUCT, MAX, MIN or AVG")
        return RedOp[name]


class _Library(Library):
    def check(self, code: int, doing: str) -> int:
        return super().check(code, f"NCCL error: {doing}")


class NCCLLibrary:
    """libnccl's functions, bare: they have none of a communicator's checks and deadlines."""

    path_variable: str  # names the library where `so_file` does not

    def __init__(self, so_file: str | None = None) -> None:
        self._c = _Library(so_file or os.environ.get(self.path_variable))

    def has_symbol(self, name: str) -> bool:
        return self._c.has(name)

    def NCCL_CHECK(self, result: int | ctypes.c_int) -> None:
        self._c.check(result if isinstance(result, int) else result.value, "a call")

    def ncclGetErrorString(self, result: int | ctypes.c_int) -> str:
        return str(self._c.ncclGetErrorString(result).decode())

    def ncclGetLastError(self) -> str | None:
        return (self._c.ncclGetLastError(None) or b"").decode(errors="replace") or None

    def ncclGetRawVersion(self) -> int:
        return self._c.version_code

    def ncclGetVersion(self) -> str:
        return self._c.version

    # Communicators

    def ncclGetUniqueId(self) -> ncclUniqueId:
        return self.unique_id_from_bytes(self._c.unique_id())

    def unique_id_from_bytes(self, data: bytes) -> ncclUniqueId:
        return ncclUniqueId.from_buffer_copy(UniqueId.from_bytes(data))

    def ncclCommInitRank(self, world_size: int, unique_id: ncclUniqueId, rank: int) -> ctypes.c_void_p:
        self._c.ncclCommInitRank(comm := ncclComm_t(), world_size, UniqueId.from_buffer_copy(unique_id), rank)
        return comm

    def ncclCommInitRankConfig(
        self, world_size: int, unique_id: ncclUniqueId, rank: int, config: Config | None = None
    ) -> ctypes.c_void_p:
        uid = UniqueId.from_buffer_copy(unique_id)
        self._c.ncclCommInitRankConfig(comm := ncclComm_t(), world_size, uid, rank, config or Config())
        return comm

    def ncclCommDestroy(self, comm: Pointer) -> None:
        self._c.ncclCommDestroy(comm)

    def ncclCommAbort(self, comm: Pointer) -> None:
        self._c.ncclCommAbort(comm)

    def ncclCommSuspend(self, comm: Pointer, flags: int) -> None:
        self._c.ncclCommSuspend(comm, flags)

    def ncclCommResume(self, comm: Pointer) -> None:
        self._c.ncclCommResume(comm)

    # Data

    def ncclAllReduce(
        self, sendbuff: Pointer, recvbuff: Pointer, count: int, datatype: int, op: int, comm: Pointer, stream: Pointer
    ) -> None:
        self._c.ncclAllReduce(sendbuff, recvbuff, count, datatype, op, comm, stream)

    def ncclReduce(
        self, sendbuff: Pointer, recvbuff: Pointer, count: int, datatype: int, op: int, root: int, comm: Pointer,
        stream: Pointer,
    ) -> None:  # fmt: skip
        self._c.ncclReduce(sendbuff, recvbuff, count, datatype, op, root, comm, stream)

    def ncclReduceScatter(
        self, sendbuff: Pointer, recvbuff: Pointer, count: int, datatype: int, op: int, comm: Pointer, stream: Pointer
    ) -> None:
        self._c.ncclReduceScatter(sendbuff, recvbuff, count, datatype, op, comm, stream)

    def ncclAllGather(
        self, sendbuff: Pointer, recvbuff: Pointer, count: int, datatype: int, comm: Pointer, stream: Pointer
    ) -> None:
        self._c.ncclAllGather(sendbuff, recvbuff, count, datatype, comm, stream)

    def ncclBroadcast(
        self, sendbuff: Pointer, recvbuff: Pointer, count: int, datatype: int, root: int, comm: Pointer, stream: Pointer
    ) -> None:
        self._c.ncclBroadcast(sendbuff, recvbuff, count, datatype, root, comm, stream)

    def ncclSend(self, sendbuff: Pointer, count: int, datatype: int, dest: int, comm: Pointer, stream: Pointer) -> None:
        self._c.ncclSend(sendbuff, count, datatype, dest, comm, stream)

    def ncclRecv(self, recvbuff: Pointer, count: int, datatype: int, src: int, comm: Pointer, stream: Pointer) -> None:
        self._c.ncclRecv(recvbuff, count, datatype, src, comm, stream)

    def ncclGroupStart(self) -> None:
        self._c.ncclGroupStart()

    def ncclGroupEnd(self) -> None:
        self._c.ncclGroupEnd()

    # Memory

    def ncclMemAlloc(self, size: int) -> Any:
        self._c.ncclMemAlloc(address := buffer_type(), size)
        return address.value

    def ncclMemFree(self, ptr: Pointer) -> None:
        self._c.ncclMemFree(ptr)

    def ncclCommWindowRegister(self, comm: Pointer, buff: Pointer, size: int, win_flags: int) -> ctypes.c_void_p:
        self._c.ncclCommWindowRegister(comm, buff, size, window := ncclWindow_t(), win_flags)
        return window

    def ncclCommWindowDeregister(self, comm: Pointer, window: Pointer) -> None:
        self._c.ncclCommWindowDeregister(comm, window)
