"""Drop-ins name the rank at fault when all peers are ours, and leave a peer that is an original in peace."""

import ctypes
import functools
import json
import math
import os
import signal
import socket
import struct
import types
from unittest import mock

import pytest
import torch

import pynccl_lite as pl
from pynccl_lite.comm import internal
from pynccl_lite.compat import bootstrap, dropin, vllm

from ..fakes import Array
from ..jobs import ends_with, run_job, until
from ..programs import free_port
from .drop_ins import DIALECTS, IN_EACH_DIALECT, enabled, in_threads, join_as_threads
from .groups import StatelessGroup, fake_group

FLOAT, SUM = 7, 0
X = Array(0x7100000000, (4,))
OURS = functools.partial(vllm.PyNcclCommunicator, timeout=20)

# The control channel


def join_as_the_original(group, device):
    """What vLLM's and SGLang's constructors do, with their zero in host memory. Returns the sum."""
    nccl, data = vllm.NCCLLibrary(), ctypes.c_float(0)
    uid = group.broadcast_obj(nccl.ncclGetUniqueId() if group.rank == 0 else vllm.ncclUniqueId(), src=0)
    handle = nccl.ncclCommInitRank(group.world_size, nccl.unique_id_from_bytes(bytes(uid)), group.rank)
    nccl.ncclAllReduce(ctypes.addressof(data), ctypes.addressof(data), 1, FLOAT, SUM, handle, 0)
    return data.value


def lacks_ipv6():
    try:
        return not free_port("::1")
    except OSError:
        return True


def join_by_id(group, device):
    uid = bytes(group.broadcast_obj(None, src=0))
    return vllm.PyNcclCommunicator.from_unique_id_bytes(uid, group.rank, group.world_size, device, timeout=20)


@pytest.mark.parametrize("family", [4, pytest.param(6, marks=pytest.mark.skipif(lacks_ipv6(), reason="no IPv6"))])
def test_with_nccl_an_abort_is_named_on_idle_peers_of_any_dialect(fake, family):
    ways = [functools.partial(module.PyNcclCommunicator, timeout=20) for module in DIALECTS.values()]
    (first, second, third), _ = join_as_threads(fake, *ways, family=family)
    assert [call[3:6] for call in fake.calls("ncclAllReduce")] == [(1, FLOAT, SUM)] * 3
    second.abort()
    until(lambda: first.failure and third.failure)
    assert [(type(each.failure), each.failure.ranks) for each in (first, third)] == [(pl.PeerLostError, [1])] * 2


def test_with_nccl_a_stuck_rank_is_named(fake):
    (first, second, third), _ = join_as_threads(fake, OURS, OURS, OURS)
    fake.set(FAKE_BUSY=1)
    for each in (first, second):
        each.all_reduce(X, X)
        internal.set_timeout(each.communicator, 0.2)
    with ends_with(pl.CollectiveTimeoutError, 10, [2], "rank 2 never arrived at collective 0, all_reduce of 4 "):
        first.synchronize()
    until(lambda: third.failure)


@pytest.mark.parametrize(("other", "rank"), [(join_as_the_original, 0), (join_as_the_original, 2), (join_by_id, 1)])
def test_one_peer_that_does_not_expect_more_gets_the_id_and_one_float(fake, other, rank):
    made, groups = join_as_threads(fake, *(other if each == rank else OURS for each in range(3)))
    assert [len(group.sent) for group in groups] == [1] * 3
    calls = [call for call in fake.calls() if not call[0].startswith("ncclCommInitRank")]
    assert [(call[0], *call[3:6]) for call in calls] == [("ncclAllReduce", 1, FLOAT, SUM)] * 3
    theirs = made.pop(rank)
    assert other is join_by_id or theirs == pytest.approx(0, abs=1e-20)
    assert not any(internal.names_ranks(each.communicator) for each in made)


def test_an_id_with_no_address_costs_only_the_names(fake):
    with pytest.warns(RuntimeWarning, match="will not name the rank"):
        made, groups = join_as_threads(fake, OURS, OURS, family=0)
    assert [len(group.sent) for group in groups] == [1, 1]
    assert [(each.available, internal.names_ranks(each.communicator)) for each in made] == [(True, False)] * 2


def test_the_address_is_read_from_the_real_librarys_id():
    assert bootstrap._host_in(pl.unique_id()) in ("127.0.0.1", "::1")  # the tests keep NCCL on loopback


def test_a_link_local_address_keeps_its_interface():
    sockaddr = struct.pack("HHI16sI", socket.AF_INET6, 80, 0, b"\xfe\x80" + bytes(13) + b"\x07", 3)
    assert bootstrap._host_in((b"8 random" + sockaddr).ljust(128, b"\0")) == "fe80::7%3"


@pytest.mark.gpu
@pytest.mark.sizes(2)
def test_on_a_gpu_a_peer_that_is_an_original_works_with_ours(comm):
    group, x = mock.Mock(wraps=StatelessGroup(comm), rank=comm.rank, world_size=2), torch.zeros(4, device=comm.device)
    if comm.rank == 0:
        pynccl = vllm.PyNcclCommunicator(group, comm.device, timeout=30)
        pynccl.all_reduce(x.fill_(1), x)
        pynccl.synchronize()
        end = pynccl.destroy
    else:
        nccl, stream = vllm.NCCLLibrary(), torch.cuda.current_stream().cuda_stream
        handle = nccl.ncclCommInitRank(2, nccl.unique_id_from_bytes(bytes(group.broadcast_obj(None, src=0))), 1)
        nccl.ncclAllReduce(x.data_ptr(), x.data_ptr(), 1, FLOAT, SUM, handle, stream)
        nccl.ncclAllReduce(x.fill_(2).data_ptr(), x.data_ptr(), 4, FLOAT, SUM, handle, stream)
        end = functools.partial(nccl.ncclCommDestroy, handle)
    assert x.tolist() == [3] * 4 and group.broadcast_obj.call_count == 1
    comm.barrier()
    end()


# Naming


def leave_out_a_call(comm, dialect, folder):
    x, last = torch.ones(8, device=comm.device), comm.world_size - 1
    with enabled(comm, dialect) as pynccl:
        pynccl.all_reduce(x)
        pynccl.synchronize()
        assert pynccl.failure is None
        comm.barrier()
        internal.set_timeout(pynccl.communicator, 1)  # only now, since joining may take longer
        if comm.rank == last:
            until(lambda: pynccl.failure, 20)
        else:
            named = f"rank {last} never arrived at collective 1, all_reduce of 8 float32"
            with ends_with(pl.CollectiveTimeoutError, 10, [last], named):
                pynccl.all_reduce(x)
                pynccl.synchronize()
        assert pynccl.failure.ranks == [last]
        pytest.raises(pl.CollectiveTimeoutError, pynccl.all_reduce, x).match("has failed")
        pytest.raises(pl.CollectiveTimeoutError, pynccl.synchronize)
        pynccl.disabled = True
        made = ["all_reduce"] * (1 if comm.rank == last else 2)
        assert [call["operation"] for call in pynccl.history()] == made
        path = pynccl.save_history(folder)
        record = json.loads(path.read_text())
        assert (path.parent, record["rank"], record["failure"]["ranks"]) == (folder, comm.rank, [last])
        assert [call["operation"] for call in record["calls"]] == made
    comm.barrier()


@IN_EACH_DIALECT
@pytest.mark.host
@pytest.mark.sizes(3)
def test_a_stuck_rank_is_named_and_on_record(comm, dialect, tmp_path):
    leave_out_a_call(comm, dialect, tmp_path)


@pytest.mark.gpu
@pytest.mark.sizes(2)
def test_on_a_gpu_a_stuck_rank_is_named_and_on_record(comm, tmp_path):
    leave_out_a_call(comm, "vllm", tmp_path)


def lose_rank_1(rank, dialects, on_failure):
    os.environ["PYNCCL_LITE_ON_FAILURE"] = on_failure
    with rank.join(timeout=60) as comm:
        made = [DIALECTS[each].PyNcclCommunicator(StatelessGroup(comm), "cpu", timeout=math.inf) for each in dialects]
    rank.meet()
    if rank.number == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    for pynccl in made:
        pynccl.disabled = False
        with ends_with(pl.PeerLostError, 10, [1], "rank 1 has died"):
            pynccl.all_reduce(torch.ones(2))
    return "named"


def test_a_dead_rank_is_named():
    assert run_job(lose_rank_1, 3, "cpu", list(DIALECTS), "", lost=[1]) == {0: "named", 2: "named"}


def test_the_variable_makes_a_failure_end_the_process():
    assert run_job(lose_rank_1, 2, "cpu", ["vllm"], "exit", lost=[1], status=1) == {0: None}


# What the originals lack


@IN_EACH_DIALECT
@pytest.mark.host
@pytest.mark.sizes(2)
def test_an_abort_from_another_thread_frees_a_call_and_fails_the_peer(comm, dialect):
    def receive():
        pytest.raises(pl.ClosedError, pynccl.recv, torch.ones(2), 0)

    def abort():
        until(pynccl.history)
        pynccl.abort()

    with enabled(comm, dialect) as pynccl:
        comm.barrier()
        if comm.rank == 1:
            in_threads(receive, abort)
            pytest.raises(pl.ClosedError, pynccl.synchronize)
            assert pynccl.failure is None and [call["operation"] for call in pynccl.history()] == ["recv"]
        else:
            until(lambda: pynccl.failure)
            assert (type(pynccl.failure), pynccl.failure.ranks) == (pl.PeerLostError, [1])


@IN_EACH_DIALECT
def test_synchronize_waits_for_the_gpu_as_long_as_it_is_told(fake, dialect):
    pynccl = DIALECTS[dialect].PyNcclCommunicator(fake_group(), 0)
    pynccl.synchronize()
    fake.set(FAKE_BUSY=1)
    pytest.raises(pl.CollectiveTimeoutError, pynccl.synchronize, 0.05).match("within 0.05 s")


@IN_EACH_DIALECT
def test_at_one_rank_there_is_nothing_to_wait_for_or_to_tell(dialect):
    pynccl = DIALECTS[dialect].PyNcclCommunicator(fake_group(world_size=1), "cpu")
    assert (pynccl.synchronize(), pynccl.abort(), pynccl.failure, pynccl.history()) == (None, None, None, [])
    pytest.raises(pl.DisabledError, pynccl.save_history).match("it has one rank")


def test_the_record_is_that_of_a_bound_stream_that_has_failed(fake):
    pynccl, stream = vllm.PyNcclCommunicator(fake_group(), 0), types.SimpleNamespace(cuda_stream=5)
    pynccl.bind_stream(stream)
    pynccl.broadcast(X, 0, types.SimpleNamespace(cuda_stream=6))
    fake.set(FAKE_RESULT_ncclSend=2)
    pytest.raises(pl.NcclError, pynccl.send, X, 1, stream)
    assert isinstance(pynccl.failure, pl.NcclError)
    assert [call["operation"] for call in pynccl.history()] == ["send"]
    assert json.loads(pynccl.save_history().read_text())["failure"]["error"] == "NcclError"


def test_destroy_does_not_wait_out_the_timeout_for_a_peer_that_never_receives(fake):
    (sender, receiver), _ = join_as_threads(fake, OURS, OURS)
    sender.send(X, 1)
    with mock.patch.object(dropin, "_DESTROY_SECONDS", 0.3):
        sender.destroy()
    assert not sender.available and "within 0.3 s" in str(sender.failure)
    until(lambda: receiver.failure)
