import contextlib
import gc

import numpy as np
import pytest

import pynccl_lite as pl

from ...arrays import OnlyDLPack, OnlyInterface
from ..arrays.test_streams import new_stream

pytestmark = [pytest.mark.gpu, pytest.mark.sizes(1, 2, 4)]


@contextlib.contextmanager
def capturing(comm, xp, how):
    """Yields a list, which afterwards holds the function that replays."""
    replay = []
    if how == "ours":
        with pl.capture(comm) as graph:
            yield replay
        replay.append(graph.replay)
    elif xp.library == "torch":
        graph = xp.module.cuda.CUDAGraph()
        with xp.module.cuda.graph(graph, stream=comm.stream):
            yield replay
        replay.append(graph.replay)
    else:
        with new_stream(xp) as stream:
            stream.begin_capture()
            yield replay
            replay.append(stream.end_capture().launch)


def floats(*values):
    return np.array(values, "float32")


@pytest.mark.parametrize("how", ["ours", "plain"])
def test_nothing_runs_in_capture_and_each_replay_runs_once(comm, xp, how):
    size = comm.world_size
    x, y, z = xp.put(floats(1, 2)), xp.put(floats(1)), xp.put(floats(0))
    x += 0
    call = comm.prepare("all_reduce", y)
    with capturing(comm, xp, how) as replay:
        x += 1
        comm.all_reduce(x)
        call()
        comm.broadcast(y, out=z)  # at one rank only a call with `out` does anything
    xp.expect(z, floats(0))
    xp.expect(x, floats(1, 2))
    xp.expect(y, floats(1))
    replay[0]()
    xp.expect(x, size * floats(2, 3))
    x[...] = xp.put(floats(10, 20))
    replay[0]()
    xp.expect(x, size * floats(11, 21))
    xp.expect(z, floats(size**2))


@pytest.mark.sizes(2)
@pytest.mark.parametrize("how", ["ours", "plain"])
def test_arrays_known_only_by_a_protocol_are_captured(comm, xp, how):
    x = xp.put(floats(1))
    with capturing(comm, xp, how) as replay:
        comm.all_reduce(OnlyInterface(x))
        comm.all_reduce(OnlyDLPack(x))
    xp.expect(x, floats(1))
    replay[0]()
    xp.expect(x, floats(4))


@pytest.mark.sizes(2, 3)
@pytest.mark.parametrize("how", ["ours", "plain"])
def test_every_call_captures_straight_after_construction(comm, xp, how):
    size, rank, big = comm.world_size, comm.rank, 300_000
    own = comm.split(0)
    x, ring, part = xp.blank((size, big)), xp.blank((size, big)), xp.blank((1, big))
    copy, reduced = xp.blank((size, big)), xp.blank((size, big))
    with capturing(own, xp, how) as replay:
        results = own.all_gather(x), own.all_to_all(x), own.reduce_scatter(x), own.gather(x, 1)
        uneven = own.all_gather(x[: rank + 1], sizes=range(1, size + 1))
        own.scatter(x if rank == 0 else None, out=part)
        own.broadcast(x, 1, out=copy)
        own.reduce(x, 0, out=reduced)
        with own.group():
            own.send(x, (rank + 1) % size)
            own.recv(ring, (rank - 1) % size)
    for seed in range(2):
        inputs = np.random.default_rng(seed).integers(1000, size=(size, size, big), dtype="int32")
        x[...] = xp.put(inputs[rank])
        replay[0]()
        xp.expect(results[0], np.concatenate(inputs))
        xp.expect(results[1], inputs[:, rank])
        xp.expect(results[2][0], inputs.sum(0, "int32")[rank])
        xp.expect(uneven, np.concatenate([each[: count + 1] for count, each in enumerate(inputs)]))
        xp.expect(part[0], inputs[0, rank])
        xp.expect(copy, inputs[1])
        xp.expect(ring, inputs[rank - 1])
        if rank < 2:
            xp.expect((reduced, results[3])[rank], (inputs.sum(0, "int32"), np.concatenate(inputs))[rank])
    replay.clear()
    gc.collect()
    own.close()


@pytest.mark.sizes(2)
def test_graphs_of_two_communicators_share_a_pool_and_end_with_either(comm, xp):
    other, x = comm.split(0), xp.put(floats(1, 2))
    x * 3
    with pl.capture(comm, other) as first:
        a = other.all_reduce(comm.all_reduce(x * 3))
    with pl.capture(comm, other, pool=first.pool) as second:
        b = other.all_gather(x * 5)
    with comm.change_state(enable=False):
        first.replay()
        second.replay()
    xp.expect(a, floats(12, 24))
    xp.expect(b, floats(5, 10, 5, 10))
    x += 1
    comm.synchronize()
    first.replay(stream=new_stream(xp))
    comm.synchronize()
    xp.expect(a, floats(24, 36))
    other.close()
    pytest.raises(pl.ClosedError, first.replay)


@pytest.mark.sizes(2)
def test_graph_keeps_its_inputs_and_temporaries(comm, xp):
    ones = np.ones(4096, "float32")
    x, out, sevens = xp.put(ones), xp.put(ones), xp.put(7 * ones)
    x * 2
    with pl.capture(comm) as graph:
        x = comm.all_gather(x[:2048])  # drops the last reference to the input
        comm.all_reduce(x * 2, out=out)
    del x
    reusers = [sevens * 1 for _ in range(50)]
    graph.replay()
    xp.expect(out, 4 * ones)
    xp.expect(sum(reusers), 350 * ones)


@pytest.mark.sizes(1)
def test_graph_reuses_the_memory_of_its_temporaries(comm, xp):
    x, addresses = xp.put(floats(1, 2)), set()
    x * 2
    with pl.capture(comm):
        for _ in range(20):
            addresses.add(comm.all_reduce(x * 2).__cuda_array_interface__["data"][0])
    assert len(addresses) == 1


@pytest.mark.sizes(2)
def test_what_cannot_be_captured_is_refused_and_the_capture_goes_on(comm, xp):
    x, outside = xp.put(floats(1)), new_stream(xp)
    with pl.capture(comm) as graph:
        for call in (comm.barrier, comm.synchronize, lambda: comm.all_reduce(x, stream=outside)):
            pytest.raises(pl.ArgumentError, call).match("capture")
        comm.all_reduce(x)
    graph.replay()
    xp.expect(x, floats(2))


@pytest.mark.sizes(2)
def test_exception_in_a_capture_leaves_the_communicator_usable(comm, xp):
    x = xp.put(floats(1))
    with pytest.raises(KeyError), pl.capture(comm) as graph:
        comm.all_reduce(x)
        raise KeyError
    pytest.raises(pl.ClosedError, graph.replay)
    xp.expect(comm.all_reduce(x), floats(2))


@pytest.mark.sizes(2)
def test_torch_frees_memory_and_captures_again_after_a_capture_that_cuda_refused(comm):
    import torch

    nbytes, x = 200 << 20, torch.ones(1, device=comm.device)
    with pl.capture(comm) as earlier:
        doubled = comm.all_reduce(x.clone())
    for pool in (None, earlier.pool):
        pl.release_memory()
        with pytest.raises(RuntimeError, match="captur"), pl.capture(comm, pool=pool):
            torch.empty(nbytes, dtype=torch.uint8, device=comm.device)
            x.item()
        if pool is None and torch.__version__ < "2.13":  # a newer torch cleans up itself, and may keep this
            assert pl.release_memory() >= nbytes  # the capture's own
        torch.empty(nbytes, dtype=torch.uint8, device=comm.device)
        assert pl.release_memory() >= nbytes
    with pl.capture(comm, pool=earlier.pool) as later:
        tripled = comm.all_reduce(x.clone()) + x
    earlier.replay()
    later.replay()
    assert (doubled.item(), tripled.item()) == (2, 3)


@pytest.mark.sizes(2)
def test_close_returns_while_a_plain_graph_lives(comm):
    import torch

    own, x, graph = comm.split(0), torch.ones(4, device=comm.device), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=own.stream):
        own.all_reduce(x)
    graph.replay()
    own.close()  # NCCL itself would wait for the graph for ever
    assert x.tolist() == [2] * 4
    freed = own._core.backend.teardown._freed
    assert not freed.is_set()
    del graph
    assert freed.wait(30)
