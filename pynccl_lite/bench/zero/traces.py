"""Reading the events of a torch.profiler trace in Chrome's format."""

import itertools
import re
from collections import defaultdict
from typing import Any

Events = list[dict[str, Any]]

# It finds "AllGather" in "ncclDevKernel_AllGather_RING_LL".
_NCCL_KERNEL = re.compile(r"\bnccl\w*?Kernel_?([A-Za-z]*)")


def nccl_kernels(events: Events) -> dict[str, list[float]]:
    """Find NCCL's kernels.

    Args:
        events: A trace with CUDA's activity.

    Returns:
        Each kernel's milliseconds, under its operation as a communicator's history spells it, such as "all_gather".
    """
    found = defaultdict(list)
    for event in events:
        if event.get("cat") == "kernel" and (match := _NCCL_KERNEL.search(event["name"])):
            snake_case = re.sub(r"\B(?=[A-Z])", "_", match[1]).lower()
            found[snake_case or "unnamed"].append(event["dur"] / 1e3)
    return dict(found)


def memory_growth(events: Events) -> int:
    """Find the peak of memory.

    Args:
        events: A trace with allocations.

    Returns:
        The most bytes by which memory ever exceeded that at the trace's start.
    """
    changes = [event for event in events if event.get("name") == "[memory]"]
    changes.sort(key=lambda event: event["ts"])
    sizes = [int(event["args"]["Bytes"]) for event in changes]  # negative where memory is freed
    return max(itertools.accumulate(sizes, initial=0))
