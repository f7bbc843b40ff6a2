"""What reaches libnccl and libcuda, seen through the recording stand-ins."""

import contextlib
import gc
import os
import socket
import threading
import types
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import ml_dtypes
import pytest

import pynccl_lite as pl
from pynccl_lite import cuda
from pynccl_lite.comm import compatibility

from ...fakes import UID, Array, Stream, modules
from ...jobs import let_the_watchdog_look, until
from ...programs import free_port

X, OUT, STREAM = 0x71_12_3456_7000, 0x71_F2_3456_7000, 0x7E_DC_BA98_7650  # none fits in 32 bits
MANY = 2**32 + 6
BYTE, HALF, FLOAT = 1, 6, 7
START, END = ("ncclGroupStart",), ("ncclGroupEnd",)


def interface(address, shape, **more):
    return types.SimpleNamespace(
        __cuda_array_interface__={"shape": shape, "typestr": "<f4", "data": (address, False), "version": 3, **more}
    )


def test_construction_passes_the_id_by_value_and_sends_one_float(fake):
    comm = pl.Communicator(UID, 2, 5, device="cuda:1")
    context, init, warm_up = fake.calls(("nccl", "cuDevicePrimary"))
    assert context == ("cuDevicePrimaryCtxRetain", 1)  # and none on GPU 0
    assert init == ("ncclCommInitRankConfig", 5, int.from_bytes(b"\1" + UID, "big"), 2, 0xCAFEBEEF, -(2**31))
    assert (warm_up[0], *warm_up[3:6]) == ("ncclAllReduce", 1, FLOAT, 0)
    assert (comm.rank, comm.world_size, comm.device, comm.device.index, comm.engine) == (2, 5, "cuda:1", 1, "nccl")
    comm.close()
    comm.close()
    assert fake.calls() == [("ncclCommDestroy", warm_up[6])]


@pytest.mark.parametrize("way", ["current", "argument", "prepared", "group"])
def test_pointers_counts_and_streams_keep_all_64_bits(fake, way):
    comm = fake.comm(rank=1, world_size=3)
    x, out, whole = Array(X, (MANY,), "float16"), Array(OUT, (MANY,), "float16"), Array(OUT, (3 * MANY,), "float16")
    for name, args, kwargs, expected in (
        ("all_reduce", (x,), {"op": "min"}, ("ncclAllReduce", X, X, MANY, HALF, 3)),
        ("all_reduce", (x,), {"op": "max", "out": out}, ("ncclAllReduce", X, OUT, MANY, HALF, 2)),
        ("reduce", (x, 1), {"op": "avg", "out": out}, ("ncclReduce", X, OUT, MANY, HALF, 4, 1)),
        ("reduce_scatter", (whole,), {"op": "prod", "out": x}, ("ncclReduceScatter", OUT, X, MANY, HALF, 1)),
        ("broadcast", (x, 2), {}, ("ncclBroadcast", X, X, 2 * MANY, BYTE, 2)),
        ("all_gather", (x,), {"out": whole}, ("ncclAllGather", X, OUT, 2 * MANY, BYTE)),
        ("gather", (x, 1), {"out": whole}, ("ncclGather", X, OUT, 2 * MANY, BYTE, 1)),
        ("scatter", (None, 2), {"out": out}, ("ncclScatter", 0, OUT, 2 * MANY, BYTE, 2)),
        ("all_to_all", (whole,), {"out": Array(X, (3 * MANY,), "float16")}, ("ncclAlltoAll", OUT, X, 2 * MANY, BYTE)),
        ("send", (x, 2), {}, ("ncclSend", X, 2 * MANY, BYTE, 2)),
        ("recv", (x, 0), {}, ("ncclRecv", X, 2 * MANY, BYTE, 0)),
    ):
        expected = [(*expected, comm.handle, STREAM)]
        for _ in range(2):  # the second time by the fast path
            if way == "argument":
                getattr(comm, name)(*args, **kwargs, stream=STREAM)
            elif way == "prepared":
                comm.prepare(name, *args, **kwargs, stream=Stream(STREAM))()
            elif way == "group":
                with comm.change_state(stream=STREAM), comm.group():
                    getattr(comm, name)(*args, **kwargs)
            else:
                with Stream(STREAM):
                    getattr(comm, name)(*args, **kwargs)
            assert fake.calls() == ([START, *expected, END] if way == "group" else expected)


def test_current_stream_is_read_on_each_call_in_the_calling_thread(fake):
    comm, x = fake.comm(), Array(X, (4,))
    with Stream(STREAM):
        comm.all_reduce(x)
        thread = threading.Thread(target=comm.all_reduce, args=(x,))
        thread.start()
        thread.join()
        comm.all_reduce(x)
    comm.all_reduce(x)
    assert [call[-1] for call in fake.calls()] == [STREAM, 0, STREAM, 0]


def test_old_nccl_gets_sends_and_receives(fake):
    fake.set(PYNCCL_LITE_NCCL_PATH=fake.folder / "old.so")
    comm = fake.comm(rank=1, world_size=2)
    part, whole = Array(X, (2,)), Array(OUT, (4,))

    def launched():
        first, *calls, last = fake.calls()
        assert (first, last) == (START, END)
        assert {call[2] for call in calls} == {8}
        return [(name.removeprefix("nccl"), address, peer) for name, address, _, _, peer, *_ in calls]

    comm.all_to_all(Array(X, (4,)), out=whole)
    assert launched() == [("Send", X, 0), ("Send", X + 8, 1), ("Recv", OUT, 0), ("Recv", OUT + 8, 1)]
    comm.gather(part, 1, out=whole)
    assert launched() == [("Send", X, 1), ("Recv", OUT, 0), ("Recv", OUT + 8, 1)]
    comm.scatter(whole, 1, out=part)
    assert launched() == [("Send", OUT, 0), ("Send", OUT + 8, 1), ("Recv", X, 1)]
    comm.gather(part, 0)
    comm.scatter(None, 0, out=part)
    assert [call[:5] for call in fake.calls()] == [("ncclSend", X, 8, BYTE, 0), ("ncclRecv", X, 8, BYTE, 0)]


@pytest.mark.parametrize("setting", [{"FAKE_VERSION": 22304}, {"FAKE_COMPUTE": 8}])
def test_float8_moves_but_is_not_reduced_where_nccl_cannot(fake, setting):
    fake.set(**setting)
    comm, x = fake.comm(), Array(X, (4,), ml_dtypes.float8_e5m2)
    with pytest.raises(pl.ArgumentError, match=r"all_reduce: reducing float8_e5m2 needs NCCL 2\.24\.3 and compute"):
        comm.all_reduce(x)
    comm.broadcast(x)
    assert [call[0] for call in fake.calls()] == ["ncclBroadcast"]


def test_arrays_and_streams_of_another_gpu_are_refused(fake):
    comm, elsewhere = fake.comm(), types.SimpleNamespace(ptr=STREAM, device_id=1)
    for x in (Array(X, (4,), device=1), interface(X + (1 << 40), (4,))):
        pytest.raises(pl.ArgumentError, comm.all_reduce, x).match("x is on cuda:1, expected cuda:0")
    pytest.raises(pl.ArgumentError, comm.all_reduce, Array(X, (4,)), stream=elsewhere).match("stream is on cuda:1")
    pytest.raises(pl.ArgumentError, comm.all_reduce, interface(X, (4,), strides=(8,))).match("has strides")
    pytest.raises(pl.ArgumentError, pl.Communicator, UID, 0, 1, device=2).match("expected an index below 2")
    assert fake.calls() == []


def test_interface_array_runs_on_its_own_stream_or_after_it(fake):
    comm, x = fake.comm(), interface(X, (2, 3), strides=(12, 4), stream=STREAM)
    comm.all_reduce(x)
    assert fake.calls() == [("ncclAllReduce", X, X, 6, FLOAT, 0, comm.handle, STREAM)]
    with Stream(55):
        comm.all_reduce(interface(X, (6,)))
    assert fake.calls()[0][-1] == 55
    comm.all_reduce(x, stream=77)
    order = [(call[0], call[-1]) for call in fake.calls("")]
    assert order[:2] == [("cuEventRecord", STREAM), ("cuStreamWaitEvent", 77)]
    assert ("ncclAllReduce", 77) in order


@pytest.mark.parametrize("size", [4, MANY])
def test_array_on_a_side_stream_is_held_until_the_stream_is_done(fake, size):
    comm = fake.comm()
    fake.set(FAKE_BUSY=1)
    x = Array(X, (size,))
    alive = weakref.ref(x)
    comm.all_reduce(x, stream=Stream(STREAM))
    del x
    for stream in [Stream(STREAM)] * 300 + [None] * 2:
        comm.all_reduce(Array(OUT, (1,)), stream=stream)
    assert alive() is not None
    fake.set(FAKE_BUSY=0)
    comm.all_reduce(Array(OUT, (1,)))
    assert alive() is None


@pytest.mark.parametrize("way", ["eager", "group", "prepared"])
def test_cupy_stream_lives_until_it_has_been_waited_for(fake, way):
    comm, x, stream = fake.comm(), Array(X, (4,)), Stream(STREAM)
    alive = weakref.ref(stream)
    with comm.group() if way == "group" else contextlib.nullcontext():
        with stream:
            call = comm.prepare("all_reduce", x) if way == "prepared" else comm.all_reduce(x)
        del stream
    if way == "prepared":
        call()
    del call
    gc.collect()
    assert alive() is not None
    comm.synchronize()
    gc.collect()
    assert alive() is None


def test_synchronize_covers_every_stream_that_was_used(fake):
    comm, x = fake.comm(), Array(X, (4,))
    call = comm.prepare("all_reduce", x, stream=Stream(12))
    for _ in range(2):
        with Stream(11):
            comm.all_reduce(x)
        call()
        fake.calls()
        comm.synchronize()
        assert {stream for _, stream in fake.calls("cuEventRecord")} == {0, 11, 12, comm.stream.ptr}


def test_error_codes_come_back_as_nccl_errors(fake):
    comm, x = fake.comm(), Array(X, (4,))
    call = comm.prepare("all_reduce", x)
    fake.set(FAKE_RESULT_ncclAllReduce=4)
    for attempt in (lambda: comm.all_reduce(x), call):
        error = pytest.raises(pl.NcclError, attempt).value
        assert (error.code, error.name, error.warning) == (4, "ncclInvalidArgument", "the last warning")
    comm.broadcast(x)  # NCCL refused the arguments, and nothing more
    fake.set(FAKE_RESULT_ncclAllReduce=2)
    pytest.raises(pl.NcclError, comm.all_reduce, x).match(r"all_reduce: ncclSystemError \(2\): the meaning")
    fake.calls()
    assert pytest.raises(pl.NcclError, comm.broadcast, x).value.code == 2
    comm.close()
    assert fake.calls() == [START, ("ncclCommAbort", comm.handle), END]


def test_invalid_argument_that_a_nonblocking_communicator_keeps_is_a_failure(fake):
    comm, x = fake.comm(blocking=0), Array(X, (4,))
    comm.all_reduce(x)
    fake.set(FAKE_RESULT_ncclAllReduce=4, FAKE_ASYNC_ERROR=4)
    assert pytest.raises(pl.NcclError, comm.all_reduce, x).value.code == 4
    pytest.raises(pl.NcclError, comm.broadcast, x).match("the communicator has failed")


def test_variable_that_makes_nccl_block_lets_a_stuck_init_be_aborted(fake):
    fake.set(NCCL_COMM_BLOCKING=1, FAKE_STALL_INIT=1)
    pytest.raises(pl.CollectiveTimeoutError, fake.comm, blocking=0, timeout=0.2)
    until(lambda: "ncclCommAbort" in fake.unread())


def test_failed_call_in_a_group_still_ends_the_group(fake):
    comm = fake.comm()
    fake.set(FAKE_RESULT_ncclSend=5)
    with pytest.raises(pl.NcclError, match="ncclInvalidUsage"), comm.group():
        comm.send(Array(X, (4,)), 0)
        comm.recv(Array(OUT, (4,)), 0)
    assert [call[0] for call in fake.calls()] == ["ncclGroupStart", "ncclSend", "ncclGroupEnd"]


def test_in_progress_is_polled_until_the_call_is_enqueued(fake):
    comm = fake.comm(blocking=0)
    comm.all_reduce(Array(X, (4,)))
    fake.set(FAKE_RESULT_ncclAllReduce=7, FAKE_SLOW=1)
    comm.all_reduce(Array(X, (4,)))
    let_the_watchdog_look(comm)  # it must not ask as well
    assert fake.calls("ncclCommGet") == [("ncclCommGetAsyncError", state) for state in (7, 7, 0)]


def test_asynchronous_error_ends_a_wait(fake):
    comm = fake.comm()
    fake.set(FAKE_BUSY=1, FAKE_ASYNC_ERROR=6)
    assert pytest.raises(pl.NcclError, comm.synchronize).value.name == "ncclRemoteError"


def test_split(fake):
    comm = fake.comm(rank=2)
    comm.all_reduce(Array(X, (4,)), stream=Stream(STREAM))
    fake.calls()
    comm.split(None)
    order = fake.calls(("cuEventRecord", "nccl"))
    assert order.index(("cuEventRecord", STREAM)) < order.index(("ncclCommSplit", comm.handle, -1, 2))
    assert comm.split(None) is None
    child = comm.split(5, key=-3)
    nothing, something, warm_up = fake.calls()
    assert (nothing, something) == (("ncclCommSplit", comm.handle, -1, 2), ("ncclCommSplit", comm.handle, 5, -3))
    assert (child.rank, child.world_size, warm_up[6]) == (1, 2, comm.handle + 1)
    assert child.stream.ptr != comm.stream.ptr


def test_capture_takes_calls_onto_its_stream_and_ends_before_the_communicator(fake):
    comm, x = fake.comm(), Array(X, (4,))
    call, own, alive = comm.prepare("broadcast", Array(OUT, (4,))), comm.stream.ptr, weakref.ref(x)
    with pl.capture(comm) as graph:
        comm.all_reduce(x)
        del x
        pytest.raises(pl.ArgumentError, comm.close).match("in a capture")
        call()
        comm.send(interface(X, (4,)), 0)
    with Stream(STREAM):
        graph.replay()
    assert alive() is not None
    comm.close()
    assert alive() is None
    assert [(call[0], call[-1]) for call in fake.calls(("nccl", "cuStream", "cuGraph"))] == [
        *(("cuStreamBeginCapture_v2", own), ("ncclAllReduce", own), ("ncclBroadcast", own), ("ncclSend", own)),
        *(("cuStreamEndCapture", own), ("cuGraphLaunch", STREAM)),
        *(("cuGraphExecDestroy", "cuGraphExecDestroy"), ("ncclCommDestroy", comm.handle)),
    ]


def meet(*devices):
    address = f"127.0.0.1:{free_port()}"
    with ThreadPoolExecutor() as threads:
        return [
            threads.submit(pl.connect, address, rank, len(devices), device=device, timeout=20)
            for rank, device in enumerate(devices)
        ]


def test_rendezvous_hands_round_the_id_and_spreads_ranks_over_the_gpus(fake):
    assert [future.result().device for future in meet(None, None)] == ["cuda:0", "cuda:1"]
    assert {call[2] for call in fake.calls("ncclCommInit")} == {int.from_bytes(b"\1" + UID, "big")}


def test_two_ranks_on_one_gpu_are_named_before_nccl_starts(fake):
    for future in meet(1, 0, 1):
        error = pytest.raises(pl.MismatchError, future.result)
        error.match("ranks 0, 2 are on the same GPU.*share_gpu=True")
        assert error.value.ranks == [0, 2]
    assert fake.calls() == []


def test_gpu_and_cpu_ranks_do_not_mix(fake):
    for future in meet("cpu", 0):
        pytest.raises(pl.MismatchError, future.result).match("engine is host on rank 0; nccl on rank 1")


def test_only_share_gpu_changes_the_environment(fake):
    before = dict(os.environ)
    pl.init(device=1).close()
    assert cuda.current_device() == 1
    assert dict(os.environ) == before
    assert pl.init(share_gpu=True).device == "cuda:0"
    changed = {name: value for name, value in os.environ.items() if before.get(name) != value}
    assert changed == {"NCCL_HOSTID": f"{socket.gethostname()}-rank-0-{os.getpid()}", "NCCL_IB_DISABLE": "1"}


def test_broken_driver_or_nccl_is_never_a_move_to_the_cpu(fake):
    fake.set(FAKE_RESULT_cuInit=803)
    pytest.raises(pl.Error, pl.init).match("the NVIDIA driver does not start: cuInit")
    assert pl.init(device="cpu").engine == "host"
    fake.set(FAKE_RESULT_cuInit=0, PYNCCL_LITE_NCCL_PATH="/no/such/file")
    pytest.raises(pl.Error, pl.init).match("cannot load libnccl")
    fake.set(FAKE_RESULT_cuInit=100)
    assert pl.init().engine == "host"
    pytest.raises(pl.ArgumentError, pl.init, share_gpu=True).match("sees no GPU")
    pytest.raises(pl.ArgumentError, pl.Communicator, UID, 0, 1).match("needs a GPU")


@pytest.mark.parametrize(
    ("version", "way", "variable"),
    [(23002, True, "NCCL_HOSTID"), (23003, True, "NCCL_MULTI_RANK_GPU_ENABLE"), (23003, "sockets", "NCCL_HOSTID")],
)
def test_ranks_share_a_gpu_over_peer_to_peer_where_nccl_can(fake, version, way, variable):
    fake.set(FAKE_VERSION=version)
    for name in (both := {"NCCL_HOSTID", "NCCL_MULTI_RANK_GPU_ENABLE"}):
        os.environ.pop(name, None)
    pl.init(share_gpu=way)
    assert both & os.environ.keys() == {variable}


def test_ranks_that_ask_nccl_to_share_a_gpu_are_refused_only_if_it_is_too_old(fake):
    fake.set(NCCL_MULTI_RANK_GPU_ENABLE=1)
    for future in meet(0, 0):
        pytest.raises(pl.MismatchError, future.result).match("on the same GPU")
    fake.set(FAKE_VERSION=23003)
    assert [future.result().device for future in meet(0, 0)] == ["cuda:0"] * 2


def test_nccl_on_loopback_is_refused_between_machines_even_if_the_variable_has_changed_since(fake):
    fake.comm()
    fake.set(NCCL_SOCKET_IFNAME="eth0")
    fake.calls()
    with mock.patch.object(compatibility, "_network", side_effect=["one", "another"]):
        for future in meet(0, 1):
            error = pytest.raises(pl.MismatchError, future.result)
            error.match("NCCL is on loopback in ranks 0, 1, but .* different machines.* set to an interface")
    assert fake.calls() == []
    with (
        mock.patch.object(compatibility, "_network", side_effect=["one", "another"]),
        mock.patch.object(compatibility, "nccl_interface", return_value="^lo,docker"),
    ):
        assert [future.result().rank for future in meet(0, 1)] == [0, 1]


def test_init_sets_the_device_that_torch_remembers(fake):
    torch = mock.MagicMock()
    torch.cuda.is_initialized.return_value = False
    with modules(torch=torch):
        pl.init(device=1).close()
    torch.cuda.set_device.assert_called_with(1)
