"""libnccl's C ABI through ctypes, with nothing on top."""

from .abi import Config, DataType, RedOp, Result, UniqueId
from .library import Library

__all__ = ["Config", "DataType", "Library", "RedOp", "Result", "UniqueId"]
