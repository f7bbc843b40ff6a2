"""The driver, and every libnccl in reach."""

import glob
import importlib.metadata
import mmap
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from ...cluster.launch.process_tree import python_running
from ...cuda import driver
from ...errors import Error
from ...nccl import abi, locate
from .checks import Check, Status
from .gpus import Survey

_LOADING_SECONDS = 30
# In a process of its own, since two copies cannot safely share one, and a broken one may crash it.
_LOADER = """
import ctypes, sys
from pynccl_lite import Error, nccl
try:
    library, path = nccl.locate.open_library(sys.argv[1])
    library.ncclGetVersion(ctypes.byref(code := ctypes.c_int()))
except (Error, AttributeError) as error:
    sys.exit(str(error))
print(code.value, path, end="")
"""


class Copy(NamedTuple):
    path: str
    version: str | None
    cuda: str | None  # that it was built for
    used: bool  # by pynccl_lite
    problem: str | None


def find_copies() -> list[Copy]:
    """The one that would be used comes first, even if there is none."""
    folders = [*os.environ.get("LD_LIBRARY_PATH", "").split(":"), "/usr/local/cuda/lib64", "/usr/local/lib"]
    folders += [f"{prefix}/lib" for prefix in (sys.prefix, os.environ.get("CONDA_PREFIX")) if prefix]
    paths = [*locate.wheel_copies(), *_known_to_the_linker()]
    paths += [path for folder in filter(None, folders) for path in glob.glob(f"{glob.escape(folder)}/libnccl.so*")]
    chosen = _load("")
    others = dict.fromkeys(path for path in map(os.path.realpath, paths) if path != chosen.path)
    return [chosen, *map(_load, others)]


def _known_to_the_linker() -> list[str]:
    with suppress(OSError, subprocess.SubprocessError):
        command = [shutil.which("ldconfig") or "/sbin/ldconfig", "-p"]
        return re.findall(
            r"libnccl\.so.* => (.*)", subprocess.check_output(command, text=True, timeout=_LOADING_SECONDS)
        )
    return []


def _load(path: str) -> Copy:
    try:
        done = subprocess.run(python_running(_LOADER, path), capture_output=True, text=True, timeout=_LOADING_SECONDS)
    except subprocess.TimeoutExpired:
        return Copy(path, None, None, not path, f"it did not load within {_LOADING_SECONDS} s")
    if done.returncode or not (answer := re.search(r"^(\d+) (.*)\Z", done.stdout, re.MULTILINE)):
        return Copy(
            path, None, None, not path, done.stderr.strip() or f"loading it ended with status {done.returncode}"
        )
    code, real = int(answer[1]), os.path.realpath(answer[2])
    problem = f"it is older than {abi.version_text(abi.OLDEST_VERSION)}" if code < abi.OLDEST_VERSION else None
    return Copy(real, abi.version_text(code), next(strings_in(real, rb"\+cuda(\d+\.\d+)"), None), not path, problem)


def strings_in(path: str, pattern: bytes) -> Iterator[str]:
    with (
        suppress(OSError, ValueError),
        open(path, "rb") as file,
        mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data,
    ):
        found = re.findall(pattern, data)
        yield from (each.decode() for each in found)


def check_driver(found: Survey, *, needed: bool) -> Iterator[Check]:
    try:
        count = driver.device_count()
    except Error as error:
        yield Check("driver", "failure", str(error), "see what nvidia-smi says; after a driver update, reboot")
        return
    if count:
        major, minor = divmod(driver.version() // 10, 100)
        yield Check("driver", "ok", f"{found.driver or 'of unknown version'}, for CUDA up to {major}.{minor}")
        if found.problem:
            yield Check("NVML", "warning", f"{found.problem}, so memory, processes and topology are unknown")
        return
    hiding = os.environ.get("CUDA_VISIBLE_DEVICES")
    why = f"CUDA_VISIBLE_DEVICES is {hiding!r}" if hiding is not None else f"NVML: {found.problem or 'it runs'}"
    yield Check("driver", "failure" if needed else "note", f"no GPU is visible ({why}); jobs run on the host engine")


def check_copies(copies: list[Copy], *, gpus: int) -> Iterator[Check]:
    for copy in copies:
        if copy.problem:
            status: Status = "failure" if copy.used and (gpus or locate.PATH_VARIABLE in os.environ) else "note"
            yield Check("libnccl", status, f"{copy.path}: {copy.problem}".removeprefix(": "))
            continue
        detail = f"{copy.version}{f' for CUDA {copy.cuda}' * bool(copy.cuda)} at {copy.path}"
        if not copy.used:
            fix = "a process uses the copy that it loads first: keep one, or be sure that all ranks load the same"
            differs = copy.version != copies[0].version
            yield Check("libnccl", "warning" if differs else "note", f"{detail}, not used", fix if differs else None)
        elif gpus and copy.cuda and int(float(copy.cuda)) > (major := driver.version() // 1000):
            fix = f"install nvidia-nccl-cu{major}, or a newer driver"
            yield Check("libnccl", "failure", f"{detail}, but the driver is for CUDA {major}", fix)
        else:
            yield Check("libnccl", "ok", detail)
    versions = {}
    for name in ("torch", "nvidia-nccl-cu12", "nvidia-nccl-cu13", "cupy-cuda12x", "cupy-cuda13x"):
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    listed = ", ".join(f"{name} {version}" for name, version in versions.items()) or "none of torch, NCCL and CuPy"
    if sum("nccl" in name for name in versions) > 1:
        yield Check("packages", "warning", listed, "both NCCL wheels write one file: uninstall both, and install one")
    elif gpus and versions.get("torch", "").endswith("+cpu"):
        yield Check("packages", "warning", listed, "this build of torch cannot use the GPU")
    else:
        yield Check("packages", "ok", listed)
