"""NCCL's C types, under the names that the three projects export."""

import ctypes

from ..comm.ops.reductions import reduce_op_name
from ..errors import ArgumentError
from ..nccl import Config, DataType, RedOp, abi

ncclComm_t = ncclWindow_t = cudaStream_t = buffer_type = ctypes.c_void_p


class ncclUniqueId(ctypes.Structure):
    """A communicator's id. Unlike in `nccl.UniqueId`, the bytes of `internal` are signed, as callers expect."""

    _fields_ = (("internal", ctypes.c_byte * abi.UNIQUE_ID_BYTES),)


class ncclConfig_t(Config):
    """A communicator's options, for `NCCLLibrary.ncclCommInitRankConfig`."""

    @classmethod
    def create(cls) -> "ncclConfig_t":
        """Return a config with every option unset."""
        return cls()


class ncclDataTypeEnum:
    """The values of ncclDataType_t, under their C names."""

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
        """Look up NCCL's type for one of torch's.

        Args:
            dtype: A torch dtype.

        Returns:
            The ncclDataType_t, or None if NCCL has no such type.
        """
        return DataType.__members__.get(str(dtype).removeprefix("torch."))

    @classmethod
    def supports_torch_dtype(cls, dtype: object) -> bool:
        """Tell whether NCCL has a type.

        Args:
            dtype: A torch dtype.

        Returns:
            True if `from_torch` accepts it.
        """
        return cls.try_from_torch(dtype) is not None

    @classmethod
    def from_torch(cls, dtype: object) -> int:
        """Convert one of torch's types to NCCL's.

        Args:
            dtype: A torch dtype.

        Returns:
            The ncclDataType_t.

        Raises:
            ArgumentError: NCCL has no such type.
        """
        code = cls.try_from_torch(dtype)
        if code is None:
            raise ArgumentError(f"dtype is {dtype}, expected one that NCCL has: {', '.join(DataType.__members__)}")
        return code


class ncclRedOpTypeEnum:
    """The values of ncclRedOp_t, under their C names."""

    ncclSum = RedOp.sum
    ncclProd = RedOp.prod
    ncclMax = RedOp.max
    ncclMin = RedOp.min
    ncclAvg = RedOp.avg

    @staticmethod
    def from_torch(op: object) -> int:
        """Convert one of torch's reductions to NCCL's.

        Args:
            op: ReduceOp.SUM, PRODUCT, MAX, MIN or AVG.

        Returns:
            The ncclRedOp_t.

        Raises:
            ArgumentError: NCCL has no such reduction.
        """
        name = reduce_op_name(op)
        if not isinstance(name, str) or name not in RedOp.__members__:
            raise ArgumentError(f"op is {op!r}, expected ReduceOp.SUM, PRODUCT, MAX, MIN or AVG")
        return RedOp[name]
