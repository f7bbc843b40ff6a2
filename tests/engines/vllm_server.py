"""What a trainer meets of `vllm serve`: its HTTP routes, its workers, their NCCL engine, and a Qwen3 that never runs.

The engine core is ours, and has no scheduler. On the CPU, so are CUDA's streams and the communicator.
"""

import os
import socket
from contextlib import ExitStack
from types import SimpleNamespace
from unittest import mock

import torch

import pynccl_lite as pl
from pynccl_lite.nccl.abi import UNIQUE_ID_BYTES

from ..programs import free_port
from .vllm_setup import prepare, start, worker_with

# Our Qwen3 never sums, and ranks that share a GPU cannot set these up.
ENVIRONMENT = {"VLLM_ALLREDUCE_USE_SYMM_MEM": 0, "VLLM_ALLREDUCE_USE_FLASHINFER": 0, "no_proxy": "127.0.0.1"}


def serve(rank, size, port, device, folder, http_port, weight_transfer=True):
    """Be one tensor-parallel worker, until a POST to /exit. Rank 0 also answers the requests."""
    worker = start_worker(rank, size, port, device, folder, weight_transfer)
    core = EngineCore(worker)
    if rank == 0:
        serve_http(core, http_port)
    while True:
        core.on_all_workers()


class Inspection:
    """What the tests add to a worker."""

    def spoil_weights(self):
        for parameter in self.model_runner.get_model().parameters():
            parameter.data.fill_(torch.nan)

    def save_weights(self, version):
        engine = self.weight_transfer_engine
        weights = {name: x.detach().cpu() for name, x in self.model_runner.get_model().named_parameters()}
        state = {"weights": weights, "communicator": type(engine.model_update_group).__module__}
        mode = "packed" if engine.packed else "unpacked"
        torch.save(state, f"{self.vllm_config.model_config.model}/served-{mode}-{version}-{self.rank}.pt")

    def exit(self):
        os._exit(0)


class EngineCore:
    """Hands `AsyncLLM`'s calls to the workers. A pause spoils their weights, and on resuming they save them."""

    def __init__(self, worker):
        self.worker = worker
        self.version = None

    def on_all_workers(self, method=None, **arguments):
        from vllm.distributed import get_world_group

        method, arguments = get_world_group().broadcast_object((method, arguments))
        if method in vars(Inspection):
            getattr(Inspection, method)(self.worker, **arguments)
        else:
            getattr(self.worker, method)(**arguments)

    async def collective_rpc_async(self, method, timeout, args, kwargs):
        self.on_all_workers(method, **kwargs or {})

    async def pause_generation_async(self, mode, clear_cache):
        assert clear_cache
        self.on_all_workers("spoil_weights")

    async def set_weight_version_async(self, version):
        self.version = version

    async def resume_scheduler_async(self):
        self.on_all_workers("save_weights", version=self.version)


def serve_http(core, port):
    import fastapi
    import uvicorn
    from vllm.entrypoints.rl.factories import register_rl_api_routers
    from vllm.entrypoints.serve.exception_handling.handlers.exception import exception_handler
    from vllm.v1.engine.async_llm import AsyncLLM

    app = fastapi.FastAPI()
    register_rl_api_routers(app)
    app.add_exception_handler(Exception, exception_handler)
    app.state.args = SimpleNamespace(log_error_stack=True)
    app.state.engine_client = client = AsyncLLM.__new__(AsyncLLM)
    client.engine_core, client.vllm_config = core, core.worker.vllm_config

    @app.post("/exit")
    async def end():
        core.on_all_workers("exit")

    with socket.create_server(("127.0.0.1", port)) as listener:
        uvicorn.Server(uvicorn.Config(app, access_log=False)).run([listener])


def start_worker(rank, size, port, device, folder, weight_transfer):
    """Return vLLM's GPU worker, with its share of the model in the folder."""
    prepare(device)
    from vllm import config
    from vllm.distributed.weight_transfer import WeightTransferEngineFactory
    from vllm.model_executor.model_loader import get_model
    from vllm.model_executor.models import ModelRegistry, qwen3

    ModelRegistry.register_model("Qwen3ForCausalLM", qwen3.Qwen3ForCausalLM)  # or a new process would import it
    qwen3.Attention = torch.nn.Identity  # the kernel, which has no weights
    options = {
        "model_config": config.ModelConfig(folder, skip_tokenizer_init=True, enforce_eager=True, max_model_len=64),
        "parallel_config": config.ParallelConfig(
            tensor_parallel_size=size, rank=rank, distributed_executor_backend="mp", disable_custom_all_reduce=True
        ),
        "weight_transfer_config": config.WeightTransferConfig(backend="nccl"),
    }
    start(rank, size, port, device, **options)
    if device == "cpu":
        receive_on_the_host()
    model = get_model(vllm_config=config.get_current_vllm_config())

    worker = worker_with(get_model=lambda: model, on_target_weights_replaced=lambda: None)
    vars(worker).update(  # as its constructor and load_model do
        rank=rank,
        weight_transfer_engine=None,
        _weight_update_active=False,
        _incomplete_weight_updates=set(),
        _kv_cache_reclaimable=False,
        _weight_update_kv_cache_loan=ExitStack(),
    )
    if weight_transfer:
        worker.weight_transfer_engine = WeightTransferEngineFactory.create_engine(
            options["weight_transfer_config"], worker.vllm_config, next(model.parameters()).device, model
        )
    return worker


# NCCL needs a GPU. On the CPU an id holds an address, where the host engine meets and then compares each call.


def host_id():
    return f"127.0.0.1:{free_port()}".encode().ljust(UNIQUE_ID_BYTES)


def join_on_the_host(uid, rank, world_size, device, **options):
    return pl.connect(uid.decode().strip(), rank, world_size, device="cpu", check=True, **options)


class HostCommunicator:
    disabled = False

    def __init__(self, uid, rank, world_size, device):
        self.comm = join_on_the_host(uid, rank, world_size, device)

    def broadcast(self, tensor, src, stream=None):
        self.comm.broadcast(tensor, src)

    def destroy(self):
        self.comm.abort()


def receive_on_the_host():
    from vllm.distributed.device_communicators.pynccl import PyNcclCommunicator
    from vllm.distributed.weight_transfer import packed_tensor

    PyNcclCommunicator.from_unique_id_bytes = HostCommunicator
    torch.accelerator = mock.MagicMock(max_memory_allocated=lambda: 0)
    torch.cuda.stream = torch.Event = mock.MagicMock()
    torch.Tensor.record_stream = lambda self, stream: None
    packed_tensor._get_streams = lambda device, count: [mock.Mock()] * count
