"""`pynccl-lite bench --algorithm`."""

import csv
import ctypes
import functools
import itertools
import json
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from pynccl_lite import Communicator, Error, cuda
from pynccl_lite.bench import algorithms, hardware, measure
from pynccl_lite.bench.algorithms import RaceSettings, contenders
from pynccl_lite.bench.algorithms.measure import run_race
from pynccl_lite.bench.algorithms.recommendation import recommend
from pynccl_lite.bench.algorithms.settings import size_range
from pynccl_lite.bench.buffers import SweepBuffers
from pynccl_lite.cluster.launch.placement import Placement
from pynccl_lite.cluster.sharing import MULTI_RANK_SINCE, Sharing
from pynccl_lite.comm import internal
from pynccl_lite.comm.arrays.streams import OwnStream
from pynccl_lite.comm.backends.host.backend import HostBackend
from pynccl_lite.comm.backends.nccl.launch_gate import LaunchGate
from pynccl_lite.comm.backends.nccl.memory import Allocation
from pynccl_lite.comm.backends.nccl.windows import RegistrationKey
from pynccl_lite.nccl.abi import SIGNATURES

from ..fakes import Array, Stream
from ..fakes.emulation import emulated_ranks
from ..jobs import needs_nccl
from .test_command import bench, bench_as_a_job, bench_here, rows
from .test_sharing import as_if_on_gpu, noting_spans

ALL = ["nccl", "windows", "low_latency"]

# The recommendation


@pytest.mark.parametrize(
    ("ours", "max_bytes", "reason"),
    [
        ([4, 5, 11, 30], 2048, "up to 2048 bytes, and slower at 4096"),
        ([4, 11, 9, 9], 1024, "up to 1024 bytes, and slower at 2048"),  # later wins do not make up for a loss
        ([10, 10, 10, 10.01], 4096, "slower at 8192"),  # a tie is no loss
        ([4, 5, 6, 7], 8192, "up to the largest size tried"),
        ([11, 12, 13, 14], None, "slower than nccl at every size tried"),
        ([11, 12, 9, 9], None, "smallest size tried, 1024 bytes, and first wins at 4096"),
        ([9], 1024, "up to the largest size tried"),
        ([11], None, "at every size tried"),
    ],
)
def test_max_bytes_ends_before_the_first_loss(ours, max_bytes, reason):
    recommendation = recommend([(1024 << step, 10, own) for step, own in enumerate(ours)])
    assert recommendation.max_bytes == max_bytes
    assert reason in recommendation.reason
    assert recommendation.call == (max_bytes and f"comm.enable_low_latency(max_bytes={max_bytes})")


# The flags


def settings_for(flags, gpus=2):
    with mock.patch.object(cuda, "device_count", lambda: gpus), mock.patch.object(algorithms, "run") as run:
        bench_here(flags)
    return run.call_args.args[0]


@pytest.mark.parametrize(
    ("text", "names"),
    [("all", ALL), ("low-latency,nccl", ["nccl", "low_latency"]), ("windows,windows", ["windows"])],
)
def test_names(text, names):
    race = settings_for(f"all_reduce --algorithm={text}")
    assert (race.algorithms, race.named) == (names, text != "all")


@pytest.mark.parametrize(
    ("flags", "iters", "replays", "turns"),
    [
        ("", 100, 10, 5),
        ("-G 0", 1000, 0, 5),
        ("--share-gpu=threads", 100, 10, 5),
        ("--share-gpu", 20, 1, 5),
        ("--device cpu", 20, 0, 5),
        ("-n 20 -G 3 -N 1", 20, 3, 1),
    ],
)
def test_the_iterations_suit_the_ranks(flags, iters, replays, turns, monkeypatch):
    monkeypatch.setenv("NCCL_TESTS_MIN_BW", "not read")
    sweep = settings_for(f"--algorithm all {flags}").sweep
    assert (sweep.iters, sweep.graph_launches, sweep.cycles) == (iters, replays, turns)


@pytest.mark.parametrize(
    ("flags", "kibibytes"),
    [
        ("", [1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192]),
        ("-e 4K", [1, 2, 4]),
        ("-e 512", [0.5]),
        ("-b 2M", [2048, 4096, 8192]),
        ("-b 16M", [16384]),
        ("-f 64", [1, 64, 4096]),
        ("-b 64K -e 128K -i 32K", [64, 96, 128]),
    ],
)
def test_sizes(flags, kibibytes):
    assert [size / 1024 for size in settings_for(f"--algorithm {flags}").sweep.sizes] == kibibytes


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("ring", "--algorithm is 'ring', expected all, or some of nccl,windows,low_latency"),
        ("nccl,", "--algorithm is 'nccl,'"),
        ("all all_gather", "the collective is 'all_gather', expected all_reduce"),
        ("all all", "the collective is 'all', expected all_reduce"),
        ("all --pairs", "--algorithm has no effect"),
        ("all -R 2", "-R does not go with --algorithm"),
        ("all -r 0", "-r does not go with --algorithm"),
        ("all -m 2", "-m does not go with --algorithm"),
        ("all --min-busbw 1", "--min-busbw does not go with --algorithm"),
        ("all -o max", "-o is 'max', expected sum"),
        ("all -d int32", "-d is 'int32', expected half, bfloat16 or float"),
        ("all -d all", "-d is 'all'"),
        ("all -N 0", "-N is 0, expected at least 1"),
        ("all -b 3", "the first size is 3 bytes, expected at least one element, 4"),
        ("all -e 2G", "expected at most 1G"),
        ("all -G 2", "-G replays CUDA graphs"),
        ("all --plot figure.txt", "ends in .png"),
    ],
)
def test_flags_that_make_no_sense_are_refused(flags, message):
    stdout, stderr = bench_here(f"--device cpu --algorithm {flags}", status=2)
    assert message in stderr
    assert stdout == ""


# What cannot run

RACE = "--device cpu -e 4K -n 2 --algorithm"


def test_on_the_cpu_all_says_what_it_leaves_out():
    output = bench(f"{RACE} all").stdout
    assert [(row[0], row[3]) for row in rows(output)] == [("1024", "0"), ("2048", "0"), ("4096", "0")]
    assert "Leaving out windows: the ranks are on the CPU" in output
    assert "Leaving out low_latency: enable_low_latency: on ranks 0, 1, the communicator is on the CPU" in output
    assert "The host engine stands in the column of nccl" in output
    assert "called eagerly" in output
    assert "No max_bytes is recommended" in output


@pytest.mark.parametrize("name", ["windows", "low_latency"])
def test_one_that_was_named_and_cannot_run_is_an_error(name):
    result = bench(f"{RACE} nccl,{name}", status=1)
    assert f"--algorithm {name} cannot run: " in result.stderr
    assert "on the CPU" in result.stderr
    assert "Traceback" not in result.stderr
    assert result.stdout == ""


@pytest.mark.host
@pytest.mark.sizes(2)
@pytest.mark.parametrize(
    ("host_ids", "cause"), [("xy", "over sockets NCCL makes no windows"), ("hh", "NCCL made no window on rank 1")]
)
def test_plain_memory_is_never_timed_as_a_window(comm, host_ids, cause):
    key = RegistrationKey(None if comm.rank else 1)
    with as_if_on_gpu("a"), mock.patch.object(internal, "register_window", return_value=key):
        output = bench_as_a_job(comm, f"{RACE} all", env={"NCCL_HOSTID": host_ids[comm.rank]})
    assert f"Leaving out windows: {cause}" in output
    assert {len(row) for row in rows(output)} == {5}


# All three, with the host engine moving the bytes


@contextmanager
def all_three(around=lambda name, call, out: call()):
    """Each prepared call becomes `around(its algorithm, the call, its result)`."""
    prepare = Communicator.prepare

    def prepare_any(self, method, x, *, op, out, algorithm):
        call = prepare(self, method, x, op=op, out=out)
        windows = self._core.dispatcher.windows.open
        in_windows = [any(0 <= array.ctypes.data - each.start < each.nbytes for each in windows) for array in (x, out)]
        names = {("nccl", 0): "nccl", ("nccl", 2): "windows", ("low_latency", 0): "low_latency"}
        name = names[algorithm, sum(in_windows)]
        return lambda: around(name, call, out)

    with (
        as_if_on_gpu("a", pid=7),
        mock.patch.object(internal, "register_window", return_value=RegistrationKey(1)),
        mock.patch.multiple(Communicator, prepare=prepare_any, enable_low_latency=mock.DEFAULT) as patched,
    ):
        yield patched["enable_low_latency"]


@pytest.mark.host
@pytest.mark.sizes(2)
def test_table_json_csv_and_plot_agree_with_made_up_times(comm, tmp_path):
    microseconds = {"nccl": [10, 10, 10], "windows": [8, 5, 8], "low_latency": [4, 8, 16]}
    clock, order = [0.0], []

    def take_time(name, call, out):
        call()
        order.append((out.nbytes, name))
        clock[0] += microseconds[name][out.nbytes // 2048] * 1e-6
        if name == "low_latency" and order.count((1024, name)) == 5:
            clock[0] += 1  # one turn is disturbed

    files = "--json", tmp_path / "out.json", "--csv", tmp_path / "out.csv", "--plot", tmp_path / "out.svg"
    with all_three(take_time) as enable, mock.patch.object(measure, "time", mock.Mock(perf_counter=lambda: clock[0])):
        output = bench_as_a_job(comm, f"{RACE} all -N 3", *files)
    enable.assert_called_once_with(max_bytes=4096)
    # Connecting, three turns, and the check.
    assert [each for each, _ in itertools.groupby(order)] == [
        (size, name) for size in (1024, 2048, 4096) for name in ALL * 5
    ]
    assert [" ".join(row) for row in rows(output)] == [
        "1024 10.00 0.10 0 8.00 0.13 0 4.00 0.26 0 low_latency",
        "2048 10.00 0.20 0 5.00 0.41 0 8.00 0.26 0 windows",
        "4096 10.00 0.41 0 8.00 0.51 0 16.00 0.26 0 windows",
    ]
    report = json.loads((tmp_path / "out.json").read_text())
    with open(tmp_path / "out.csv") as file:
        lines = list(csv.DictReader(file))
    assert (report["algorithms"], report["left_out"], report["recommendation"]["max_bytes"]) == (ALL, {}, 2048)
    for results in (report["results"], lines):
        assert {(each["launch"], each["clock"]) for each in results} == {("eager", "host")}
        for name, times in microseconds.items():
            assert [float(each["time"]) for each in results if each["algorithm"] == name] == pytest.approx(times)
    plot = (tmp_path / "out.svg").read_text()
    for text in (output, plot, report["label"], lines[0]["label"]):
        assert "2 ranks share one GPU as threads of one process: this is no NVLink" in text
    for text in (output, plot, report["recommendation"]["call"]):
        assert "comm.enable_low_latency(max_bytes=2048)" in text
    assert "not for GPUs of their own" in output


@pytest.mark.host
@pytest.mark.sizes(2)
@pytest.mark.parametrize("faulty", ALL)
def test_a_wrong_value_fails_the_run_and_gets_no_recommendation(comm, tmp_path, faulty):
    def flip_a_bit(name, call, out):
        call()
        out.view("int32")[-1] ^= name == faulty and comm.rank == 1

    with all_three(flip_a_bit):
        output = bench_as_a_job(comm, f"{RACE} all -N 1 --json", tmp_path / "out.json", status=1)
    assert [row[3::3] for row in rows(output)] == [[str(int(name == faulty)) for name in ALL]] * 3
    assert faulty not in [row[-1] for row in rows(output)]
    assert "# Out of bounds values : 3 FAILED" in output
    assert "enable_low_latency(" not in output
    assert json.loads((tmp_path / "out.json").read_text())["recommendation"]["max_bytes"] is None


@pytest.mark.host
@pytest.mark.sizes(2)
def test_a_result_of_the_algorithm_before_does_not_pass_for_ours(comm):
    with all_three(lambda name, call, out: name == "low_latency" or call()):
        output = bench_as_a_job(comm, f"{RACE} nccl,low_latency -b 4K -N 1", status=1)
    assert rows(output)[0][3::3] == ["0", "2048"]


@pytest.mark.host
@pytest.mark.sizes(2)
def test_no_rank_allocates_or_works_on_its_buffers_while_a_peer_is_in_a_call(comm):
    spans = {"own work": [], "call": []}
    noting = functools.partial(noting_spans, spans)
    own_work = [(SweepBuffers, "__init__"), (SweepBuffers, "fill"), (SweepBuffers, "count_wrong")]
    own_work += [(Communicator, "empty"), (Communicator, "enable_low_latency"), (internal, "register_window")]
    with all_three(), ExitStack() as stack:
        for owner, name in own_work:
            stack.enter_context(noting(owner, name, "own work", pause=0.03 * comm.rank))
        for name in ("run_on_bytes", "launch_together", "all_gather_bytes"):
            stack.enter_context(noting(HostBackend, name, "call"))
        bench_as_a_job(comm, f"{RACE} all -b 4K -N 1")
    calls = comm.all_gather_json(spans["call"])[1 - comm.rank]
    assert len(spans["own work"]) >= 10 and calls
    assert not [own for own in spans["own work"] for call in calls if own[0] < call[1] and call[0] < own[1]]


# The code for GPUs, over stand-ins for CUDA and NCCL


def empty_in_real_memory(comm, nbytes, dtype):
    nccl = internal.nccl_info(comm)
    memory = Allocation(nccl.library, nccl.gpu, nbytes)
    array = Array(memory.address, (nbytes,), "uint8", comm.device.index)
    array.memory = memory
    return array


class EmulatedBuffers(SweepBuffers):
    """NumPy fills and checks them, and the communicator takes them for a GPU's."""

    def __init__(self, comm, library, nbytes, register):
        super().__init__(comm, library, nbytes, register=0)
        self._device = comm.device.index
        if register:
            arrays = [comm.register(comm.empty(nbytes, np.uint8), symmetric=True).array for _ in range(2)]
            self.send, self.recv = (np.asarray((ctypes.c_uint8 * nbytes).from_address(x.data.ptr)) for x in arrays)

    def view_as(self, block, dtype):
        values = super().view_as(block, dtype)
        return Array(values.ctypes.data, values.shape, values.dtype, self._device)


def emulated_race(comm, algorithm, graph_launches=0):
    race = RaceSettings.from_flags(
        Placement(comm.world_size, "cuda", "threads", 60), algorithm=algorithm, collective="all_reduce",
        datatype="bfloat16", op="sum", sizes=size_range("1K", "2K", None, None), iters=2,
        graph_launches=graph_launches, turns=2, array=None, warmup_iters=1, average=1, checks=1,
    )  # fmt: skip
    race = replace(race, sweep=replace(race.sweep, array="numpy"))
    with ExitStack() as stack:
        stack.callback(setattr, Stream.local, "stream", None)
        Stream.local.stream = Stream(internal.nccl_info(comm).gpu.new_stream())
        return run_race(comm, race)


@contextmanager
def emulated_memory():
    with (
        mock.patch.object(contenders, "SweepBuffers", EmulatedBuffers),
        mock.patch.object(Communicator, "empty", empty_in_real_memory),
        mock.patch.object(cuda.Gpu, "free_and_total_bytes", return_value=(2**30, 2**30)),
    ):
        yield


def test_the_real_kernels_pass_the_check_that_an_nccl_which_moves_nothing_fails(fake):
    with mock.patch.object(LaunchGate, "threads", 2), emulated_ranks(fake, 2) as on_all, emulated_memory():
        report, _ = on_all(emulated_race, "all")
    assert report.algorithms == ALL
    assert [[timing.nwrong for timing in row.timings.values()] for row in report.rows] == [
        [1024, 1024, 0],
        [2048, 2048, 0],
    ]


def test_the_replays_of_threads_are_timed_by_the_gpu(fake):
    fake.set(FAKE_SKIP_KERNELS=1)
    with (
        mock.patch.object(LaunchGate, "threads", 2),
        mock.patch.object(hardware, "gpu_sharing", return_value=Sharing.THREADS),
        mock.patch.object(OwnStream, "for_user", lambda own: SimpleNamespace(cuda_stream=own.ptr)),  # as with torch
        emulated_ranks(fake, 1) as on_all,
        emulated_memory(),
    ):
        (report,) = on_all(emulated_race, "nccl", 5)
    assert "by the GPU's clock" in report.method
    assert {each["clock"] for each in report.as_json()["results"]} == {"gpu"}
    assert [row.timings["nccl"].time for row in report.rows] == pytest.approx([1500] * 2)  # 3 ms for two calls
    first_graph = [name for name, *_ in fake.calls(("cuStreamBeginCapture", "cuEventRecordWithFlags", "ncclAllReduce"))]
    after_begin = first_graph[first_graph.index("cuStreamBeginCapture_v2") + 1 :][:5]
    assert after_begin == ["ncclAllReduce", "cuEventRecordWithFlags", *["ncclAllReduce"] * 2, "cuEventRecordWithFlags"]


def test_an_old_nccl_is_named_as_the_cause(fake):
    fake.set(PYNCCL_LITE_NCCL_PATH=fake.folder / "old.so")
    comm = fake.comm(rank=0, world_size=2)
    with (
        mock.patch.object(Communicator, "all_gather_json", lambda _, value: json.loads(json.dumps([value] * 2))),
        mock.patch.object(internal, "barrier_and_compare"),
        mock.patch.object(hardware, "gpu_sharing", return_value=None),
        mock.patch.object(cuda.Gpu, "free_and_total_bytes", return_value=(2**30, 2**30)),
    ):
        for name in ("windows", "low_latency"):
            with pytest.raises(Error, match=f"--algorithm {name} cannot run: .*needs NCCL"):
                emulated_race(comm, name)


def test_one_rank_replays_graphs_of_nccl_alone(fake):
    with emulated_ranks(fake, 1) as on_all, emulated_memory():
        (report,) = on_all(emulated_race, "all", 3)
    assert report.algorithms == ["nccl"]
    assert "there is 1 rank" in report.left_out["windows"]
    assert "a size of 1" in report.left_out["low_latency"]
    assert "replayed from CUDA graphs" in report.method
    # At two sizes: two turns of one untimed and three timed replays, and the check.
    assert len(fake.calls("cuGraphLaunch")) == 2 * (2 * 4 + 1)


@needs_nccl(max(MULTI_RANK_SINCE, SIGNATURES["ncclGetPeerDevicePointer"].since))
def test_all_three_are_right_from_graphs_with_threads(tmp_path):
    flags = "--algorithm nccl,windows,low_latency --share-gpu=threads -g 2 -b 1K -e 4M -f 64 -N 2 -T 30 --json"
    output = bench(flags, tmp_path / "out.json").stdout
    print(output)
    assert [(row[0], row[3::3]) for row in rows(output)] == [(size, ["0"] * 3) for size in ("1024", "65536", "4194304")]
    assert "as threads of one process: this is no NVLink" in output and "by the GPU's clock" in output
    report = json.loads((tmp_path / "out.json").read_text())
    assert (report["algorithms"], {each["launch"] for each in report["results"]}) == (ALL, {"graph"})
    assert report["recommendation"]["reason"] in output
