"""What a vLLM worker does with its groups, for two ranks. Results are checked against plain arithmetic."""

import torch

from ..programs import free_port

ROWS, HIDDEN = 4, 256


def values(rank, step, device):
    """Small integers, whose sums are exact in bfloat16."""
    generator = torch.Generator().manual_seed(1000 * step + rank)
    return torch.randint(-30, 30, (ROWS, HIDDEN), generator=generator).to(device, torch.bfloat16)


def total(step):
    return values(0, step, "cpu") + values(1, step, "cpu")


def eager_collectives(tp, device):
    rank = tp.rank_in_group
    x = values(rank, 0, device)
    assert torch.equal(tp.all_reduce(x).cpu(), total(0))
    assert torch.equal(tp.all_gather(x, -1).cpu(), torch.cat([values(0, 0, "cpu"), values(1, 0, "cpu")], -1))
    assert torch.equal(tp.reduce_scatter(x, 0).cpu(), total(0).chunk(2)[rank])
    assert torch.equal(x.cpu(), values(rank, 0, "cpu"))


def capture(tp, device, function):
    """Return what replays the function, and gives its result. On the CPU that is the function itself."""
    from vllm.distributed import graph_capture

    with graph_capture(tp.device) as context:
        function()
        if device == "cpu":
            return function
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=context.stream):
            result = function()
    torch.cuda.synchronize()

    def replay():
        graph.replay()
        return result

    return replay


def capture_decode(tp, device):
    """Return a function of the step's number, which replays two sums in a row."""
    from vllm.distributed import tensor_model_parallel_all_reduce as all_reduce

    x = values(tp.rank_in_group, 0, device)
    replay = capture(tp, device, lambda: all_reduce(all_reduce(x) + 1))

    def decode(step):
        x.copy_(values(tp.rank_in_group, step, device))
        return replay().cpu()

    return decode


def decoded(step):
    return 2 * (total(step) + 1)


def sums_with_norms(tp, device):
    """Both of the functions with which a model that is not compiled sums and then normalises."""
    from vllm.model_executor.layers.fused_allreduce_gemma_rms_norm import fused_allreduce_gemma_rms_norm
    from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm
    from vllm.models.common.ops.fused_allreduce_rms_norm import fused_allreduce_rms_norm

    weight = torch.linspace(-0.5, 1.5, HIDDEN).bfloat16()
    expected_residual = (total(1) + values(0, 2, "cpu")).double()
    normalised = expected_residual / (expected_residual.square().mean(-1, keepdim=True) + 30).sqrt()
    for function, kind, offset in (
        (fused_allreduce_rms_norm, RMSNorm, 0),
        (fused_allreduce_gemma_rms_norm, GemmaRMSNorm, 1),
    ):
        norm = kind(HIDDEN, eps=30.0).to(device, torch.bfloat16)  # an eps large enough to show
        norm.weight.data.copy_(weight)
        x, residual = values(tp.rank_in_group, 1, device), values(0, 2, device)
        with torch.no_grad():
            replay = capture(tp, device, lambda f=function, x=x, r=residual, n=norm: f(x.clone(), r.clone(), n))
            results = [replay(), function(x.clone(), residual, norm)]
        for out, new_residual in results:
            assert torch.equal(new_residual.cpu().double(), expected_residual)
            expected = normalised * (weight.double() + offset)
            torch.testing.assert_close(out.cpu().double(), expected, rtol=0.02, atol=1e-3)
        if kind is GemmaRMSNorm:
            assert torch.equal(residual.cpu(), values(0, 2, "cpu"))


def new_group(name):
    from vllm.distributed.parallel_state import init_model_parallel_group

    return init_model_parallel_group([[0, 1]], 0, "gloo", group_name=name)


def move_experts(group, device):
    """EPLB reverses the order of four experts, whose weights are column-major."""
    from vllm.distributed.eplb.eplb_communicator import PyNcclEplbCommunicator
    from vllm.distributed.eplb.rebalance_execute import rearrange_expert_weights_inplace

    rank = group.rank_in_group
    experts = torch.arange(4 * 3 * 5.0).view(4, 3, 5)
    own = experts.chunk(2)[rank].to(device, copy=True).transpose(1, 2)
    communicator = PyNcclEplbCommunicator(group.device_communicator.pynccl_comm)
    old, new = torch.tensor([[0, 1, 2, 3]]), torch.tensor([[3, 2, 1, 0]])
    rearrange_expert_weights_inplace(old, new, [[own]], [torch.empty_like(own)], group.cpu_group, communicator)
    assert torch.equal(own.cpu(), experts.flip(0).chunk(2)[rank].transpose(1, 2))


class Trainer:
    """The sending end of a weight transfer, as its rank 0."""

    def __init__(self, port, device):
        from vllm.distributed.weight_transfer.nccl_common import trainer_init

        self.device = device
        self.group = trainer_init({"master_address": "127.0.0.1", "master_port": port, "world_size": 2})

    def update(self, step):
        weight = values(0, step, self.device)
        self.group.broadcast(weight, 0)
        weight.cpu()  # waits for it

    def close(self):
        self.group.destroy()


class Receiver:
    """The server's end. Its worker must be rank 0 of vLLM's own groups."""

    def __init__(self, port, device):
        from vllm.config import WeightTransferConfig, get_current_vllm_config
        from vllm.distributed.weight_transfer import nccl_engine

        self.loaded = {}
        model = torch.nn.Module()
        model.load_weights = self.loaded.update
        self.engine = nccl_engine.NCCLWeightTransferEngine(
            WeightTransferConfig(), get_current_vllm_config(), torch.device(device), model
        )
        self.engine.init_transfer_engine(
            nccl_engine.NCCLWeightTransferInitInfo(
                master_address="127.0.0.1", master_port=port, rank_offset=1, world_size=2
            )
        )
        self.group = self.engine.model_update_group

    def update(self, step):
        from vllm.distributed.weight_transfer.nccl_engine import NCCLWeightTransferUpdateInfo

        self.engine.receive_weights(NCCLWeightTransferUpdateInfo(["w"], ["bfloat16"], [[ROWS, HIDDEN]]))
        assert torch.equal(self.loaded["w"].cpu(), values(0, step, "cpu"))

    def close(self):
        self.engine.shutdown()


def link(rank, device):
    """Rank 1 also plays the trainer of rank 0."""
    from vllm.distributed import get_world_group

    port = get_world_group().broadcast_object(free_port(), src=1)
    return Trainer(port, device) if rank else Receiver(port, device)
