"""Loading compiled kernels, and launching them."""

import functools
from collections.abc import Callable
from ctypes import POINTER, Structure, addressof, byref, c_char, c_int, c_uint, c_void_p, pointer

from . import driver
from .gpu import Gpu

_PROGRAMMATIC_STREAM_SERIALIZATION = 6
_DEPENDENT_LAUNCH_IN_GRAPHS_SINCE = 12030


class _LaunchAttribute(Structure):
    """CUlaunchAttribute, with an int for its value."""

    _fields_ = (("id", c_int), ("padding", c_int), ("value", c_int), ("rest_of_value", c_char * 60))


class _LaunchConfig(Structure):
    """CUlaunchConfig."""

    _fields_ = (
        *((name, c_uint) for name in ("grid_x", "grid_y", "grid_z", "block_x", "block_y", "block_z", "shared_bytes")),
        ("stream", c_void_p),
        ("attributes", POINTER(_LaunchAttribute)),
        ("attribute_count", c_uint),
    )


_DEPENDENT_LAUNCH = pointer(_LaunchAttribute(id=_PROGRAMMATIC_STREAM_SERIALIZATION, value=1))


class Module:
    """Kernels on one GPU, each of which takes one structure. It is never unloaded, since graphs may hold its kernels.

    The image is a cubin or PTX. Kernels that may start early must run `griddepcontrol.wait` before they use memory.
    """

    def __init__(self, gpu: Gpu, image: bytes, names: list[str], *, may_start_early: bool = True) -> None:
        self._gpu = gpu
        can_start_early = gpu.compute_major >= 9 and driver.version() >= _DEPENDENT_LAUNCH_IN_GRAPHS_SINCE
        self._starts_early = may_start_early and can_start_early
        with gpu.entered():
            module = driver.create("cuModuleLoadData", image)
            # All now: CUDA loads a kernel when it is first asked for, which can wait for the whole GPU.
            self._functions = {name: driver.create("cuModuleGetFunction", module, name.encode()) for name in names}

    def launcher(self, name: str, blocks: int, threads: int, argument: Structure, stream: int) -> Callable[[], None]:
        """A function that enqueues the kernel, from any thread."""
        config = _LaunchConfig(blocks, 1, 1, threads, 1, 1, 0, stream, _DEPENDENT_LAUNCH, self._starts_early)
        arguments = byref(c_void_p(addressof(argument)))
        function = c_void_p.from_param(self._functions[name])
        attempt = functools.partial(driver.bare("cuLaunchKernelEx"), byref(config), function, arguments, None)

        def launch(_keep_alive: Structure = argument) -> None:
            if attempt():
                with self._gpu.entered():  # the default stream means that of the calling thread's current GPU
                    driver.check("cuLaunchKernelEx", attempt())

        return launch
