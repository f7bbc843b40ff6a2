"""How much of a GPU this process holds, and giving back what it does not use."""

import gc
import sys

import psutil

from ..comm.arrays.device import HOST, choose_device, open_gpu
from ..comm.backends.nccl import memory


def memory_report(device: object = None) -> dict[str, int]:
    """Report how much memory this process uses on a device.

    Args:
        device: A GPU, or "cpu". By default the current GPU, or the CPU if there is none.

    Returns:
        Bytes: `allocated` to torch's and CuPy's arrays, `reserved` by their pools, and the GPU's `free` and `total`.
        On the CPU the first two are this process's resident memory, and the others are the machine's.

    Raises:
        ArgumentError: If there is no such device.
    """
    index = choose_device(device, preferred=0, keep_current=True)
    if index == HOST:
        resident = psutil.Process().memory_info().rss
        machine = psutil.virtual_memory()
        return {"allocated": resident, "reserved": resident, "free": machine.available, "total": machine.total}
    allocated = reserved = 0
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        allocated += torch.cuda.memory_allocated(index)
        reserved += torch.cuda.memory_reserved(index)
    gpu = open_gpu(index)
    with gpu.entered():
        if cupy := sys.modules.get("cupy"):
            pool = cupy.get_default_memory_pool()
            allocated += pool.used_bytes()
            reserved += pool.total_bytes()
        free, total = gpu.free_and_total_bytes()
    return {"allocated": allocated, "reserved": reserved, "free": free, "total": total}


def release_memory(device: object = None) -> int:
    """Collect garbage and empty the caches of torch's and CuPy's pools. This waits for the GPU.

    Args:
        device: A GPU, or "cpu". By default the current GPU, or the CPU if there is none.

    Returns:
        By how many bytes the `reserved` of `memory_report` fell.

    Raises:
        ArgumentError: If there is no such device.
    """
    before = memory_report(device)["reserved"]
    gc.collect()
    index = choose_device(device, preferred=0, keep_current=True)
    if index != HOST:
        gpu = open_gpu(index)
        with gpu.entered():
            torch = sys.modules.get("torch")
            if torch and torch.cuda.is_initialized():
                torch.cuda.empty_cache()
            if cupy := sys.modules.get("cupy"):
                cupy.get_default_memory_pool().free_all_blocks()
            memory.free_dropped(gpu)
    return max(0, before - memory_report(device)["reserved"])
