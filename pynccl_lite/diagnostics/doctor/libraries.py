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

from ...cluster.launch.process_tree import python_command
from ...cuda import driver
from ...errors import Error
from ...nccl import abi, locate
from .checks import CheckResult
from .gpus import GpuSurvey

_LOADING_SECONDS = 30
_PACKAGES = ("torch", "nvidia-nccl-cu12", "nvidia-nccl-cu13", "cupy-cuda12x", "cupy-cuda13x")
# Each copy is loaded in a process of its own, since two cannot safely share one, and a broken one may crash it.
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


class NcclCopy(NamedTuple):
    """One libnccl on this machine."""

    path: str
    version: str | None
    cuda: str | None  # The version that it was built for.
    used: bool  # Whether it is the one that pynccl_lite loads.
    problem: str | None  # Why it cannot be used.


def find_copies() -> list[NcclCopy]:
    """Find and load every libnccl in a wheel, on the library path or in a conda prefix.

    Returns:
        The copies. The first is the one in use; if there is none, it has an empty path and a `problem`.
    """
    folders = [*os.environ.get("LD_LIBRARY_PATH", "").split(":"), "/usr/local/cuda/lib64", "/usr/local/lib"]
    folders += [f"{prefix}/lib" for prefix in (sys.prefix, os.environ.get("CONDA_PREFIX")) if prefix]
    paths = [*locate.wheel_copies(), *_known_to_the_linker()]
    for folder in filter(None, folders):
        paths += glob.glob(f"{glob.escape(folder)}/libnccl.so*")
    in_use = _load("")
    others = dict.fromkeys(path for path in map(os.path.realpath, paths) if path != in_use.path)
    return [in_use, *map(_load, others)]


def _known_to_the_linker() -> list[str]:
    command = [shutil.which("ldconfig") or "/sbin/ldconfig", "-p"]
    try:
        listing = subprocess.check_output(command, text=True, timeout=_LOADING_SECONDS)
    except (OSError, subprocess.SubprocessError):
        return []
    return re.findall(r"libnccl\.so.* => (.*)", listing)


def _load(path: str) -> NcclCopy:
    """An empty path stands for the copy that pynccl_lite finds by itself."""
    used = path == ""
    try:
        done = subprocess.run(python_command(_LOADER, path), capture_output=True, text=True, timeout=_LOADING_SECONDS)
    except subprocess.TimeoutExpired:
        return NcclCopy(path, None, None, used, f"it did not load within {_LOADING_SECONDS} s")
    answer = re.search(r"^(\d+) (.*)\Z", done.stdout, re.MULTILINE)
    if done.returncode or not answer:
        return NcclCopy(
            path, None, None, used, done.stderr.strip() or f"loading it ended with status {done.returncode}"
        )
    version_code = int(answer[1])
    real_path = os.path.realpath(answer[2])
    cuda = next(iter(find_strings(real_path, rb"\+cuda(\d+\.\d+)")), None)
    problem = f"it is older than {abi.version_text(abi.OLDEST_VERSION)}" if version_code < abi.OLDEST_VERSION else None
    return NcclCopy(real_path, abi.version_text(version_code), cuda, used, problem)


def find_strings(path: str, pattern: bytes) -> list[str]:
    """Search a binary file.

    Args:
        path: The file.
        pattern: A regular expression with one group, which matches only ASCII.

    Returns:
        The group of each match, or nothing if the file cannot be read.
    """
    try:
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
            return [match.decode() for match in re.findall(pattern, data)]
    except (OSError, ValueError):
        return []


def check_driver(survey: GpuSurvey, *, needed: bool) -> Iterator[CheckResult]:
    """Check that the driver starts, and shows a GPU.

    Args:
        survey: What NVML says.
        needed: Whether having no GPU is a failure.

    Yields:
        The driver's result, and a warning if NVML does not work although CUDA does.
    """
    try:
        gpu_count = driver.device_count()
    except Error as error:
        yield CheckResult("driver", "failure", str(error), "see what nvidia-smi says; after a driver update, reboot")
        return
    if gpu_count:
        major, minor = divmod(driver.version() // 10, 100)
        yield CheckResult("driver", "ok", f"{survey.driver or 'of unknown version'}, for CUDA up to {major}.{minor}")
        if survey.problem:
            yield CheckResult("NVML", "warning", f"{survey.problem}, so memory, processes and topology are unknown")
        return
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        reason = f"CUDA_VISIBLE_DEVICES is {os.environ['CUDA_VISIBLE_DEVICES']!r}"
    else:
        reason = f"NVML: {survey.problem or 'it runs'}"
    yield CheckResult(
        "driver", "failure" if needed else "note", f"no GPU is visible ({reason}); jobs run on the host engine"
    )


def check_copies(copies: list[NcclCopy], *, gpu_count: int) -> Iterator[CheckResult]:
    """Check the copies of libnccl, and the Python packages that bring them.

    Args:
        copies: What `find_copies` has found.
        gpu_count: How many GPUs this process sees.

    Yields:
        A result for each copy, and then one for the packages.
    """
    for copy in copies:
        yield _check_copy(copy, copies[0], gpu_count)
    yield _check_packages(gpu_count)


def _check_copy(copy: NcclCopy, in_use: NcclCopy, gpu_count: int) -> CheckResult:
    if copy.problem:
        needed = copy.used and (gpu_count > 0 or locate.PATH_VARIABLE in os.environ)
        detail = f"{copy.path}: {copy.problem}" if copy.path else copy.problem
        return CheckResult("libnccl", "failure" if needed else "note", detail)
    build = f" for CUDA {copy.cuda}" if copy.cuda else ""
    detail = f"{copy.version}{build} at {copy.path}"
    if not copy.used:
        if copy.version == in_use.version:
            return CheckResult("libnccl", "note", f"{detail}, not used")
        fix = "a process uses the copy that it loads first: keep one, or be sure that all ranks load the same"
        return CheckResult("libnccl", "warning", f"{detail}, not used", fix)
    if gpu_count and copy.cuda:
        driver_major = driver.version() // 1000
        if int(float(copy.cuda)) > driver_major:
            fix = f"install nvidia-nccl-cu{driver_major}, or a newer driver"
            return CheckResult("libnccl", "failure", f"{detail}, but the driver is for CUDA {driver_major}", fix)
    return CheckResult("libnccl", "ok", detail)


def _check_packages(gpu_count: int) -> CheckResult:
    versions = {}
    for name in _PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    detail = ", ".join(f"{name} {version}" for name, version in versions.items()) or "none of torch, NCCL and CuPy"
    if sum("nccl" in name for name in versions) > 1:
        return CheckResult(
            "packages", "warning", detail, "both NCCL wheels write one file: uninstall both, and install one"
        )
    if gpu_count and versions.get("torch", "").endswith("+cpu"):
        return CheckResult("packages", "warning", detail, "this build of torch cannot use the GPU")
    return CheckResult("packages", "ok", detail)
