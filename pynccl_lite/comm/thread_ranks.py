"""Setting up a thread as one of several ranks in one process, for `spawn(share_gpu="threads")`."""

import importlib
import importlib.util
import os
import sys
import threading

from ..cluster.sharing import MULTI_RANK_SINCE
from ..errors import ArgumentError
from ..nccl import Library
from ..nccl.settings import settings
from .arrays.device import make_current, open_gpu
from .arrays.streams import OwnStream, torch_with_cuda
from .backends.nccl.launch_gate import LaunchGate
from .options import MAX_CTAS, Options

_one_at_a_time = threading.Lock()


def enter(device: int, world_size: int, options: Options) -> None:
    """Give the calling thread its GPU and a stream of its own, for the rest of its life."""
    with _one_at_a_time:
        # Now, and not when the program does: it would find them on the default stream, which all ranks share.
        for library in ("torch", "cupy"):
            if importlib.util.find_spec(library):
                importlib.import_module(library)
        Library().require(MULTI_RANK_SINCE, 'share_gpu="threads"', ArgumentError)
        LaunchGate.threads = world_size
        gpu = open_gpu(device)
        make_current(gpu)
        if "maxCTAs" not in options.config and "NCCL_MAX_CTAS" not in settings():
            # The ranks' kernels wait for each other, so all their blocks must fit on the GPU at once, with room left.
            os.environ["NCCL_MAX_CTAS"] = str(max(1, min(MAX_CTAS, gpu.multiprocessors // 2) // world_size))
        stream = OwnStream(gpu)
        if torch := torch_with_cuda():
            torch.cuda.set_stream(stream.for_torch())
            # Or all ranks' backward passes would queue for the GPU's one autograd thread.
            torch.autograd.set_multithreading_enabled(False)
        if "cupy" in sys.modules:
            stream.for_cupy().__enter__()  # the end of any `with` block of a stream would undo `use`
