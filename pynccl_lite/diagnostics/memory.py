"""How much of a GPU this process holds, and giving back what it does not use."""

import gc
import os
import re
import sys
from pathlib import Path

from ..comm.arrays.device import HOST, choose_device, open_gpu
from ..comm.backends.nccl import memory


def memory_report(device: object = None) -> dict[str, int]:
    """Bytes: `allocated` to torch's and CuPy's arrays, `reserved` by their pools, and the GPU's `free` and `total`.

    On the CPU the first two are this process's resident memory, and the others are the machine's.
    """
    if (index := choose_device(device, preferred=0, keep_current=True)) == HOST:
        resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        kib = dict(re.findall(r"(\w+): +(\d+)", Path("/proc/meminfo").read_text()))
        free, total = (1024 * int(kib[name]) for name in ("MemAvailable", "MemTotal"))
        return {"allocated": resident, "reserved": resident, "free": free, "total": total}
    allocated = reserved = 0
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        allocated, reserved = torch.cuda.memory_allocated(index), torch.cuda.memory_reserved(index)
    gpu = open_gpu(index)
    with gpu.entered():
        if cupy := sys.modules.get("cupy"):
            pool = cupy.get_default_memory_pool()
            allocated, reserved = allocated + pool.used_bytes(), reserved + pool.total_bytes()
        free, total = gpu.free_and_total_bytes()
    return {"allocated": allocated, "reserved": reserved, "free": free, "total": total}


def release_memory(device: object = None) -> int:
    """Collect garbage and empty the pools' caches. Return by how many bytes `reserved` fell. It waits for the GPU."""
    before = memory_report(device)["reserved"]
    gc.collect()
    if (index := choose_device(device, preferred=0, keep_current=True)) != HOST:
        gpu = open_gpu(index)
        with gpu.entered():
            if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
                torch.cuda.empty_cache()
            if cupy := sys.modules.get("cupy"):
                cupy.get_default_memory_pool().free_all_blocks()
            memory.free_dropped(gpu)
    return max(0, before - memory_report(device)["reserved"])
