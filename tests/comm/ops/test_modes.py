"""Groups, change_state, prepared calls, split and close."""

import gc
import threading
import time
import weakref

import numpy as np
import pytest

import pynccl_lite as pl

from ...arrays import everyones, total


def test_group_exchanges_large_buffers_around_a_ring(comm, xp):
    inputs = everyones(comm, (1_500_000,))
    x, out, small = xp.put(inputs[comm.rank]), xp.blank((1_500_000,)), xp.put([comm.rank + 1])
    with comm.group():
        comm.send(x, (comm.rank + 1) % comm.world_size)
        comm.all_reduce(small)
        comm.recv(out, (comm.rank - 1) % comm.world_size)
    xp.expect(out, inputs[comm.rank - 1])
    xp.expect(small, [sum(range(1, comm.world_size + 1))])


@pytest.mark.sizes(1, 2)
def test_exception_in_a_group_launches_nothing(comm, xp):
    x, out, other = xp.put([1, 2]), xp.put([0, 0]), xp.put([0, 0])
    if comm.rank == 0:
        with pytest.raises(KeyError), comm.group():
            comm.all_reduce(x, out=out)
            raise KeyError
    with comm.group():
        with pytest.raises(pl.ArgumentError), comm.group():  # an inner group takes only its own calls with it
            comm.all_reduce(x, out=out)
            comm.broadcast(x, 9)
        comm.all_reduce(x, out=other)
    xp.expect(out, [0, 0])
    xp.expect(other, [comm.world_size, 2 * comm.world_size])


@pytest.mark.sizes(2)
def test_nested_groups_of_two_communicators_are_one_launch(comm, xp):
    inputs = everyones(comm, (1_500_000,))
    x, out, peer = xp.put(inputs[comm.rank]), xp.blank((1_500_000,)), 1 - comm.rank
    with comm.split(0) as other:
        sender, receiver = (comm, other) if comm.rank else (other, comm)
        with comm.group(), other.group():
            sender.send(x, peer)
            receiver.recv(out, peer)
        xp.expect(out, inputs[peer])
        with comm.group():
            pytest.raises(pl.ArgumentError, other.barrier).match("inside group")


@pytest.mark.sizes(2)
def test_group_refuses_what_cannot_run_as_one(comm, xp):
    x, y, peer = xp.put([1, 2, 3]), xp.put([0, 0]), 1 - comm.rank
    with pytest.raises(pl.ArgumentError, match=r"call 1 \(send\) and call 2 \(recv\) overlap"), comm.group():
        comm.send(x[:2], peer)
        comm.recv(x[1:], peer)
    with pytest.raises(pl.ArgumentError, match=r"receives \[16\] bytes from itself, expected \[24\]"), comm.group():
        comm.send(x, comm.rank)
        comm.recv(y, comm.rank)
    with comm.group():
        for call in (comm.barrier, comm.synchronize, lambda: comm.split(0), lambda: comm.all_gather_json(1)):
            with pytest.raises(pl.ArgumentError, match="inside group"):
                call()
        errors = []
        thread = threading.Thread(target=lambda: errors.append(pytest.raises(pl.ArgumentError, comm.all_reduce, x)))
        thread.start()
        thread.join()
        errors[0].match("another thread is in a call or a group")
    xp.expect(comm.all_reduce(x), [2, 4, 6])


@pytest.mark.sizes(2)
def test_change_state_is_restored_on_any_exit(comm, xp):
    x = xp.put([1])
    comm.all_reduce(x)
    assert not comm.disabled
    with pytest.raises(KeyError), comm.change_state(enable=False):
        assert comm.disabled
        for call in (lambda: comm.all_reduce(x), comm.barrier, lambda: comm.broadcast_json(1)):
            with pytest.raises(pl.DisabledError):
                call()
        with comm.change_state(enable=None):
            assert comm.disabled
        with comm.change_state(enable=True):
            comm.all_reduce(x)
        assert comm.disabled
        raise KeyError
    xp.expect(comm.all_reduce(x), [8])


def test_prepared_call_uses_the_current_contents(comm, xp):
    size = comm.world_size
    x = xp.put([comm.rank + 1])
    reduce, gather = comm.prepare("all_reduce", x, op="sum"), comm.prepare("all_gather", x, sizes=[1] * size)
    xp.expect(x, [comm.rank + 1])
    xp.expect(gather(), np.arange(1, size + 1))
    assert reduce() is x
    reduce()
    xp.expect(gather(), [size * sum(range(size + 1))] * size)


@pytest.mark.sizes(2)
def test_prepared_call_honours_disable_group_and_close(comm, xp):
    x, out, own = xp.put([comm.rank]), xp.put([-1]), comm.split(0)
    with own.change_state(enable=False):
        send, recv = own.prepare("send", x, 1 - comm.rank), own.prepare("recv", out, 1 - comm.rank)
        pytest.raises(pl.DisabledError, send)
    with own.group():
        recv()
        send()
        xp.expect(out, [-1])
    xp.expect(out, [1 - comm.rank])
    own.close()
    pytest.raises(pl.ClosedError, send)


@pytest.mark.sizes(2)
def test_prepared_call_keeps_its_arrays_alive_and_no_longer(comm, xp):
    x = xp.put([comm.rank + 1])
    call, alive = comm.prepare("all_gather", x), weakref.ref(x)
    del x
    gc.collect()
    assert alive() is not None
    xp.expect(call(), [1, 2])
    del call
    assert alive() is None


@pytest.mark.sizes(4)
def test_split_numbers_ranks_and_roots_within_each_part(comm, xp):
    inputs = everyones(comm, (3,))
    with comm.split(comm.rank // 2) as pair:
        assert (pair.rank, pair.world_size, pair.device, pair.engine) == (comm.rank % 2, 2, comm.device, comm.engine)
        first = comm.rank // 2 * 2
        xp.expect(pair.broadcast(xp.put(inputs[comm.rank]), 0), inputs[first])
        xp.expect(pair.all_reduce(xp.put(inputs[comm.rank])), total(inputs[first : first + 2]))
        pytest.raises(pl.ArgumentError, pair.broadcast, xp.put(inputs[0]), 2)
    reverse = comm.split(None if comm.rank == 1 else 7, key=-comm.rank)
    assert (reverse is None) == (comm.rank == 1)
    if reverse:
        assert reverse.all_gather_json(comm.rank) == [3, 2, 0]
        reverse.close()


@pytest.mark.sizes(3)
def test_barrier_holds_everyone_until_the_last_arrives(comm):
    time.sleep(0.3 * (comm.rank == 1))
    arrived = time.monotonic()
    comm.barrier()
    left = time.monotonic()
    assert left >= max(comm.all_gather_json(arrived))


@pytest.mark.sizes(2)
@pytest.mark.parametrize("end", ["close", "abort"])
def test_use_after_the_end_raises(comm, xp, end):
    own, x = comm.split(0), xp.put([1])
    xp.expect(own.all_reduce(x), [2])
    comm.barrier()
    getattr(own, end)()
    own.close()
    for call in (lambda: own.all_reduce(x), lambda: own.prepare("all_reduce", x), own.barrier, own.synchronize):
        pytest.raises(pl.ClosedError, call)
    assert "closed" in repr(own)


@pytest.mark.sizes(2)
def test_barrier_gives_up_and_the_communicator_stays_failed(comm):
    own = comm.split(0)
    if comm.rank == 0:
        with pytest.raises(pl.CollectiveTimeoutError, match=r"within 0\.2 s"):
            own.barrier(timeout=0.2)
        with pytest.raises(pl.CollectiveTimeoutError, match="all_gather_json: the communicator has failed"):
            own.all_gather_json(0)
        own.close()
    comm.barrier()
    own.abort()


@pytest.mark.host
@pytest.mark.sizes(2)
def test_host_engine_tells_a_send_from_a_recv(comm):
    with comm.split(0) as own:
        if comm.rank == 0:
            with pytest.raises(pl.MismatchError, match="is in recv of 8 bytes, but rank 1 is in send of 16 bytes"):
                own.recv(np.ones(1), 1)
        else:
            own.send(np.ones(2), 0)
        comm.barrier()


@pytest.mark.host
@pytest.mark.sizes(2)
def test_host_engine_names_a_peer_in_another_call_or_gone(comm):
    with comm.split(0) as own:
        with pytest.raises(
            pl.MismatchError, match=r"all_reduce of \d float64 \(sum\), but rank \d is in all_"
        ) as caught:
            own.all_reduce(np.ones(3 + comm.rank))
        assert caught.value.ranks == [1 - comm.rank]
        comm.barrier()
    with comm.split(0) as own:
        if comm.rank == 0:
            assert pytest.raises(pl.PeerLostError, own.recv, np.ones(1), 1).value.ranks == [1]
