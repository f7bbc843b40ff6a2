"""Finding and opening libnccl."""

import ctypes
import os
import re
import sys

from ..errors import Error

PATH_VARIABLE = "PYNCCL_LITE_NCCL_PATH"
SONAME = "libnccl.so.2"


def open_library(path: str | os.PathLike[str] | None) -> tuple[ctypes.CDLL, str]:
    """Load the first libnccl that is named or found.

    A copy that is already loaded comes before the wheel, so that torch and we share one NCCL.

    Args:
        path: The file to load, or None to search.

    Returns:
        The library, and its path.

    Raises:
        Error: None is found, or the first does not load. The search stops there, as the next may be another version.
    """
    for origin, candidate in (
        ("the path given", os.fspath(path) if path else None),
        (PATH_VARIABLE, os.environ.get(PATH_VARIABLE)),
        ("the copy already loaded", _loaded_copy()),
        ("the pip wheel", next(iter(wheel_copies()), None)),
    ):
        if candidate:
            try:
                return ctypes.CDLL(candidate), candidate
            except OSError as error:
                raise Error(f"cannot load libnccl from {origin}: {error}") from None
    try:
        return ctypes.CDLL(SONAME), _loaded_copy() or SONAME
    except OSError as error:
        raise Error(
            "libnccl was not found. Looked at:\n"
            f"  {PATH_VARIABLE}: not set\n"
            "  the libraries loaded in this process: none is libnccl\n"
            f"  the pip wheel: no nvidia/nccl/lib/{SONAME} in {', '.join(filter(None, sys.path))}\n"
            f"  the system's library path: {error}\n"
            "Run `pip install nvidia-nccl-cu13` (nvidia-nccl-cu12 for a CUDA 12 driver), "
            f"or set {PATH_VARIABLE} to the file."
        ) from None


def wheel_copies() -> list[str]:
    """Return the path of each libnccl that a pip wheel has installed, in the order of sys.path."""
    paths = [os.path.join(folder, "nvidia", "nccl", "lib", SONAME) for folder in sys.path]
    return [path for path in paths if os.path.isfile(path)]


def _loaded_copy() -> str | None:
    """The path of a libnccl that this process has mapped already, such as torch's."""
    try:
        with open("/proc/self/maps", errors="surrogateescape") as maps:
            match = re.search(r" (/(?:.*/)?libnccl\.so[.\d]*)$", maps.read(), re.MULTILINE)
    except FileNotFoundError:
        return None
    return match[1] if match else None
