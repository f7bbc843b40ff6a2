"""The kernels' own source and all the Python around it, with the CPU standing in for the GPUs."""

import ctypes
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest

import pynccl_lite as pl
from pynccl_lite.cluster.deadline import Deadline
from pynccl_lite.comm import internal
from pynccl_lite.comm.arrays.layout import TORCH
from pynccl_lite.comm.backends.low_latency import build, grid
from pynccl_lite.comm.backends.low_latency.team import Team
from pynccl_lite.comm.backends.nccl.launch_gate import LaunchGate
from pynccl_lite.comm.backends.steps import Step
from pynccl_lite.comm.fault import announce
from pynccl_lite.comm.fault.announce import log
from pynccl_lite.cuda.module import Module
from pynccl_lite.nccl import DataType

from ....fakes import Stream
from ....fakes.emulation import Emulated, emulated_kernels, emulated_ranks
from ....jobs import ends_with, meet_as_threads, until
from . import checks

ENABLE = pl.Communicator.enable_low_latency


def ones(comm, shape=300, dtype="float32"):
    return Emulated(comm).put(np.ones(shape, dtype))


def team_of(comm):
    return comm._core.backend.team


def shorten_timeout(comm, seconds=0.5):
    team_of(comm).set_timeout(seconds)


def errors_of(on_all, function, kind=pl.Error):
    return on_all(lambda comm: pytest.raises(kind, function, comm).value)


@contextmanager
def launches():
    """The kernel and the number of blocks of each launch that is made ready meanwhile."""
    grids = []

    def launcher(module, kernel, blocks, *rest, real=Module.launcher):
        grids.append((kernel, blocks))
        return real(module, kernel, blocks, *rest)

    with mock.patch.object(Module, "launcher", launcher):
        yield grids


# Values


@pytest.mark.parametrize("size", [2, 3, 8])
def test_sums_are_exact_and_the_same_on_all_ranks(fake, size):
    two_shots = 400_004 if size == 3 else 66_004
    assert size == 2 or grid.is_two_shot(two_shots, size)
    sizes = 0, 2, 20, 512, 2052, two_shots, 4, 40_000, 16
    with emulated_ranks(fake, size) as on_all:
        on_all(ENABLE)
        assert len(set(on_all(lambda comm: checks.exact_sums(comm, Emulated(comm), sizes)))) == 1


@pytest.mark.parametrize("size", [2, 8])
def test_the_fused_norm(fake, size):
    shapes = (1,), (3, 7), (0, 64), (1, 1000), (2, 20, 1000), (1, 16384)
    with emulated_ranks(fake, size) as on_all:
        on_all(ENABLE)
        assert len(set(on_all(lambda comm: checks.fused_norms(comm, Emulated(comm), shapes)))) == 1


def test_the_norm_alone_follows_nccl(fake):
    with emulated_kernels(fake):
        comm = fake.comm(0, 1)
        xp = Emulated(comm)
        for shape, dtype in ((5, 33), "float64"), ((2, 20_000), "bfloat16"), ((0, 8), "float16"):
            (values,), before, weight = checks.norm_inputs(comm, shape, dtype)
            x, residual = comm.all_reduce_rms_norm(xp.put(values), xp.put(before), xp.put(weight), eps=1e-6)
            assert np.array_equal(xp.get(residual), values + before)
            checks.assert_normalized(xp.get(x), xp.get(residual), weight, 1e-6, 0)
            calls = fake.calls(("ncclAllReduce", "cuLaunchKernelEx"))
            assert calls[0][:4] == ("ncclAllReduce", x.data.ptr, x.data.ptr, values.size)
            assert len(calls) == 1 + bool(values.size)
        fake.set(FAKE_RESULT_ncclAllReduce=4)
        pytest.raises(pl.NcclError, comm.all_reduce_rms_norm, *(ones(comm) for _ in range(3)), eps=1)
        assert not fake.calls("cuLaunchKernelEx")


def test_ranks_delayed_at_random_never_take_another_calls_values(fake):
    def run(comm):
        xp, own, shared = Emulated(comm), np.random.default_rng(comm.rank), np.random.default_rng(9)
        for step in range(300):
            values = np.arange(shared.choice([1, 130, 700, 3000]), dtype="float32") + step
            time.sleep(own.choice([0, 0, 0, 0.003]))
            assert np.array_equal(xp.get(comm.all_reduce(xp.put(values * comm.rank))), values * 3)

    with emulated_ranks(fake, 3) as on_all, mock.patch.object(grid, "is_two_shot", lambda nbytes, _: nbytes > 1000):
        on_all(ENABLE)
        on_all(run)


# Which path a call takes


def test_only_bytes_type_and_op_choose_the_path(fake):
    with emulated_ranks(fake, 2) as on_all:
        comm = on_all.comms[0]
        early = comm.prepare("all_reduce", ones(comm))
        pytest.raises(pl.ArgumentError, comm.all_reduce, ones(comm), algorithm="low_latency").match("has not been call")
        early()
        assert "algorithm" not in comm.history()[-1]
        on_all(ENABLE, 1200)
        assert team_of(comm)._status.timeout_ns == 20e9
        fake.set(FAKE_SKIP_KERNELS=1)

        def path_of(call, *args, **kwargs):
            fake.calls()
            call(*args, **kwargs)
            ran = [name for name, *_ in fake.calls(("ncclAllReduce", "cuLaunchKernelEx"))]
            assert (
                ran[0] == {"nccl": "ncclAllReduce", "low_latency": "cuLaunchKernelEx"}[comm.history()[-1]["algorithm"]]
            )
            return comm.history()[-1]["algorithm"]

        assert path_of(early) == path_of(comm.all_reduce, ones(comm)) == "low_latency"
        assert path_of(comm.all_reduce, ones(comm), algorithm="nccl") == "nccl"
        for x, op, why in (
            (ones(comm, 301), "sum", "x has 1204 bytes, expected at most max_bytes, 1200"),
            (ones(comm, 4, "int32"), "sum", "x has dtype int32"),
            (ones(comm, 4, "complex64"), "sum", "x has dtype complex64"),
            (ones(comm), "avg", "op is 'avg'"),
        ):
            assert path_of(comm.all_reduce, x, op=op) == "nccl"
            pytest.raises(pl.ArgumentError, comm.all_reduce, x, op=op, algorithm="low_latency").match(why)
        pytest.raises(pl.ArgumentError, comm.all_reduce, ones(comm), algorithm="fast").match("'auto', 'nccl' or")

        on_all(ENABLE, 1 << 20)
        for hidden, expected in (16384, "low_latency"), (16385, "nccl"):
            assert path_of(comm.all_reduce_rms_norm, *(ones(comm, hidden) for _ in range(3)), eps=1) == expected
        insistent = comm.prepare("all_reduce", ones(comm), algorithm="low_latency")
        on_all(ENABLE, 8)
        assert path_of(early) == "nccl"
        pytest.raises(pl.ArgumentError, insistent).match("^all_reduce: .*expected at most max_bytes, 8")


def test_a_group_keeps_the_order_of_collectives_and_its_messages_together(fake):
    with emulated_ranks(fake, 2) as on_all:
        on_all(ENABLE)
        fake.set(FAKE_SKIP_KERNELS=1)
        comm = on_all.comms[0]
        calls = {
            "ours": lambda: comm.all_reduce(ones(comm)),
            "max": lambda: comm.all_reduce(ones(comm), op="max"),
            "send": lambda: comm.send(ones(comm), 1),
            "recv": lambda: comm.recv(ones(comm), 1),
            "even": lambda: comm.all_to_all(ones(comm), out=ones(comm)),
            "uneven": lambda: comm.all_to_all(ones(comm), out=ones(comm, 0), send_sizes=[0, 300], recv_sizes=[0, 0]),
        }
        for given, expected in (
            ("send max ours max recv", "( AllReduce ) ours ( AllReduce Send Recv )"),
            ("uneven ours", "( Send ) ours ( )"),
            ("ours uneven even", "ours ( Send AlltoAll )"),
            ("recv ours even", "ours ( Recv AlltoAll )"),
            ("even recv ours", "( AlltoAll ) ours ( Recv )"),
            ("recv max", "( Recv AllReduce )"),
        ):
            fake.calls()
            with comm.group():
                for name in given.split():
                    calls[name]()
            spelling = {"ncclGroupStart": "(", "ncclGroupEnd": ")", "cuLaunchKernelEx": "ours"}
            assert " ".join(spelling.get(name, name[4:]) for name, *_ in fake.calls(("nccl", "cuLaunch"))) == expected
        with pytest.raises(pl.ArgumentError, match="all_to_all after recv could deadlock"), comm.group():
            for name in "recv", "even", "ours":
                calls[name]()
        assert not fake.calls(("nccl", "cuLaunch"))


def test_a_group_over_two_communicators_is_judged_alike_whichever_runs_first(fake):
    with emulated_ranks(fake, 2) as on_all:
        on_all(ENABLE)
        fake.set(FAKE_SKIP_KERNELS=1)
        comm, other = on_all.comms[0], meet_as_threads(2)[0]

        def group(receiver):
            with comm.group(), other.group():
                comm.all_reduce(ones(comm))
                receiver.recv(ones(comm), 1)
                other.all_to_all(ones(comm), out=ones(comm))

        faults = other._core.faults
        for name in "0", "z":
            with mock.patch.object(faults, "identity", faults.identity._replace(name=name)):
                group(receiver=comm)
                pytest.raises(pl.ArgumentError, group, receiver=other).match("Make that call outside the group")


def test_nccl_on_a_side_stream_is_ordered_with_the_kernels_of_its_own_communicator(fake):
    def waits(comm):
        (side := internal.side_stream(8, [comm])).fork(7)
        fake.calls()
        with mock.patch.object(TORCH, "stream_reader", return_value=lambda: 7):
            internal.wait_for_side_stream(comm)
        side.note_joined(7)
        return fake.calls("cuStreamWaitEvent")

    with emulated_ranks(fake, 2) as on_all:
        assert waits(on_all.comms[0]) == []
        on_all(ENABLE)
        assert waits(on_all.comms[0]) == [("cuStreamWaitEvent", 7)]


def test_launches_on_two_streams_are_ordered_but_never_across_a_capture(fake):
    with emulated_ranks(fake, 2) as on_all:
        on_all(ENABLE)
        fake.set(FAKE_SKIP_KERNELS=1)
        comm = on_all.comms[0]
        x = ones(comm)

        def waits_on(stream):
            fake.calls()
            with Stream(stream):
                comm.all_reduce(x)
            return [stream for _, stream in fake.calls("cuStreamWaitEvent")]

        assert [waits_on(stream) for stream in (7, 7, 8, 7, 2, 2, 7)] == [[7], [], [8], [7], [2], [2], [7]]
        with pl.capture(comm):
            assert waits_on(comm.stream.ptr) == []
        assert waits_on(7) == []
        with mock.patch.multiple(team_of(comm)._gpu, capturing_now=lambda _: True, capture_id=lambda _: 99):
            assert [waits_on(stream) for stream in (7, 7, 8, 7)] == [[], [], [8], [7]]  # a capture that has forked


# Enabling


@pytest.mark.parametrize(
    ("variables", "why"),
    [
        ({"FAKE_UNREACHABLE": 1}, "on ranks 0, 1, NCCL cannot map all peers' memory"),
        ({"FAKE_SKIP_KERNELS": 1}, "failed their test on ranks 0, 1: all_reduce of 2051 float16 gave wrong values"),
        ({"FAKE_RESULT_cuLaunchKernelEx": 701}, "failed their test on ranks 0, 1: cuLaunchKernelEx: CUDA_ERROR_FAKE"),
    ],
)
def test_kernels_that_cannot_run_raise_on_all_ranks_and_leave_nccl_working(fake, variables, why):
    with emulated_ranks(fake, 2) as on_all:
        with mock.patch.dict("os.environ", {name: str(value) for name, value in variables.items()}):
            assert all(why in str(error) for error in errors_of(on_all, ENABLE))
        assert len(fake.calls("ncclCommWindowDeregister")) == 2
        on_all(lambda comm: comm.all_reduce(ones(comm)))
        assert len(fake.calls("ncclAllReduce")) == 2
        on_all(ENABLE)
        assert on_all(lambda comm: comm.all_reduce(ones(comm)).values[0]) == [2, 2]


def test_the_self_test_runs_every_kernel_under_its_own_deadline_and_checks_the_norm(fake):
    deadlines = set()

    def compile_with_a_wrong_eps(team, step, two_shot, real=Team.compile):
        deadlines.add(team._status.timeout_ns)
        return real(team, step._replace(norm=step.norm and step.norm._replace(eps=50)), two_shot)

    with emulated_ranks(fake, 2) as on_all, mock.patch.object(Team, "compile", compile_with_a_wrong_eps):
        with launches() as grids:
            errors = errors_of(on_all, ENABLE)
        assert all("all_reduce_rms_norm of 3000 float16 gave wrong values" in str(error) for error in errors)
    assert deadlines == {5e9} and len({kernel for kernel, _ in grids}) == 2 * 2 * 3


@pytest.mark.parametrize("threads", [0, 8])
def test_a_large_sum_takes_two_shots_and_leaves_room_for_all_thread_ranks(fake, threads):
    with emulated_ranks(fake, 3) as on_all, mock.patch.object(LaunchGate, "threads", threads):
        on_all(ENABLE)
        with launches() as grids:
            on_all(lambda comm: comm.all_reduce(ones(comm, 120_000)))
        ((kernel, blocks),) = set(grids)
        assert kernel == "two_shot_all_reduce_float32"
        assert 0 < blocks <= max(1, team_of(on_all.comms[0])._gpu.multiprocessors // (threads or 2))


def test_what_one_rank_lacks_is_raised_on_all(fake):
    real = build.all_reduce_module

    def only_on_rank_0(gpu, rank, world_size):
        if rank:
            raise pl.Error("NVRTC was not found")
        return real(gpu, rank, world_size)

    with emulated_ranks(fake, 2) as on_all:
        with mock.patch.object(build, "all_reduce_module", only_on_rank_0):
            text = "enable_low_latency: on rank 1, NVRTC was not found"
            assert list(map(str, errors_of(on_all, ENABLE))) == [f"{text}\nthis error is due to rank 1", text]
        differing = errors_of(on_all, lambda comm: ENABLE(comm, 8 + comm.rank), pl.MismatchError)
        assert "rank 1 has max_bytes=9, but rank 0 has max_bytes=8" in str(differing[0])
        with mock.patch.object(on_all.comms[1]._core.dispatcher.windows, "registered_names", lambda: ["one more"]):
            assert "one more" in str(errors_of(on_all, ENABLE, pl.MismatchError)[0])
        for wrong in (0, True, 1.5, 2**30 + 1):
            refused = errors_of(on_all, lambda comm, wrong=wrong: ENABLE(comm, wrong if comm.rank else None))
            assert all(f"max_bytes is {wrong}, expected None or an integer" in str(error) for error in refused)
        with mock.patch.object(on_all.comms[1]._core.backend.library, "version_code", 22809):
            assert all("needs NCCL 2.29.2 or later" in str(error) for error in errors_of(on_all, ENABLE))
        with mock.patch.object(on_all.comms[0]._core.backend.gpu, "compute_major", 7):
            assert all("compute capability 8.0" in str(error) for error in errors_of(on_all, ENABLE))


@pytest.mark.host
@pytest.mark.sizes(2)
def test_the_cpu_has_no_kernels(comm):
    pytest.raises(pl.Error, comm.enable_low_latency).match("the communicator is on the CPU, expected a GPU")
    assert comm.all_reduce(np.ones(1), algorithm="nccl").tolist() == [2]


# Failing


@pytest.mark.parametrize("options", [{}, {"watch": False}, {"bare_id": True}], ids=str)
def test_an_absent_rank_is_named_and_results_are_nan(fake, options):
    def wait_in_vain(comm):
        x = ones(comm, 100_000)  # two shots, in which ranks also wait for an owner that is only a victim
        with ends_with(pl.CollectiveTimeoutError, 10, [2], after=0.5):
            comm.all_reduce(x)
            comm.synchronize()
        assert np.isnan(x.values).all()

    with emulated_ranks(fake, 3, **options) as on_all:
        on_all(ENABLE)
        on_all(shorten_timeout)
        on_all(lambda comm: comm.rank == 2 or wait_in_vain(comm))


def unseen_launch(comm, x):
    """Like a replay of a plain graph."""
    bind = team_of(comm).compile(Step("AllReduce", x.values.size, DataType.float32))
    return lambda: bind(x.data.ptr, x.data.ptr, 0)()


def test_the_watchdog_hears_of_a_launch_that_it_never_saw_and_later_ones_return_at_once(fake):
    with emulated_ranks(fake, 2) as on_all:
        on_all(ENABLE)
        comm = on_all.comms[1]
        shorten_timeout(comm)
        unseen_launch(comm, ones(comm))()
        shorten_timeout(comm, 60)
        began = time.monotonic()
        unseen_launch(comm, larger := ones(comm, 5000))()
        assert time.monotonic() - began < 5 and np.isnan(larger.values).all()
        until(lambda: all(each.failure for each in on_all.comms))
        assert [each.failure.ranks for each in on_all.comms] == [[0], [0]]
        assert "heard nothing from rank 0" in str(comm.failure) and "suspect" not in str(comm.failure)
        pytest.raises(pl.CollectiveTimeoutError, comm.close)  # the program had not been told


@pytest.mark.parametrize("lengths", [[300], [300, 299]], ids=["absent", "mismatched"])
def test_with_on_failure_exit_no_kernel_ends_before_the_process_would(fake, lengths):
    events = []

    def replay(comm):
        if comm.rank < len(lengths):
            unseen_launch(comm, ones(comm, lengths[comm.rank]))()
            events.append("kernel ended")

    def exit_slowly(failure):
        time.sleep(0.5)  # as when the record goes to a slow disk
        events.append("exit")

    exit_process = mock.patch.object(announce, "exit_process", exit_slowly)
    with (
        exit_process,
        mock.patch("pynccl_lite.timing.ANNOUNCE_WAIT", 0),
        emulated_ranks(fake, 2, on_failure="exit") as on_all,
    ):
        on_all(ENABLE)
        on_all(shorten_timeout)
        on_all(replay)
    assert events == ["exit"] * 2 + ["kernel ended"] * len(lengths)


def test_a_kernel_that_holds_its_stream_has_a_deadline(fake):
    with mock.patch("pynccl_lite.timing.EXIT_HOLD", 0.5), emulated_ranks(fake, 2, on_failure="exit") as on_all:
        on_all(ENABLE)
        comm = on_all.comms[0]
        comm._core.backend.watchdog.stop()  # as when C code holds the GIL
        shorten_timeout(comm, 0.1)
        began = time.monotonic()
        unseen_launch(comm, ones(comm))()
        assert 0.6 <= time.monotonic() - began < 5
        with mock.patch.object(announce, "exit_process"):
            pytest.raises(pl.CollectiveTimeoutError, comm.synchronize)
            until(lambda: on_all.comms[1].failure)
            on_all(pl.Communicator.abort)


def test_a_deadline_of_the_host_makes_the_kernel_name_the_rank(fake):
    with emulated_ranks(fake, 2, bare_id=True) as on_all, ThreadPoolExecutor() as gpu:
        on_all(ENABLE)
        comm = on_all.comms[0]
        gpu.submit(unseen_launch(comm, ones(comm)))
        fake.set(FAKE_BUSY=1)
        patient = mock.patch("pynccl_lite.timing.KERNEL_ANSWER_WAIT", 5)  # the emulation is slow
        with patient, ends_with(pl.CollectiveTimeoutError, 5, [1], "heard nothing from rank 1 within 0.3 s"):
            comm.synchronize(timeout=0.3)
        fake.set(FAKE_BUSY=0)


@pytest.mark.parametrize("bare_id", [False, True])
@pytest.mark.parametrize(
    "odd", [(299, "float32"), (0, "float32"), (9000, "float32"), (600, "float16"), "fused"], ids=str
)
def test_ranks_that_differ_get_a_mismatch_and_only_nan(fake, odd, bare_id):
    def call(comm):
        x = ones(comm, *odd) if comm.rank == 1 and odd != "fused" else ones(comm)
        with ends_with(pl.MismatchError, 10, [1], "all_reduce of 300 float32"):
            if comm.rank == 1 and odd == "fused":
                comm.all_reduce_rms_norm(x, ones(comm), ones(comm), eps=1)
            else:
                comm.all_reduce(x)
            comm.synchronize()
        assert np.isnan(x.values).all()

    with emulated_ranks(fake, 3, bare_id) as on_all:
        on_all(ENABLE)
        on_all(call)


def test_a_rank_that_goes_to_nccl_alone_is_found_by_comparing_calls(fake):
    with emulated_ranks(fake, 2) as on_all:
        on_all(ENABLE, 1200)
        first, second = on_all.comms
        second.all_reduce(ones(second, 301))
        shorten_timeout(first)
        with ends_with(pl.CollectiveTimeoutError, 10, [1], r"300 float32 \(sum\) by low_latency\n.*301 .* by nccl"):
            first.all_reduce(ones(first))
            first.synchronize()


def is_running(comm):
    return ctypes.c_uint.from_address(team_of(comm)._pointers.state + 32).value & 1


def test_a_wait_ends_when_a_peer_is_known_to_have_gone(fake):
    with emulated_ranks(fake, 2) as on_all, ThreadPoolExecutor() as gpu:
        on_all(ENABLE)
        comm, peer = on_all.comms
        kernel = gpu.submit(unseen_launch(comm, x := ones(comm)))
        until(lambda: is_running(comm))
        peer.abort()
        kernel.result(timeout=5)  # and not the communicator's 20 s
        assert np.isnan(x.values).all() and isinstance(comm.failure, pl.PeerLostError)
        pytest.raises(pl.PeerLostError, comm.close)  # the program had not been told


@pytest.mark.parametrize("leaving", [0, 1])
def test_a_launch_that_the_host_never_saw_does_not_wait_for_a_rank_that_has_closed(fake, leaving):
    with emulated_ranks(fake, 2) as on_all:
        on_all(ENABLE)
        comm = on_all.comms[1 - leaving]
        on_all.comms[leaving].close()
        with ends_with(pl.PeerLostError, 8, [leaving], "had closed or exited"):  # and not the communicator's 20 s
            unseen_launch(comm, x := ones(comm))()
            comm.synchronize()
        assert np.isnan(x.values).all()


def test_a_failure_that_only_the_exit_finds_counts_as_garbage(fake):
    with emulated_ranks(fake, 2, watch=False) as on_all:
        on_all(ENABLE)
        comm = on_all.comms[0]
        shorten_timeout(comm, 0.1)
        unseen_launch(comm, ones(comm))()
        comm._core.shutdown.begin_exit(Deadline(5))
        assert isinstance(comm.failure, pl.CollectiveTimeoutError) and comm._core.faults.has_unreported_garbage()


def test_a_launch_beside_another_is_refused(fake):
    with emulated_ranks(fake, 2) as on_all, ThreadPoolExecutor() as gpu:
        on_all(ENABLE)
        comm = on_all.comms[0]
        first = gpu.submit(unseen_launch(comm, x := ones(comm)))
        until(lambda: is_running(comm))
        unseen_launch(comm, y := ones(comm))()
        first.result(timeout=5)
        assert np.isnan(x.values).all() and np.isnan(y.values).all()
        pytest.raises(pl.Error, comm.synchronize).match("began while another low-latency kernel")


def inboxes(team):
    return [ctypes.string_at(address, 4096) for address in team._pointers.inboxes[:2]]


def test_a_replay_after_a_healthy_close_touches_no_window(fake):
    with emulated_ranks(fake, 2) as on_all:
        on_all(ENABLE)
        comm = on_all.comms[0]
        team, replay = team_of(comm), unseen_launch(comm, x := ones(comm))
        on_all(pl.Communicator.close)
        before = inboxes(team)
        replay()
        assert np.isnan(x.values).all() and inboxes(team) == before


@pytest.mark.parametrize("end", [pl.Communicator.close, pl.Communicator.abort])
def test_no_kernel_touches_a_window_once_nccl_may_unmap_it(fake, end):
    still_running, real = [], Team.retire
    retired = threading.Event()

    def retire(team):
        cut_short = real(team)
        still_running.append(is_running(comm))
        assert "ncclCommWindowDeregister" not in fake.unread() and "ncclGroupEnd" not in fake.unread()
        retired.set()
        return cut_short

    with emulated_ranks(fake, 2, bare_id=True) as on_all, ThreadPoolExecutor() as gpu:
        on_all(ENABLE)
        comm = on_all.comms[0]
        replay = unseen_launch(comm, later := ones(comm))
        gpu.submit(unseen_launch(comm, ones(comm)))
        until(lambda: is_running(comm))
        fake.calls()
        with mock.patch.object(Team, "retire", retire), mock.patch.object(log, "error") as logged:
            end(comm)
            assert retired.wait(10) and still_running == [0]
        assert logged.call_count == (end is pl.Communicator.close)
        before = inboxes(team_of(comm))
        replay()
        assert np.isnan(later.values).all() and inboxes(team_of(comm)) == before
