"""SGLang's own classes, with the plugin loaded through its entry point."""

import functools
import gc
import importlib
import logging.config
import os
import re
import signal
import sys
import time
from contextlib import contextmanager
from unittest import mock

import pytest
import torch

from pynccl_lite.cluster.sharing import MULTI_RANK_SINCE
from pynccl_lite.comm import internal
from pynccl_lite.nccl import Library

from ..jobs import ON_EACH_DEVICE
from . import sglang_layers, sglang_setup
from .ranks import mark, our_lines, run_ranks, run_to_the_end
from .stubs import stub

WATCH = {"PYNCCL_LITE_PLUGIN": "watch"}
LOW_LATENCY = {"PYNCCL_LITE_PLUGIN": "low-latency"}
COMMUNICATORS = "sglang.srt.distributed.device_communicators"


def values(rank, *shape, step=0):
    """Small integers, whose sums are exact in any order."""
    return torch.randint(-8, 8, shape, generator=torch.Generator().manual_seed(100 * step + rank)).float()


def total(size, *shape, step=0):
    return sum(values(rank, *shape, step=step) for rank in range(size))


def assert_equal(got, expected):
    torch.testing.assert_close(got.cpu(), expected, rtol=0, atol=0)


@contextmanager
def recorded(group, *ops):
    """A block that must make these calls on the group's communicator. Gives their records, once it has ended."""
    records, before = [], len(group.pynccl_comm.history())
    yield records
    records += group.pynccl_comm.history()[before:]
    assert [record["operation"] for record in records] == list(ops), records


def patiently(function, *args):
    """For first connections and captures under a short timeout. The scheduler's constructor has them in a server."""
    from pynccl_lite.compat.plugins.communicator import run_patiently

    return run_patiently(function, *args)


def capture(device, step):
    """Capture `step` as SGLang's graph runner does. Returns a function that replays it, and gives what it returned."""
    from sglang.srt.distributed import graph_capture

    with graph_capture() as context:
        step()
        if device == "cpu":  # which has no graphs
            return step
        torch.cuda.synchronize()
        torch.distributed.barrier()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=context.stream):
            result = step()

    def replay():
        graph.replay()
        return result

    return replay


# Collectives


def check_eager_calls(tp, rank, size, device):
    x, everyone = values(rank, 4, 6).to(device), [values(each, 4, 6) for each in range(size)]
    summed = total(size, 4, 6)
    with recorded(tp, "all_reduce", "all_reduce", "all_reduce"):
        assert_equal(tp.all_reduce(x.clone()), summed)
        assert_equal(tp.all_reduce(x.bfloat16().t()), summed.bfloat16().t())
        assert_equal(tp.all_reduce(x[0, 0].long()), summed[0, 0].long())
    assert tp.all_reduce(x[:0]).shape == (0, 6)  # an idle rank's batch
    with recorded(tp, *["all_gather"] * 5):
        assert_equal(tp.all_gather(x, dim=-1), torch.cat(everyone, -1))
        assert_equal(tp.all_gather(x > 0, dim=0), torch.cat(everyone) > 0)
        whole = x.repeat(size, 1)
        tp.all_gather_into_tensor(whole, whole.chunk(size)[rank])
        assert_equal(whole, torch.cat(everyone))
        parts = [torch.empty_like(x) for _ in range(size)]
        tp.all_gather(x, output_tensor_list=parts)
        assert_equal(torch.stack(parts), torch.stack(everyone))
        parts = [x.new_empty(each + 1, 6) for each in range(size)]
        tp.all_gather(x[: rank + 1], output_tensor_list=parts)
        assert_equal(torch.cat(parts), torch.cat([everyone[each][: each + 1] for each in range(size)]))
    with recorded(tp, *["reduce_scatter"] * 4):
        assert_equal(tp.reduce_scatter_along_dim(x, -1), summed.chunk(size, -1)[rank])
        whole = x.clone()
        tp.reduce_scatter_tensor(whole.chunk(size)[rank], whole)
        assert_equal(whole.chunk(size)[rank], summed.chunk(size)[rank])
        for rows in ([2, 2], [1, 3]):
            own = tp.reduce_scatter(x.new_empty(rows[rank], 6), list(x.split(rows)))
            assert_equal(own, summed.split(rows)[rank])
    with recorded(tp, "all_to_all", "broadcast", "broadcast"):
        out = torch.empty_like(x)
        tp.all_to_all_single(out, x)
        assert_equal(out, torch.cat([each.chunk(size)[rank] for each in everyone]))
        assert_equal(tp.broadcast(x.clone(), src=1), everyone[1])
        assert_equal(tp.broadcast(x.short(), src=0), everyone[0].short())


def check_compiled_calls(tp, rank, size, device):
    def step(x):
        parts = [torch.empty_like(x) for _ in range(size)]
        tp.all_gather(x, output_tensor_list=parts)
        return tp.all_gather(tp.all_reduce(x * 2), dim=0), tp.broadcast(x + 1, src=1), parts[0]

    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows in (3, 5):
        with recorded(tp, "all_gather", "all_reduce", "all_gather", "broadcast"):
            summed, copied, first = compiled(values(rank, rows, 8).to(device))
        assert_equal(summed, (2 * total(size, rows, 8)).repeat(size, 1))
        assert_equal(copied, values(1, rows, 8) + 1)
        assert_equal(first, values(0, rows, 8))


def check_layers_and_graphs(tp, rank, size, device, fuses):
    def check(kind, got, x):
        torch.testing.assert_close(got.cpu(), sglang_layers.expected(kind, size, x), rtol=1e-4, atol=1e-4)

    for kind, rows, is_fused in (("cast", 3, False), ("plain", 2049, False), ("gemma", 3, fuses), ("plain", 3, fuses)):
        layers, x = sglang_layers.Layers(kind, rank, device), values(0, rows, sglang_layers.WIDTH)
        with recorded(tp, *["all_reduce_rms_norm" if is_fused else "all_reduce"] * 3, "all_reduce"):
            check(kind, layers(x.to(device)), x)

    hidden, own = x.to(device), values(rank, 4, 64).to(device)
    replay = capture(device, lambda: (layers(hidden), tp.all_gather(tp.all_reduce(own + 1), dim=0)))
    for step in (1, 2, 3):
        hidden.copy_(x := values(0, *x.shape, step=step))
        own.copy_(values(rank, 4, 64, step=step))
        normed, gathered = replay()
        check("plain", normed, x)
        assert_equal(gathered, (total(size, 4, 64, step=step) + size).repeat(size, 1))
        assert_equal(tp.all_reduce(own.clone()), total(size, 4, 64, step=step))


def serve(rank, size, port, device, has_kernels):
    tp = sglang_setup.start(rank, size, port, device)
    with recorded(tp, "all_reduce") as records:
        tp.all_reduce(torch.ones(8, device=device))
    assert (records[0].get("algorithm") == "low_latency") == has_kernels, records
    fuses = has_kernels
    if device == "cpu" and os.environ["PYNCCL_LITE_PLUGIN"] == "low-latency":
        fuses = tp.pynccl_comm.low_latency = True  # the host engine has the fused norm too
    with torch.no_grad(), mock.patch.object(tp, "device_group", "not for torch.distributed"):
        check_eager_calls(tp, rank, size, device)
        mark("eager calls are right")
        check_layers_and_graphs(tp, rank, size, device, fuses)
        mark("layers and graphs are right")
        check_compiled_calls(tp, rank, size, device)
    time.sleep(2 * rank)  # one scheduler takes longer to release its memory
    importlib.import_module("sglang.srt.distributed.parallel_state").abort_distributed_environment()


def has_kernels(mode, device):
    """Ranks on one GPU can map each other's memory from this version of NCCL."""
    return mode == "low-latency" and device == "cuda" and Library().version_code >= MULTI_RANK_SINCE


@ON_EACH_DEVICE
@pytest.mark.parametrize("mode", ["watch", "low-latency"])
def test_collectives_are_ours_when_eager_compiled_and_replayed(mode, device):
    kernels = has_kernels(mode, device)
    first, second = run_to_the_end(serve, device, kernels, env={"PYNCCL_LITE_PLUGIN": mode})
    [line] = our_lines(first)  # and no report of a failure, though the ranks ended apart
    assert not our_lines(second)
    assert f"{mode} mode in SGLang 1.0.1's tp group, 2 ranks" in line
    assert "timeout 120 s" in line and "on failure exit" in line
    assert ("using our low-latency kernels" in line) == kernels
    assert ("NOT our low-latency kernels" in line) == (mode == "low-latency" and not kernels)


# What is replaced, and what is turned off

ALL_KERNELS = {"enable_mscclpp": True, "enable_torch_symm_mem": True, "flashinfer_allreduce_fusion_backend": "trtllm"}


def survey_kernels(rank, size, port, device, is_stock):
    """Ask for all of SGLang's kernels, with stand-ins for those that need GPUs, and see which it takes up."""
    sglang_setup.prepare()

    def module(name):
        return importlib.import_module(f"{COMMUNICATORS}.{name}")

    pool = importlib.import_module("sglang.srt.mem_cache.page_interleave_pool")  # it imports the class by name
    theirs = pool.PyNcclCommunicator
    module("custom_all_reduce").dispatch_custom_allreduce = mock.Mock()
    module("custom_all_reduce_v2").can_use_custom_all_reduce_v2 = lambda **_: True
    module("pcie_ipc_ar").PcieIpcCommunicator = mock.Mock()
    module("pymscclpp").PyMscclppCommunicator = mock.Mock()
    module("torch_symm_mem").TorchSymmMemCommunicator = mock.Mock()
    module("pynccl").NCCLLibrary = mock.Mock(side_effect=OSError)
    tp = sglang_setup.start(rank, size, port, device, **ALL_KERNELS)

    from sglang.srt.runtime_context import get_exec, override_platform

    with override_platform(is_cuda=True):
        gatherer = module("triton_symm_mem_ag").MultimemAllGatherer(max_tokens=8)
    workspace = module("symm_workspace")
    request = workspace.WorkspaceRequest(owner="test", push_slot_bytes=1024)
    with mock.patch.object(workspace, "_Workspace"), mock.patch.object(workspace, "WorkspaceLease"):
        lease = workspace.request_group_workspace(tp, request)
    in_use = {
        "custom": tp.ca_comm,
        "custom, for models": not get_exec().comm.disable_custom_all_reduce,
        "PCIe": tp.pcie_ipc_comm,
        "MSCCL++": tp.pymscclpp_comm,
        "symmetric memory": tp.torch_symm_mem_comm,
        "FlashInfer": tp._fi_workspace_hint,
        "FlashInfer's fusion": get_exec().comm.flashinfer_allreduce_fusion_backend,
        "multimem": gatherer.prebuild_pending,
        "workspace": lease,
        "pynccl": type(tp.pynccl_comm) is theirs,
        "pynccl, for KV pools": pool.PyNcclCommunicator is theirs,
    }
    assert {name: bool(each) for name, each in in_use.items()} == dict.fromkeys(in_use, is_stock)
    assert ("pynccl_lite.compat.plugins.sglang" not in sys.modules) == is_stock


@pytest.mark.parametrize("mode", [None, "watch"])
def test_its_own_kernels_are_turned_off_only_if_the_variable_is_set(mode):
    env = {"PYNCCL_LITE_PLUGIN": mode, "SGLANG_ENABLE_PCIE_IPC_ALLREDUCE": 1}
    outputs = run_to_the_end(survey_kernels, "cpu", mode is None, env=env)
    assert len(our_lines("".join(outputs))) == (mode is not None)


def load_twice(rank, size, port, device):
    from sglang.srt import plugins

    before = set(sys.modules)
    for _ in range(2):
        plugins._plugins_loaded = False
        plugins.load_plugins()
    assert not [name for name in sys.modules.keys() - before if name.startswith("sglang")]
    assert not torch.cuda.is_initialized()

    from sglang.srt.distributed.parallel_state import GroupCoordinator

    assert not hasattr(GroupCoordinator.destroy.__wrapped__, "__wrapped__")


def test_loading_imports_none_of_sglang_and_hooks_once():
    run_to_the_end(load_twice, "cpu", size=1, env=LOW_LATENCY)


def use_subgroups(rank, size, port, device):
    tp = sglang_setup.start(rank, size, port, device, ep_size=2, enable_deterministic_inference=True)

    from sglang.srt.distributed.device_communicators.pynccl import PyNcclCommunicator
    from sglang.srt.distributed.parallel_state import destroy_distributed_environment, destroy_model_parallel
    from sglang.srt.runtime_context import get_parallel

    experts = {get_parallel().moe_ep_group: (rank % 2, rank % 2 + 2), get_parallel().moe_tp_group: (rank, rank ^ 1)}
    for group, members in experts.items():
        with recorded(group, "all_reduce"):
            assert_equal(group.all_reduce(values(rank, 5)), sum(values(each, 5) for each in members))
    for_a_pool = PyNcclCommunicator(group=tp.cpu_group, device=tp.device)
    communicators = [for_a_pool.communicator, *(group.pynccl_comm.communicator for group in (tp, *experts))]
    assert all(map(internal.is_running, communicators))
    time.sleep(rank / 2)
    destroy_model_parallel()
    destroy_distributed_environment()
    assert not any(map(internal.is_running, communicators))


def test_expert_groups_are_watched_too_and_all_are_closed_with_their_groups():
    [line] = our_lines("".join(run_to_the_end(use_subgroups, "cpu", size=4, env=LOW_LATENCY)))
    assert "NOT our low-latency kernels (inference is to be deterministic" in line


# Refusals

CHANGES = {
    "method": "has a method gather that ours lacks",
    "parameter": "GroupCoordinator.all_gather has no parameter 'output_tensor_list'",
    "function": "is_symm_workspace_supported was not found",
    "switch": "set_mscclpp was not found",
    "kernel": "would sum past our communicator, with new_comm",
}


def start_changed(rank, size, port, device, change):
    sglang_setup.prepare()
    from sglang.srt.distributed import bootstrap, parallel_state
    from sglang.srt.distributed.device_communicators import pynccl, symm_workspace

    group = parallel_state.GroupCoordinator
    if change == "method":
        pynccl.PyNcclCommunicator.gather = lambda self: None
    elif change == "parameter":
        group.all_gather = lambda self, input_, dim: None
    elif change == "function":
        del symm_workspace.is_symm_workspace_supported
    elif change == "switch":
        assert bootstrap.set_mscclpp
        del parallel_state.set_mscclpp
    else:
        group.use_pynccl = property(None, lambda self, value: setattr(self, "new_comm", object()))
    sglang_setup.start(rank, size, port, device)


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_sglang_is_refused_at_the_start(change):
    [ended] = run_ranks(start_changed, "cpu", change, size=1, env=WATCH)
    assert ended.status == 1
    assert "the plugin cannot hook into SGLang 1.0.1" in ended.output and CHANGES[change] in ended.output


def start_with(rank, size, port, device, options):
    sglang_setup.start(rank, size, port, device, **options)


def test_elastic_ep_is_refused():
    [ended] = run_ranks(start_with, "cpu", {"elastic_ep_backend": "nixl"}, size=1, env=WATCH)
    assert ended.status == 1 and "elastic EP goes on when a rank is lost" in ended.output


def test_an_encoder_is_refused():
    [ended] = run_ranks(start_as_an_encoder, "cpu", size=1, env=WATCH)
    assert ended.status == 1 and "--encoder-only starts ranks that load no plugin" in ended.output


def start_as_an_encoder(rank, size, port, device):
    sglang_setup.prepare()
    with mock.patch("sglang.srt.runtime_context.get_disagg", lambda: mock.Mock(encoder_only=True)):
        sglang_setup.start(rank, size, port, device)


def import_rays_actor(rank, size, port, device):
    sglang_setup.import_scheduler()
    stub("ray")
    importlib.import_module("ray").remote = lambda actor: actor
    importlib.import_module("sglang.srt.plugins").load_plugins()
    importlib.import_module("sglang.srt.ray.engine")


def test_ray_is_refused():
    [ended] = run_ranks(import_rays_actor, "cpu", size=1, env=WATCH)
    assert ended.status == 1 and "load no plugin under Ray" in ended.output


def start_without_names(rank, size, port, device):
    with mock.patch.object(internal, "names_ranks", return_value=False):  # as on a GPU, when a peer is SGLang's own
        sglang_setup.start(rank, size, port, device)


def test_a_peer_that_lacks_the_plugin_is_refused():
    ended = run_ranks(start_without_names, "cpu", env=WATCH)
    assert [rank.status for rank in ended] == [1, 1]
    assert any("a rank of SGLang's tp group lacks the plugin" in rank.output for rank in ended)


# Ranks that are slow, stuck or dead


def scheduler_with(**bodies):
    """The real Scheduler needs a model. So these stand in for the methods that the plugin wraps."""
    module = sglang_setup.import_scheduler()
    for name, body in bodies.items():
        setattr(module.Scheduler, name, functools.wraps(getattr(module.Scheduler, name))(body))
    importlib.import_module("sglang.srt.plugins").load_plugins()
    gc.disable()  # with all of SGLang imported, one collection can outlast the timeout
    return module.Scheduler()


def broadcast_requests(rank):
    from sglang.srt.managers.scheduler_components.request_receiver import SchedulerRequestReceiver

    assert SchedulerRequestReceiver._broadcast_reqs_across_ranks(None, None if rank else ["hello"]) == ["hello"]


def exchange_batch_sizes(rank):
    from sglang.srt.managers.scheduler_components.dp_attn import MLPSyncBatchInfo
    from sglang.srt.runtime_context import get_parallel

    own = mock.Mock(num_dp_ranks=2, tp_size=1, cp_size=1)
    own._get_local_tensor = own._get_fallback_tensor = lambda device: torch.zeros(32, dtype=torch.int64)
    MLPSyncBatchInfo.all_gather(own, "cpu", get_parallel().tp_group.cpu_group)


def be_slow(rank, size, port, device, warm_batches):
    """Each slow phase is one sum, for which rank 1 is late."""
    module, groups = sglang_setup.import_scheduler(), []

    def add_up(late):
        time.sleep(2.5 * late * rank)
        assert_equal(groups[0].all_reduce(values(rank, 4)), total(size, 4))

    def construct(self):
        groups.append(sglang_setup.start(rank, size, port, device, watchdog_timeout=6))
        add_up(late=True)

    scheduler = scheduler_with(
        __init__=construct,
        run_batch=lambda self, late: add_up(late),
        _process_input_request=lambda self, request: add_up(late=isinstance(request, module.RpcReqInput)),
    )
    for batch in range(16):
        time.sleep(2.5 * (batch == 3) * rank)
        broadcast_requests(rank)
        scheduler.run_batch(late=batch == 15)
    scheduler._process_input_request(module.RpcReqInput(method="save_sharded_model"))
    time.sleep(7 * rank)
    broadcast_requests(rank)
    for batch in range(warm_batches):
        scheduler.run_batch(late=batch == 0)
    scheduler._process_input_request(module.FlushCacheReqInput())
    mark("warm")
    time.sleep(60 * rank)
    scheduler.run_batch(late=False)


@pytest.mark.parametrize(("warm_batches", "timeout"), [(16, 1), (15, 6)])
def test_slow_phases_do_not_trip_the_timeout_and_batches_do_before_sglang_gives_up(warm_batches, timeout):
    survivor, _ = run_ranks(be_slow, "cpu", warm_batches, env=WATCH | {"PYNCCL_LITE_TIMEOUT": 1}, lost=[1])
    assert survivor.status == 1
    assert timeout <= survivor.time - survivor.time_of("warm") < timeout + 4
    assert re.search(f"CollectiveTimeoutError.*within {timeout} s.*rank 1", survivor.output, re.DOTALL)


def hang_between_steps(rank, size, port, device, how, exchange):
    groups = []

    def construct(self):
        # What SGLANG_LOGGING_CONFIG_PATH may hold. It disables every logger that exists.
        logging.config.dictConfig({"version": 1, "root": {"level": "ERROR"}})
        groups.append(sglang_setup.start(rank, size, port, device))

    def run_batch(self):
        assert_equal(groups[0].all_reduce(values(rank, 4).to(device)), total(size, 4))

    scheduler = scheduler_with(__init__=construct, run_batch=run_batch)
    for _ in range(20):
        broadcast_requests(rank)
        scheduler.run_batch()
    groups[0].barrier()
    print(f"[pid {os.getpid()}]")
    mark("fault")
    if rank == 1:
        if how == "stopped":
            os.kill(os.getpid(), signal.SIGSTOP)
        time.sleep(100)
    globals()[exchange](rank)


@pytest.mark.parametrize(
    ("how", "exchange", "device"),
    [
        ("stopped", "broadcast_requests", "cpu"),
        ("stuck", "exchange_batch_sizes", "cpu"),
        pytest.param("stuck", "broadcast_requests", "cuda", marks=pytest.mark.gpu),
    ],
)
def test_a_rank_that_hangs_between_steps_is_named_whatever_the_logging_config(how, exchange, device):
    env = WATCH | {"PYNCCL_LITE_TIMEOUT": 3}
    survivor, hung = run_ranks(hang_between_steps, device, how, exchange, env=env, lost=[1])
    assert survivor.status == 1
    assert 3 <= survivor.time - survivor.time_of("fault") < 3 + 4
    assert "watch mode in SGLang" in survivor.output
    why = "did not answer" if how == "stopped" else "is not in it: alive but elsewhere"
    assert re.search(f"the schedulers' .* did not finish within 3 s\nrank 1 {why}", survivor.output)
    pid = re.search(r"\[pid (\d+)\]", hung.output)[1]
    assert f"\nrank 1 is process {pid} on " in survivor.output


def be_late_for_an_exchange(rank, size, port, device, options):
    def construct(self):
        sglang_setup.start(rank, size, port, device, **options)

    scheduler = scheduler_with(__init__=construct, run_batch=lambda self: None)
    for _ in range(16):
        scheduler.run_batch()
    time.sleep(2.5 * (rank % 2))
    from sglang.srt.managers.scheduler_components.request_receiver import SchedulerRequestReceiver

    receiver = mock.Mock(_split_work_and_control_reqs=lambda requests: ([], []))
    SchedulerRequestReceiver._broadcast_reqs_across_ranks(receiver, [])
    exchange_batch_sizes(rank)


@pytest.mark.parametrize(
    ("size", "options"),
    [
        (4, {"tp_size": 2, "pp_size": 2}),
        (2, {"attn_dp_size": 2, "enable_dp_attention_local_control_broadcast": True}),
    ],
    ids=["pipeline", "shards"],
)
def test_an_exchange_may_be_long_where_ranks_do_not_take_requests_together(size, options):
    outputs = run_to_the_end(be_late_for_an_exchange, "cpu", options, size=size, env=WATCH | {"PYNCCL_LITE_TIMEOUT": 1})
    assert len(our_lines("".join(outputs))) == 1


def wait_for_a_stage(rank, size, port, device):
    sglang_setup.start(rank, size, port, device, tp_size=1, pp_size=2)
    pipeline = importlib.import_module("sglang.srt.runtime_context").get_parallel().pp_group
    if rank == 0:
        time.sleep(3)
        pipeline.send(values(0, 4))
    else:
        assert_equal(pipeline.recv(torch.Size([4]), torch.float32), values(0, 4))


def test_a_pipeline_stage_may_wait_past_the_timeout():
    [line] = our_lines("".join(run_to_the_end(wait_for_a_stage, "cpu", env=WATCH | {"PYNCCL_LITE_TIMEOUT": 1})))
    assert "without tensor parallelism, so its collectives are NOT watched" in line


def lose_rank_one(rank, size, port, device, how):
    tp = sglang_setup.start(rank, size, port, device)
    x = values(rank, 4, 64).to(device)
    replay = patiently(capture, device, lambda: tp.all_reduce(x + 1))
    for _ in range(3):
        assert_equal(replay(), total(size, 4, 64) + size)
    tp.barrier()
    mark("fault")
    if rank == 1:
        if how == "killed":
            time.sleep(0.5)  # for the other to be in its replay
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(100)
    print("tokens:", replay().sum().item())


@pytest.mark.parametrize(
    ("how", "mode", "device"),
    [
        ("stuck", "watch", "cpu"),
        ("killed", "watch", "cpu"),
        pytest.param("stuck", "watch", "cuda", marks=pytest.mark.gpu),
        pytest.param("stuck", "low-latency", "cuda", marks=pytest.mark.gpu),
        pytest.param("killed", "low-latency", "cuda", marks=pytest.mark.gpu),
    ],
)
def test_a_rank_that_leaves_out_a_replay_is_named_and_the_other_exits(how, mode, device):
    timeout, error = (4, "CollectiveTimeoutError") if how == "stuck" else (30, "PeerLostError")
    env = {"PYNCCL_LITE_PLUGIN": mode, "PYNCCL_LITE_TIMEOUT": timeout}
    survivor, _ = run_ranks(lose_rank_one, device, how, env=env, lost=[1], seconds=120)
    assert survivor.status == 1
    assert re.search(rf"{error}.*\nrank 1 is process \d+ on .*, in SGLang's tp group\n", survivor.output, re.DOTALL)
    earliest = timeout if how == "stuck" else 0
    assert earliest - 0.5 <= survivor.time - survivor.time_of("fault") < earliest + 5
    assert "tokens:" not in survivor.output
