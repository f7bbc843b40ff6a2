"""One loaded libnccl."""

import ctypes
import os
from collections.abc import Callable
from typing import Any

from ..advice import advise
from ..errors import ArgumentError, Error, NcclError
from . import abi
from .abi import Result, version_text
from .locate import open_library


class Library:
    """libnccl's functions as attributes, under their C names and with their C arguments.

    A function is bound on first use. It raises `NcclError` unless its result is success or "in progress".
    """

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        self._dll, self.path = open_library(path)
        if not self.has("ncclGetVersion"):
            raise Error(f"{self.path} is not libnccl: it has no ncclGetVersion")
        code = ctypes.c_int()
        self.ncclGetVersion(code)
        self.version_code = code.value
        self.version = version_text(code.value)
        self.require(abi.OLDEST_VERSION, "pynccl_lite")

    def __repr__(self) -> str:
        return f"<NCCL {self.version} at {self.path}>"

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in abi.SIGNATURES:
            raise AttributeError(f"{name} is not a known NCCL function")
        function = self.bare(name)
        _, function.argtypes, function.restype = abi.SIGNATURES[name]
        if function.restype is ctypes.c_int:
            function.errcheck = lambda code, *_: self.check(code, name)
        setattr(self, name, function)
        return function  # type: ignore[no-any-return]

    def has(self, name: str) -> bool:
        return hasattr(self._dll, name)

    def bare(self, name: str) -> Any:
        """The function with no conversion of arguments and no check of its result: half the cost a call.

        It passes a Python int as 32 bits, so the caller must wrap every pointer and count.
        """
        if not self.has(name):
            self.require(abi.SIGNATURES[name].since, name)
            raise Error(f"{name} is missing from NCCL {self.version} at {self.path}")
        return self._dll[name]

    def require(self, since: int, feature: str, error: type[Error] = Error) -> None:
        if self.version_code < since:
            raise error(f"{feature} needs NCCL {version_text(since)} or later; {self.path} is {self.version}")

    def check(self, code: int, doing: str) -> int:
        if code in (Result.ncclSuccess, Result.ncclInProgress):
            return code
        name = Result(code).name if 0 <= code < len(Result) else "unknown result"
        meaning = self.ncclGetErrorString(code).decode()
        warning = (self.ncclGetLastError(None) or b"").decode(errors="replace").strip()
        message = f"{doing}: {name} ({code}): {meaning}" + (f"\nNCCL's last warning: {warning}" if warning else "")
        if (rule := advise(message)) is None:
            raise NcclError(message, code, name, warning)
        doubt = ", unless that warning is from an earlier call" if warning else ""
        message += f"\nLikely cause{doubt}: {rule.cause}. {rule.summary}\nFix: {rule.fix}"
        raise NcclError(message, code, name, warning, rule.cause, rule.fix)

    def unique_id(self) -> bytes:
        """An id for one new communicator. This process must live until all its ranks have joined."""
        made = abi.UniqueId()
        self.ncclGetUniqueId(made)
        return bytes(made)

    def config(self, **options: int | str) -> abi.Config:
        """An ncclConfig_t with these fields set. Keep it as long as the communicator, which uses its strings.

        A field that this version lacks is refused, because NCCL would drop it without a word.
        """
        config = abi.Config()
        for name, value in options.items():
            abi.checked_option(name, value)
            self.require(abi.CONFIG_OPTIONS[name], f"config option {name}", ArgumentError)
            setattr(config, name, value.encode() if isinstance(value, str) else value)
        return config
