"""vLLM's own classes on two ranks, with the plugin loaded through its entry point."""

import gc
import importlib
import os
import re
import signal
import time

import pytest
import torch

from pynccl_lite.cluster.sharing import MULTI_RANK_VARIABLE
from pynccl_lite.errors import Error

from . import vllm_steps as steps
from .ranks import mark, our_lines, run_ranks, run_to_the_end
from .vllm_setup import prepare, shut_down, start, warm_up, worker_with

TIMEOUT = 3
LATE = TIMEOUT + 1.5
ON_A_GPU = pytest.param("cuda", marks=pytest.mark.gpu)
DEVICES = ["cpu", ON_A_GPU]


def plugin(mode="watch"):
    return {"PYNCCL_LITE_PLUGIN": mode, "PYNCCL_LITE_TIMEOUT": TIMEOUT, "PYNCCL_LITE_STARTUP_TIMEOUT": 90}


def assert_exited_and_named_rank_1(survivor, error):
    assert survivor.status == 1
    assert re.search(rf"failed on rank 0 of 2.* {error}: .*\nrank 1 is process ", survivor.output, re.DOTALL)
    assert "Traceback" not in survivor.output.partition("failed on rank 0")[2]  # we ended it, and no exception


def be_late(group):
    """Rank 1 is, by more than the timeout."""
    group.barrier()
    time.sleep(LATE * group.rank_in_group)


def calls_of(group):
    return group.device_communicator.pynccl_comm.history()


def serve_and_leave_out_a_step(rank, size, port, device, mode):
    tp = start(rank, size, port, device)
    # Ranks that share a GPU reach each other's memory only where NCCL knows that they do.
    has_kernels = mode == "low-latency" and MULTI_RANK_VARIABLE in os.environ
    print(f"kernels expected: {has_kernels}")

    def compile_slowly():
        be_late(tp)
        steps.eager_collectives(tp, device)
        sums = [call for call in calls_of(tp) if call["operation"] == "all_reduce"]
        assert (sums[-1].get("algorithm") == "low_latency") == has_kernels
        steps.sums_with_norms(tp, device)
        assert any(call["operation"] == "all_reduce_rms_norm" for call in calls_of(tp)) == has_kernels
        return steps.capture_decode(tp, device)

    decode = warm_up(compile_slowly)
    steps.move_experts(steps.new_group("eplb"), device)
    link = steps.link(rank, device)
    link.update(5)
    tp.barrier()
    link.close()
    tp.barrier()
    for step in range(1, 6):
        assert torch.equal(decode(step), steps.decoded(step))
    mark("stuck")
    if rank == 1:
        time.sleep(60)
    decode(6)
    mark("a token came out")


@pytest.mark.parametrize("mode", ["watch", "low-latency"])
@pytest.mark.parametrize("device", DEVICES)
def test_a_server_starts_slowly_serves_and_names_the_rank_that_leaves_out_a_step(device, mode):
    survivor, stuck = run_ranks(serve_and_leave_out_a_step, device, mode, env=plugin(mode), lost=[1])
    assert TIMEOUT <= survivor.time - survivor.time_of("stuck") < TIMEOUT + 4
    assert_exited_and_named_rank_1(survivor, "CollectiveTimeoutError")
    assert "a token came out" not in survivor.output

    (line,) = our_lines(survivor.output.partition("[stuck at")[0])
    assert f"{mode} mode in vLLM 0.35.0's tp group, 2 ranks" in line
    assert "timeout 3 s (90 s while starting), on failure exit." in line
    assert re.search("Turned off: .*fuse_allreduce_rms.* Not watched: .*torch.distributed", line)
    has_kernels = "kernels expected: True" in survivor.output
    assert ("using our low-latency kernels" in line) == has_kernels
    assert ("NOT our low-latency kernels" in line) == (mode == "low-latency" and not has_kernels)
    assert not our_lines(stuck.output.partition("[stuck at")[0])


def serve_and_be_killed(rank, size, port, device):
    tp = start(rank, size, port, device)
    decode = warm_up(lambda: steps.capture_decode(tp, device))
    tp.barrier()
    assert torch.equal(decode(1), steps.decoded(1))
    tp.barrier()
    if rank == 1:
        mark("killed")
        os.kill(os.getpid(), signal.SIGKILL)
    decode(2)
    mark("a token came out")


@pytest.mark.parametrize("device", DEVICES)
def test_a_killed_rank_is_named_long_before_the_default_timeout(device):
    survivor, killed = run_ranks(serve_and_be_killed, device, env={"PYNCCL_LITE_PLUGIN": "watch"}, lost=[1])
    assert survivor.time - killed.time_of("killed") < 6
    assert_exited_and_named_rank_1(survivor, "PeerLostError")
    assert "a token came out" not in survivor.output
    assert "timeout 120 s (3600 s while starting)" in survivor.output


def serve_beside_stock_vllm(rank, size, port, device):
    prepare(device)
    from vllm.config import ParallelConfig

    parallel = ParallelConfig(pipeline_parallel_size=2, distributed_executor_backend="mp")
    start(rank, size, port, device, parallel_config=parallel)
    replicas, link = steps.new_group("dp"), steps.link(rank, device)
    for communicator in replicas.device_communicator.pynccl_comm, link.group:
        assert communicator.available
        assert type(communicator).__module__.startswith("vllm." if rank else "pynccl_lite.")
    link.update(5)
    steps.eager_collectives(replicas, device)
    x = steps.values(rank, 0, device)
    graphs = [steps.capture(replicas, device, lambda: replicas.all_reduce(x))]
    for step in range(1, 4):
        x.copy_(steps.values(rank, step, device))
        assert torch.equal(graphs[0]().cpu(), steps.total(step))
    replicas.barrier()
    mark("served")
    link.close()
    shut_down(graphs.clear)


@pytest.mark.parametrize("device", [ON_A_GPU])  # vLLM's own communicator has no other
def test_a_replica_or_a_trainer_without_the_plugin_gets_right_sums_and_weights(device):
    ours, stock = run_to_the_end(serve_beside_stock_vllm, device, rank_env={0: plugin() | {"PYNCCL_LITE_TIMEOUT": 30}})
    (line,) = our_lines(ours.partition("[served at")[0])
    assert "errors name no rank" in line
    assert not our_lines(stock)


@pytest.mark.parametrize("device", [ON_A_GPU])
def test_a_tensor_parallel_rank_without_the_plugin_is_refused(device):
    ours, _ = run_ranks(start, device, rank_env={0: plugin()}, lost=[1])
    assert ours.status == 1
    assert "a rank of vLLM's tp group lacks the plugin" in ours.output


def fuse_norms(rank, size, port, device):
    tp = start(rank, size, port, device)
    tp.device_communicator.pynccl_comm.low_latency = True  # the host engine has the fused call, and no kernels
    warm_up(lambda: steps.sums_with_norms(tp, device))
    assert [call["operation"] for call in calls_of(tp)[-6:]] == ["all_reduce_rms_norm"] * 6

    from vllm.model_executor.layers.layernorm import RMSNorm
    from vllm.models.common.ops.fused_allreduce_rms_norm import fused_allreduce_rms_norm

    def unfused():
        x, norm = steps.values(rank, 1, device), RMSNorm(steps.HIDDEN, dtype=torch.bfloat16)
        compiled = torch.compile(fused_allreduce_rms_norm, fullgraph=True, backend="eager")
        for function, residual, its_norm in (
            (fused_allreduce_rms_norm, None, norm),
            (fused_allreduce_rms_norm, torch.zeros_like(x), RMSNorm(steps.HIDDEN, dtype=torch.float32)),
            (compiled, torch.zeros_like(x), norm),
        ):
            assert torch.equal(function(x.clone(), residual, its_norm)[1], steps.total(1))
            assert calls_of(tp)[-1]["operation"] == "all_reduce"

    warm_up(unfused)


def test_the_fused_norm_takes_what_it_can_and_leaves_the_rest_to_vllm():
    run_to_the_end(fuse_norms, "cpu", env=plugin("low-latency"))


def wait_long_and_shut_down(rank, size, port, device):
    tp = start(rank, size, port, device)
    from vllm.distributed.elastic_ep.elastic_execute import ElasticEPScalingExecutor

    pipeline, experts = steps.new_group("pp"), steps.new_group("eplb")
    link = steps.link(rank, device)
    be_late(tp)
    if rank:
        pipeline.send(steps.values(1, 0, device))
    else:
        assert torch.equal(pipeline.recv((steps.ROWS, steps.HIDDEN), torch.bfloat16), steps.values(1, 0, device))
    be_late(tp)
    steps.move_experts(experts, device)
    be_late(tp)
    link.update(1)

    def sum_late(*_):
        be_late(tp)
        steps.eager_collectives(tp, device)

    worker_with(reload_weights=sum_late).reload_weights(is_checkpoint_format=False)
    elastic = ElasticEPScalingExecutor.__new__(ElasticEPScalingExecutor)
    elastic.transfer_weights = sum_late
    elastic.execute("transfer_weights")

    pipeline.destroy()
    del link, experts  # with no call of destroy
    gc.collect()
    shut_down(lambda: time.sleep(0 if rank else LATE))
    if rank:  # as Ray ends a worker, with no exit hooks
        os._exit(0)
    time.sleep(1.5)


def test_no_false_alarm_from_long_waits_dropped_groups_or_a_shutdown():
    outputs = run_to_the_end(wait_long_and_shut_down, "cpu", env=plugin())
    assert [len(our_lines(output)) for output in outputs] == [1, 0]


def shut_down_in_a_step(rank, size, port, device):
    tp = start(rank, size, port, device)
    importlib.import_module("vllm.v1.executor.multiproc_executor")
    tp.barrier()
    mark("shutdown")
    if rank == 0:
        steps.eager_collectives(tp, device)
    shut_down()


def test_a_shutdown_that_finds_one_rank_a_step_ahead_does_not_hang():
    ahead, behind = run_ranks(shut_down_in_a_step, "cpu", env={"PYNCCL_LITE_PLUGIN": "watch"})
    assert_exited_and_named_rank_1(ahead, "PeerLostError")
    assert behind.status == 0
    assert max(ahead.time, behind.time) - ahead.time_of("shutdown") < 15


def lose_the_peer(rank, size, port, device, in_a_call):
    """Rank 1 is both the trainer and the other end of a group that fault tolerance lets vLLM do without."""
    prepare(device)
    from vllm.config import ParallelConfig, get_current_vllm_config

    parallel = ParallelConfig(pipeline_parallel_size=2, distributed_executor_backend="mp")
    start(rank, size, port, device, parallel_config=parallel).barrier()
    from vllm.distributed import get_pp_group

    get_pp_group().destroy()
    get_current_vllm_config().parallel_config.enable_fault_tolerance = True
    replicas = steps.new_group("dp")
    link = steps.link(rank, device)
    link.update(1)
    replicas.barrier()
    if rank:
        time.sleep(1)
        os.kill(os.getpid(), signal.SIGKILL)
    if not in_a_call:
        time.sleep(3)
        assert replicas.device_communicator.pynccl_comm.failure.ranks == [1]
    with pytest.raises(Error, match="rank 0"):  # the trainer's number in its own group
        link.update(2)
    link.close()
    mark("went on")


def test_a_server_outlives_an_idle_trainer_and_with_fault_tolerance_a_replica():
    survivor, _ = run_ranks(lose_the_peer, "cpu", False, env=plugin("low-latency"), lost=[1])
    assert survivor.status == 0
    assert survivor.output.count("so this process goes on") == 2
    assert re.search(r"'s pp group.*NOT our low-latency kernels \(they are for tensor", survivor.output)


def test_a_server_exits_if_its_trainer_dies_in_a_transfer():
    survivor, _ = run_ranks(lose_the_peer, "cpu", True, env=plugin(), lost=[1])
    assert survivor.status == 1
    assert "PeerLostError" in survivor.output
    assert "went on" not in survivor.output
    assert "Traceback" not in survivor.output.partition("PeerLostError")[2]
