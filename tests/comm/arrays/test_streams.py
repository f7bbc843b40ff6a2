"""Which stream a call runs on, shown by holding streams up."""

import threading

import numpy as np
import pytest

import pynccl_lite as pl

from ...arrays import Arrays, OnlyDLPack, OnlyInterface

pytestmark = [pytest.mark.gpu, pytest.mark.sizes(1, 2)]


def new_stream(xp):
    return xp.module.cuda.Stream() if xp.library == "torch" else xp.module.cuda.Stream(non_blocking=True)


def handle(stream):
    return stream.cuda_stream if hasattr(stream, "cuda_stream") else stream.ptr


def delay(stream):
    """Keep the stream busy for about a tenth of a second."""
    import torch

    with torch.cuda.stream(torch.cuda.ExternalStream(handle(stream))):
        torch.cuda._sleep(200_000_000)


def late_input(comm, xp, stream):
    """An array that holds zeros until the stream gets round to making them ones, and a place for a result."""
    x, out = xp.put(np.zeros(1024, "float32")), xp.put(np.zeros(1024, "float32"))
    x += 0  # loading a kernel would wait for the stream
    comm.all_reduce(x, out=out)
    comm.barrier()
    delay(stream)
    with stream:
        x += 1
    return x, out


@pytest.mark.parametrize("how", ["current", "argument", "handle", "change_state", "prepared", "group"])
def test_call_runs_on_the_chosen_stream_and_synchronize_waits_for_it(comm, xp, how):
    stream, other = new_stream(xp), new_stream(xp)
    x, out = late_input(comm, xp, stream)
    if how == "current":
        with stream:
            comm.all_reduce(x, out=out)
    elif how == "change_state":
        with other, comm.change_state(stream=stream):
            comm.all_reduce(x, out=out)
    elif how == "prepared":
        with stream:
            call = comm.prepare("all_reduce", x, out=out)
        with other:
            call()
    elif how == "group":
        with comm.group():
            comm.all_reduce(x, out=out, stream=stream)
    else:
        with comm.change_state(stream=other):
            comm.all_reduce(x, out=out, stream=stream if how == "argument" else handle(stream))
    comm.synchronize()
    xp.expect(out, np.full(1024, comm.world_size, "float32"))


def test_another_threads_stream_is_not_ours(comm, xp):
    stream, switched, done = new_stream(xp), threading.Event(), threading.Event()

    def switch():
        with new_stream(xp):
            switched.set()
            done.wait(30)

    x, out = late_input(comm, xp, stream)
    with stream:
        threading.Thread(target=switch).start()
        switched.wait(30)
        comm.all_reduce(x, out=out)
        done.set()
    comm.synchronize()
    xp.expect(out, np.full(1024, comm.world_size, "float32"))


@pytest.mark.parametrize("prepared", [False, True])
def test_dropping_a_buffer_in_flight_does_not_corrupt_the_result(comm, xp, prepared):
    stream, ones = new_stream(xp), np.ones(4096, "float32")
    x, out, sevens = xp.put(ones), xp.put(0 * ones), xp.put(7 * ones)
    comm.all_reduce(sevens + 0)
    comm.barrier()
    delay(stream)
    if prepared:
        comm.prepare("all_reduce", x, out=out, stream=stream)()
    else:
        comm.all_reduce(x, out=out, stream=stream)
    del x
    reusers = [sevens + 0 for _ in range(50)]
    comm.synchronize()
    xp.expect(out, comm.world_size * ones)
    xp.expect(reusers[-1], 7 * ones)


def test_new_result_waits_for_earlier_users_of_its_memory(comm, xp):
    current, side, ones = new_stream(xp), new_stream(xp), np.ones(4096, "float32")
    with current:
        x = xp.put(ones)
        earlier = comm.all_gather(x)
        earlier += 7
        comm.barrier()
        delay(current)
        earlier += 7
        del earlier
        result = comm.all_gather(x, stream=side)
        comm.synchronize()
        xp.expect(result, np.tile(ones, comm.world_size))


def test_foreign_array_is_read_after_its_producer(comm):
    xp = Arrays("cupy", "cuda")
    for wrap in (OnlyInterface, OnlyDLPack):
        stream = new_stream(xp)
        x, out = late_input(comm, xp, stream)
        with stream:
            comm.all_reduce(wrap(x), out=wrap(out), stream=comm.stream)
        comm.synchronize()
        xp.expect(out, np.full(1024, comm.world_size, "float32"))


def test_synchronize_gives_up(comm):
    own = comm.split(0)
    delay(own.stream)
    with pytest.raises(pl.CollectiveTimeoutError):
        own.synchronize(timeout=0.01)
    own.close()
    comm.barrier()


@pytest.mark.sizes(1)
def test_private_calls_agree_with_the_public_ones(comm):
    import cupy
    import torch

    from pynccl_lite.comm.arrays.layout import TORCH

    with torch.cuda.Stream():
        assert TORCH.stream_reader(comm.device.index)() == torch.cuda.current_stream().cuda_stream != 0
    square = cupy.zeros((2, 2))
    assert [each._c_contiguous for each in (square, square.T)] == [square.flags.c_contiguous, False]
