"""Reading the events of a torch.profiler trace in Chrome's format."""

import itertools
import re
from collections import defaultdict
from typing import Any

Events = list[dict[str, Any]]

_NCCL_KERNEL = re.compile(r"\bnccl\w*?Kernel_?([A-Za-z]*)")


def nccl_kernels(events: Events) -> dict[str, list[float]]:
    """Each kernel's milliseconds, under its operation as the call record spells it."""
    found = defaultdict(list)
    for event in events:
        if event.get("cat") == "kernel" and (match := _NCCL_KERNEL.search(event["name"])):
            found[re.sub(r"\B(?=[A-Z])", "_", match[1]).lower() or "unnamed"].append(event["dur"] / 1e3)
    return dict(found)


def memory_growth(events: Events) -> int:
    """The most bytes by which allocations ever exceeded what was freed."""
    changes = sorted((event for event in events if event.get("name") == "[memory]"), key=lambda event: event["ts"])
    return max(itertools.accumulate((int(event["args"]["Bytes"]) for event in changes), initial=0))
