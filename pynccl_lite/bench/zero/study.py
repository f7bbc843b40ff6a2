"""One rank's part in a study. Every rank builds the same report."""

import os
import platform
import socket
import time
from dataclasses import asdict
from typing import Any

import torch

from ... import __version__
from ...comm import Communicator
from ...comm.internal import NcclInfo, nccl_info
from ..report import label_for
from .checks import judge
from .measure import measure
from .plan import BATCH, CONFIGS, REPLICATES, Plan
from .report import Report
from .tables import tabulate
from .workload import RATES, prepare

_VARIABLES = "CUBLAS_WORKSPACE_CONFIG", "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "NVIDIA_TF32_OVERRIDE"


def study(comm: Communicator, plan: Plan) -> Report:
    torch.set_float32_matmul_precision("highest")
    if "OMP_NUM_THREADS" not in os.environ:  # or ranks that each take every core slow one another down
        neighbours = comm.all_gather_json(host := socket.gethostname()).count(host)
        torch.set_num_threads(max(1, min(torch.get_num_threads(), len(os.sched_getaffinity(0)) // neighbours)))
    nccl = nccl_info(comm)
    started = time.strftime("%Y-%m-%dT%H:%M:%S%z")
    recipe, reference = prepare(comm, plan)
    everyones = comm.all_gather_json(measure(comm, plan, recipe, reference))
    devices = comm.all_gather_json(_hardware(comm, nccl))
    shared = nccl is not None and len({device["uuid"] for device in devices}) < len(devices)
    label = label_for(comm.world_size, on_gpus=nccl is not None, shared=shared)
    manifest = {
        "started": started,
        "label": label,
        "engine": "nccl" if nccl else "host",
        "shared_gpu": shared,
        "versions": {
            "pynccl_lite": __version__,
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            "cuda": torch.version.cuda if nccl else None,
            "nccl": nccl.library.version if nccl else None,
        },
        "hardware": devices,
        "cublas_workspace_bytes": [rows["allocations"][0]["workspace_bytes"] for rows in everyones],
        "environment": {name: os.environ.get(name) for name in _VARIABLES}
        | {name: value for name, value in sorted(os.environ.items()) if name.startswith("NCCL_")},
        "workload": asdict(plan)
        | {"batch": BATCH, "model_bytes": plan.model_bytes, "dtype": "float32"}
        | {"float32_matmul_precision": torch.get_float32_matmul_precision()}
        | {"optimizer": "AdamW", "learning_rates": list(RATES), "eps": recipe.eps},
        "configs": [config._asdict() for config in CONFIGS],
        "replicates": [[config.name for config in order] for order in REPLICATES],
    }
    tables = tabulate(plan, everyones, label)
    return Report(plan, manifest, tables, judge(plan, tables))


def _hardware(comm: Communicator, nccl: NcclInfo | None) -> dict[str, Any]:
    host = {"rank": comm.rank, "hostname": socket.gethostname(), "threads": torch.get_num_threads()}
    if nccl is None:
        return host | {"name": f"{platform.machine()} CPU with {os.cpu_count()} cores"}
    memory = torch.cuda.get_device_properties(nccl.gpu.index).total_memory
    return host | {"name": nccl.gpu.name, "uuid": nccl.gpu.uuid, "memory_bytes": memory}
