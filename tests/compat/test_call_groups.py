"""`group_start` and `group_end`: across communicators, and when something goes wrong between the two."""

import types

import pytest
import torch
from torch.distributed import isend

import pynccl_lite as pl
from pynccl_lite.compat import aphrodite, sglang, vllm

from ..fakes import Array
from .drop_ins import enabled, in_threads
from .groups import fake_group

X = Array(0x7100000000, (4,))
START, SEND, END = "ncclGroupStart", "ncclSend", "ncclGroupEnd"
WITH_GROUPS = pytest.mark.parametrize("dialect", ["vllm", "sglang"])


def made(fake, module=vllm):
    pynccl = module.PyNcclCommunicator(fake_group(world_size=3), 0)
    pynccl.disabled = False
    fake.calls()
    return pynccl


def launched(fake):
    return [name for name, *_ in fake.calls() if name in (START, SEND, END)]


def refuse(pynccl):
    pytest.raises(pl.ArgumentError, pynccl.send, X, 7).match("dst is 7")


def assert_no_group(fake, pynccl):
    """Calls of every kind reach NCCL at once."""
    pynccl.batch_isend_irecv([types.SimpleNamespace(op=isend, tensor=X, group_peer=1)])
    pynccl.send(X, 1)
    pynccl.synchronize()
    pynccl.communicator.synchronize()
    assert launched(fake) == [START, SEND, END, SEND]


def test_one_group_takes_the_calls_of_every_drop_in_of_its_thread_alone(fake):
    drop_ins = [made(fake, module) for module in (vllm, sglang, aphrodite)]
    drop_ins[0].group_start()
    for each in drop_ins:
        each.send(X, 1)
    assert launched(fake) == []
    in_threads(lambda: assert_no_group(fake, drop_ins[0]))
    drop_ins[1].group_end()
    start, *sends, end = fake.calls()
    assert (start, end) == ((START,), (END,))
    assert [call[-2] for call in sends] == [each.comm.value for each in drop_ins]


@pytest.mark.sizes(2)
def test_ranks_may_order_the_communicators_of_a_group_differently(comm):
    """Each message is too long for a buffer, so outside a group both ranks would wait in their send."""
    peer, x = 1 - comm.rank, torch.full((1 << 21,), comm.rank + 1.0, device=comm.device)
    sums, received = [x[:4] * 10, x[:4] * 100], torch.zeros_like(x)
    with enabled(comm, "sglang") as first, enabled(comm, "aphrodite") as second:
        own, other = (first, second)[comm.rank], (first, second)[peer]
        first.group_start()
        own.send(x, peer)
        own.all_reduce(sums[comm.rank])
        other.all_reduce(sums[peer])
        other.recv(received, peer)
        first.group_end()
        first.synchronize()
        second.synchronize()
        assert [each.tolist() for each in sums] == [[30] * 4, [300] * 4]
        assert received.unique().tolist() == [peer + 1]
        comm.barrier()


@WITH_GROUPS
@pytest.mark.host
@pytest.mark.sizes(2)
def test_after_a_refusal_and_no_group_end_later_collectives_work(comm, dialect):
    x, y = torch.full((2, 3), comm.rank + 1.0)
    with enabled(comm, dialect) as pynccl:
        pynccl.group_start()
        pynccl.broadcast(x, 1)
        pytest.raises(ValueError, pynccl.broadcast, torch.ones(3, 2)[:, 0], 1)
        comm.barrier()
        pynccl.broadcast(y, 1)
        assert (x.tolist(), y.tolist()) == ([comm.rank + 1] * 3, [2] * 3)
        pynccl.group_start()
        pynccl.broadcast(x, 0)
        pynccl.group_end()
        assert x.tolist() == [1] * 3
        pytest.raises(pl.ArgumentError, pynccl.group_end).match("were not made")


def refuse_in_a_batch(pynccl):
    ops = [types.SimpleNamespace(op=isend, tensor=X, group_peer=peer) for peer in (2, 7)]
    pytest.raises(pl.ArgumentError, pynccl.batch_isend_irecv, ops).match("dst is 7")


def refuse_inside_a_block(pynccl):
    with pynccl.communicator.group():
        refuse(pynccl)


def refuse_to_enable(_):
    alone = sglang.PyNcclCommunicator(fake_group(world_size=1), 0)
    pytest.raises(RuntimeError, alone.change_state(enable=True).__enter__).match("cannot enable")


REFUSALS = {
    "a data call": refuse,
    "a call of a batch": refuse_in_a_batch,
    "inside a block": refuse_inside_a_block,
    "enabling": refuse_to_enable,
    "too few arguments": lambda pynccl: pytest.raises(TypeError, pynccl.send),
    "synchronize": lambda pynccl: pytest.raises(pl.ArgumentError, pynccl.synchronize).match("has a group open"),
    "a window": lambda pynccl: pytest.raises(pl.ArgumentError, pynccl.register_comm_window, torch.ones(1)),
    "no window": lambda pynccl: pytest.raises(pl.ArgumentError, pynccl.deregister_comm_window, 5),
}


@pytest.mark.parametrize("refusal", REFUSALS)
def test_any_refusal_ends_the_group(fake, refusal):
    pynccl, other = made(fake), made(fake)
    pynccl.group_start()
    pynccl.group_start()
    pynccl.send(X, 1)
    REFUSALS[refusal](pynccl)
    assert_no_group(fake, other)
    assert_no_group(fake, pynccl)
    pynccl.group_end()
    pytest.raises(pl.ArgumentError, pynccl.group_end).match(r"the calls queued before it \(1\) were not made")
    pytest.raises(pl.ArgumentError, pynccl.group_end).match("no group open")
    assert launched(fake) == []


@pytest.mark.parametrize("refusal", ["a data call", "a call of a batch"])
@pytest.mark.parametrize("depth", [1, 2])
def test_a_caller_that_unwinds_the_group_gets_the_calls_before_the_refused_one(fake, refusal, depth):
    pynccl = made(fake)
    for _ in range(depth):
        pynccl.group_start()
    pynccl.send(X, 1)
    REFUSALS[refusal](pynccl)
    for _ in range(depth):
        assert launched(fake) == []
        pynccl.group_end()
    assert launched(fake) == [START, SEND, END]
    assert_no_group(fake, pynccl)


def test_a_late_group_end_is_quiet_if_nothing_was_lost(fake):
    pynccl = made(fake)
    pynccl.group_start()
    refuse(pynccl)
    assert_no_group(fake, pynccl)
    pynccl.group_end()


def test_a_group_that_is_refused_at_its_end_is_over(fake):
    pynccl = made(fake)
    pynccl.group_start()
    pynccl.send(X, 1)
    pynccl.recv(X, 1)
    pytest.raises(pl.ArgumentError, pynccl.group_end).match("overlap")
    assert_no_group(fake, pynccl)


@pytest.mark.parametrize("ending", ["destroy", "abort"])
@pytest.mark.parametrize("part", ["started it", "called in it"])
def test_freeing_a_communicator_ends_a_group_that_it_has_a_part_in(fake, ending, part):
    freed, other = made(fake), made(fake)
    if part == "started it":
        freed.group_start()
    else:
        other.group_start()
        freed.send(X, 1)
    getattr(freed, ending)()
    assert SEND not in launched(fake)
    assert_no_group(fake, other)


def test_a_group_outlasts_what_has_nothing_to_do_with_it(fake):
    """SGLang frees windows in a finalizer, and so at any time."""
    pynccl, other = made(fake), made(fake)
    window = pynccl.register_comm_window_raw(0x7100010000, 4096)
    fake.calls()
    pynccl.group_start()
    pynccl.send(X, 1)
    pynccl.deregister_comm_window(window)
    other.destroy()
    assert [name for name, *_ in fake.calls()] == ["ncclCommWindowDeregister", "ncclCommDestroy"]
    pynccl.send(X, 2)
    pynccl.group_end()
    assert launched(fake) == [START, SEND, SEND, END]
