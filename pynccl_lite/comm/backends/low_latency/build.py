"""From the files in kernels/ to modules on a GPU, through a cache on disk."""

import functools
import hashlib
import itertools
import os
import tempfile
from importlib import resources
from pathlib import Path

from ....cuda import Gpu, driver
from ....cuda.module import Module
from ....cuda.nvrtc import Nvrtc
from ...fault.announce import log
from . import abi

CACHE_VARIABLE = "PYNCCL_LITE_CACHE_DIR"

_loaded: dict[tuple[object, ...], Module] = {}
_nvrtc = functools.cache(Nvrtc)


def all_reduce_module(gpu: Gpu, rank: int, world_size: int) -> Module:
    """The rank is compiled in, which spares the kernels branches and registers."""
    parts = ("one_shot", "two_shot"), ("all_reduce", "all_reduce_rms_norm"), (dtype.name for dtype in abi.DTYPES)
    names = ["_".join(each) for each in itertools.product(*parts)]
    return _module(gpu, "all_reduce.cu", names, f"-DRANK={rank}", f"-DRANKS={world_size}")


def rms_norm_module(gpu: Gpu) -> Module:
    return _module(gpu, "rms_norm.cu", [f"rms_norm_{dtype.name}" for dtype in abi.NORM_DTYPES])


def blocks_module(gpu: Gpu) -> Module:
    return _module(gpu, "blocks.cu", ["copy_blocks"], may_start_early=False)


def _module(gpu: Gpu, source: str, names: list[str], *macros: str, may_start_early: bool = True) -> Module:
    key = gpu.index, source, *macros
    if key not in _loaded:
        architecture = f"sm_{gpu.compute_major}{gpu.compute_minor}"
        image = cubin(source, architecture, driver.version() // 1000, *macros)
        _loaded[key] = Module(gpu, image, names, may_start_early=may_start_early)
    return _loaded[key]


def cubin(source: str, architecture: str, cuda_major: int, *macros: str) -> bytes:
    """Compile one of the files, unless the cache has the result of these very files, options and compiler."""
    nvrtc = _nvrtc(cuda_major)
    folder = resources.files(__package__) / "kernels"
    files = {file.name: file.read_bytes() for file in folder.iterdir() if file.name.endswith((".cu", ".cuh"))}
    options = ["--std=c++17", "--device-as-default-execution-space", f"--gpu-architecture={architecture}", *macros]
    key = hashlib.sha256(repr((nvrtc.version, source, options, sorted(files.items()))).encode()).hexdigest()
    path = _cache_folder() / f"{key}.kernels"
    if cached := _read(path):
        return cached
    compiled = nvrtc.compile(files, source, options)
    try:
        _write(path, compiled)
    except OSError as error:
        log.warning("pynccl_lite: kernels will be compiled at each start: %s. Set %s.", error, CACHE_VARIABLE)
    return compiled


def _cache_folder() -> Path:
    if chosen := os.environ.get(CACHE_VARIABLE):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "pynccl_lite")


# A file is a cubin followed by its SHA-256. The driver takes no length with a cubin, and can crash on a cut one.


def _read(path: Path) -> bytes | None:
    try:
        content = path.read_bytes()
    except OSError:
        return None
    return content[:-32] if hashlib.sha256(content[:-32]).digest() == content[-32:] else None


def _write(path: Path, compiled: bytes) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
        file.write(compiled + hashlib.sha256(compiled).digest())
    os.replace(file.name, path)
