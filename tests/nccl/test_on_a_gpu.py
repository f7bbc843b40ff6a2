"""Every bound function, called through the raw binding on two ranks, with its result checked."""

import struct
from ctypes import byref, c_float, c_int, c_uint64, c_void_p, sizeof

import pytest
import torch

from pynccl_lite.cluster.sharing import Sharing
from pynccl_lite.comm import internal
from pynccl_lite.nccl import DataType, Library, RedOp, UniqueId, abi

FLOAT, SUM, N = DataType.float32, RedOp.sum, 1024
NEED_PEERS_MEMORY = {"ncclPutSignal", "ncclSignal", "ncclWaitSignal", "ncclWinGetUserPtr", "ncclGetPeerDevicePointer"}


class Nccl:
    """The library, without the prefix "nccl", and with a note of what has been called."""

    def __init__(self, comm):
        self.library, self.called = Library(), set()
        self.comm, self.rank = comm, comm.rank
        self.stream = torch.cuda.current_stream().cuda_stream

    def __getattr__(self, name):
        self.called.add("nccl" + name)
        return getattr(self.library, "nccl" + name)

    def has(self, name):
        return self.library.has("nccl" + name)

    def shared_id(self, uid=None):
        """Rank 0's."""
        if uid is None:
            uid = UniqueId()
            if self.rank == 0:
                self.GetUniqueId(uid)
        return UniqueId.from_bytes(bytes.fromhex(self.comm.broadcast_json(bytes(uid).hex())))

    def ask(self, name, handle):
        getattr(self, name)(handle, answer := c_int(-1))
        return answer.value

    def sum_of(self, value, handle):
        x = filled(value)
        self.AllReduce(x.data_ptr(), x.data_ptr(), N, FLOAT, SUM, handle, self.stream)
        return x.unique().item()


def filled(*values):
    return torch.tensor(values, dtype=torch.float32, device="cuda").repeat_interleave(N)


def coll_config():
    unset = dict.fromkeys(("minCTAs", "maxCTAs", "nvlsCTAs", "cgaClusterSize", "CTAPolicy"), abi.UNSET)
    return abi.CollConfig(sizeof(abi.CollConfig), abi.API_MAGIC, abi.LAYOUT_VERSION, forceAlgSelection=1, **unset)


def collectives(nccl, handle):
    rank = nccl.rank
    # Rank r has 10 * r + 1 and 10 * r + 2, and the root is 1. What is not written stays 0.
    for name, arguments, by_rank in (
        ("AllReduce", (SUM,), [(12, 0), (12, 0)]),
        ("Reduce", (SUM, 1), [(0, 0), (12, 0)]),
        ("Broadcast", (1,), [(11, 0), (11, 0)]),
        ("AllGather", (), [(1, 11), (1, 11)]),
        ("ReduceScatter", (SUM,), [(12, 0), (14, 0)]),
        ("AlltoAll", (), [(1, 11), (2, 12)]),
        ("Gather", (1,), [(0, 0), (1, 11)]),
        ("Scatter", (1,), [(11, 0), (12, 0)]),
    ):
        for function, config in ((name, ()), (name + "Config", (coll_config(),))):
            if nccl.has(function):
                x, out = filled(10 * rank + 1, 10 * rank + 2), filled(0, 0)
                getattr(nccl, function)(
                    x.data_ptr(), out.data_ptr(), N, FLOAT, *arguments, handle, nccl.stream, *config
                )
                assert torch.equal(out, filled(*by_rank[rank])), function

    x, out = filled(rank + 5), filled(0)
    nccl.GroupStart()
    nccl.Send(x.data_ptr(), N, FLOAT, 1 - rank, handle, nccl.stream)
    nccl.Recv(out.data_ptr(), N, FLOAT, 1 - rank, handle, nccl.stream)
    nccl.GroupEnd()
    nccl.Bcast(x.data_ptr(), N, FLOAT, 1, handle, nccl.stream)
    assert (out.unique().item(), x.unique().item()) == (6 - rank, 6)

    nccl.RedOpCreatePreMulSum(op := c_int(), byref(c_float(2 + rank)), FLOAT, 1, handle)
    nccl.AllReduce(x.data_ptr(), x.data_ptr(), N, FLOAT, op, handle, nccl.stream)
    nccl.RedOpDestroy(op, handle)
    assert x.unique().item() == 2 * 6 + 3 * 6

    if nccl.has("GroupSimulateEnd"):
        nccl.GroupStart()
        nccl.AllReduce(x.data_ptr(), x.data_ptr(), N, FLOAT, SUM, handle, nccl.stream)
        nccl.GroupSimulateEnd(info := abi.SimInfo(sizeof(abi.SimInfo), 0x74685283, abi.LAYOUT_VERSION, -1))
        assert info.estimatedTime > 0 and x.unique().item() == 30


class Memory:
    def __init__(self, address):
        self.__cuda_array_interface__ = {"shape": (2 * N,), "typestr": "<f4", "data": (address, False), "version": 2}


def memory(nccl, handle, peers_reach_it):
    rank, address, key = nccl.rank, c_void_p(), c_void_p()
    nccl.MemAlloc(address, 8 * N)
    x = torch.as_tensor(Memory(address.value), device="cuda")
    for register, deregister, flags in (
        (nccl.CommRegister, nccl.CommDeregister, ()),
        (nccl.CommWindowRegister, nccl.CommWindowDeregister, (1,)),
    ):
        register(handle, address, 8 * N, key, *flags)
        x.fill_(rank + 1)
        nccl.AllReduce(address, address, 2 * N, FLOAT, SUM, handle, nccl.stream)
        assert x.unique().item() == 3
        if flags and peers_reach_it and nccl.has("PutSignal"):
            one_sided(nccl, handle, key, x)
        deregister(handle, key)
    nccl.MemFree(address)

    if nccl.has("CommSuspend"):
        nccl.CommSuspend(handle, 1)
        nccl.CommMemStats(handle, 1, suspended := c_uint64())
        nccl.CommResume(handle)
        assert suspended.value == 1 and nccl.sum_of(4, handle) == 8


def one_sided(nccl, handle, window, x):
    peer = 1 - nccl.rank
    nccl.WinGetUserPtr(handle, window, own := c_void_p())
    assert own.value == x.data_ptr()
    x.copy_(filled(20 + nccl.rank, 0))
    nccl.comm.barrier()
    nccl.PutSignal(x.data_ptr(), N, FLOAT, peer, window, 4 * N, 0, 0, 0, handle, nccl.stream)
    nccl.Signal(peer, 0, 0, 0, handle, nccl.stream)
    nccl.comm.barrier()  # both signals have been sent, and so the wait, which nothing could end, is sure to
    nccl.WaitSignal(1, abi.WaitSignalDesc(2, peer, 0, 0), handle, nccl.stream)
    assert torch.equal(x, filled(20 + nccl.rank, 20 + peer))
    nccl.comm.barrier()
    nccl.GetPeerDevicePointer(window, 0, peer, theirs := c_void_p())
    gpu = internal.nccl_info(nccl.comm).gpu
    with gpu.entered():
        assert gpu.download(theirs.value, 4, nccl.stream) == struct.pack("f", 20 + peer)
    nccl.comm.barrier()


def membership(nccl, handle):
    rank, config, child = nccl.rank, nccl.library.config(), c_void_p()
    nccl.CommSplit(handle, 0, -rank, child, None)
    assert nccl.ask("CommUserRank", child) == 1 - rank
    nccl.CommFinalize(child)
    nccl.CommDestroy(child)

    if nccl.has("CommInitRankScalable"):
        nccl.CommInitRankScalable(child, 2, rank, 1, nccl.shared_id(), config)
        assert nccl.sum_of(rank + 1, child) == 3
        nccl.comm.barrier()  # revoke and abort drop what the proxy has yet to send, and the peer would wait for ever
        if nccl.has("CommRevoke"):
            nccl.CommRevoke(child, 0)
            assert "invalid usage" in str(pytest.raises(RuntimeError, nccl.sum_of, 1, child).value)
            assert b"revoked" in nccl.GetLastError(child).lower()
        nccl.CommAbort(child)

    alone = c_void_p()
    if rank == 0 and nccl.has("CommShrink"):
        nccl.CommShrink(handle, c_int(1), 1, alone, None, 0)
        assert (nccl.ask("CommCount", alone), nccl.sum_of(7, alone)) == (1, 7)
    if nccl.has("CommGrow"):
        uid = UniqueId()
        if rank == 0:
            nccl.CommGetUniqueId(alone, uid)
        nccl.CommGrow(alone, 2, nccl.shared_id(uid), 1 if rank else -1, child, config)
        assert (nccl.ask("CommUserRank", child), nccl.sum_of(rank + 1, child)) == (rank, 3)
        nccl.CommDestroy(child)
    nccl.CommDestroy(alone)


def call_everything(comm):
    nccl, handle, device = Nccl(comm), c_void_p(), comm.device.index
    peers_reach_it = internal.gpu_sharing(comm) is not Sharing.SOCKETS
    nccl.GetVersion(version := c_int())
    assert version.value == nccl.library.version_code and nccl.GetErrorString(0) == b"no error"
    nccl.CommInitAll(handle, 1, c_int(device))
    assert (nccl.ask("CommCount", handle), nccl.ask("CommCuDevice", handle)) == (1, device)
    nccl.CommDestroy(handle)
    nccl.CommInitRankConfig(handle, 2, nccl.shared_id(), comm.rank, nccl.library.config(maxCTAs=2))
    assert nccl.sum_of(comm.rank + 1, handle) == 3
    nccl.CommDestroy(handle)

    nccl.CommInitRank(handle, 2, nccl.shared_id(), comm.rank)
    collectives(nccl, handle)
    memory(nccl, handle, peers_reach_it)
    membership(nccl, handle)
    assert nccl.ask("CommGetAsyncError", handle) == 0
    comm.barrier()
    nccl.CommDestroy(handle)
    return (
        set(filter(nccl.library.has, abi.SIGNATURES)) - nccl.called - (set() if peers_reach_it else NEED_PEERS_MEMORY)
    )


@pytest.mark.gpu
@pytest.mark.sizes(2)
def test_every_function_that_this_nccl_has_gives_the_right_result(ranks):
    assert set.intersection(*ranks(call_everything)) == set()
