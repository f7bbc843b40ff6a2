"""What a peer that is another program sees of us."""

import base64
import ctypes
import types
import warnings

import pytest
import torch

import pynccl_lite as pl
from pynccl_lite.comm import internal
from pynccl_lite.compat import sglang, vllm

from ..fakes import UID, Array, Stream, modules
from .groups import fake_group

FLOAT, SUM = 7, 0
X = Array(0x7100000000, (4,))


def test_joining_by_id_sends_one_float_and_nothing_else(fake):
    pynccl = vllm.PyNcclCommunicator.from_unique_id_bytes(base64.b64decode(base64.b64encode(UID)), 1, 3, "cuda:1")
    assert (pynccl.group, pynccl.nccl_version, pynccl.disabled) == (None, 22809, False)
    pytest.raises(pl.ArgumentError, pynccl.bind_stream, Stream(5)).match("has none")
    pynccl.destroy()
    init, warm_up, end = fake.calls()
    assert init[:4] == ("ncclCommInitRankConfig", 3, int.from_bytes(b"\1" + UID, "big"), 1)
    assert (warm_up[0], *warm_up[3:6], end[0]) == ("ncclAllReduce", 1, FLOAT, SUM, "ncclCommDestroy")


def be_a_foreign_worker(text, tensors):
    """vLLM's side of a weight transfer, in bare calls."""
    nccl, stream = vllm.NCCLLibrary(), vllm.cudaStream_t(torch.cuda.current_stream().cuda_stream)
    handle = nccl.ncclCommInitRank(2, nccl.unique_id_from_bytes(base64.b64decode(text, validate=True)), 1)
    one = torch.ones(1, device="cuda")
    nccl.ncclAllReduce(one.data_ptr(), one.data_ptr(), 1, FLOAT, SUM, handle, stream)
    assert one.item() == 1  # we add a zero
    for x in tensors:
        dtype = vllm.ncclDataTypeEnum.from_torch(x.dtype)
        nccl.ncclBroadcast(vllm.buffer_type(), vllm.buffer_type(x.data_ptr()), x.numel(), dtype, 0, handle, stream)
    torch.cuda.synchronize()
    nccl.ncclCommDestroy(handle)


@pytest.mark.gpu
@pytest.mark.sizes(2)
@pytest.mark.parametrize("way", ["core", "drop-in"])
def test_a_foreign_worker_receives_weights(comm, way):
    uid = pl.unique_id() if comm.rank == 0 else b""
    text = comm.broadcast_json(base64.b64encode(uid).decode())
    weights = [torch.arange(7, device="cuda").bfloat16(), torch.arange(1 << 20, device="cuda").float()]
    if comm.rank == 1:
        received = [torch.zeros_like(x) for x in weights]
        be_a_foreign_worker(text, received)
        torch.testing.assert_close(received, weights)
        return
    make = pl.Communicator if way == "core" else vllm.PyNcclCommunicator.from_unique_id_bytes
    ours = make(uid, 0, 2, device=comm.device, timeout=30)
    for x in weights:
        ours.broadcast(x, 0)
    if way == "core":
        ours.close()
    else:
        ours.destroy()


def test_joining_by_id_refuses_what_cannot_work(monkeypatch):
    join = vllm.PyNcclCommunicator.from_unique_id_bytes
    pytest.raises(ValueError, join, UID[1:], 0, 2, 0).match("127 bytes")
    pytest.raises(ValueError, join, UID, 2, 2, 0).match("rank is 2")
    pytest.raises(ValueError, join, UID, 0, 2, "cpu").match("expected a GPU")
    pytest.raises(RuntimeError, join, UID, 0, 2, 0, "/nowhere/libnccl.so").match("/nowhere")
    monkeypatch.setenv("VLLM_DISABLE_PYNCCL", "1")
    with pytest.warns(RuntimeWarning, match="VLLM_DISABLE_PYNCCL"):
        join(UID, 0, 2, 0).broadcast(torch.ones(1), 0)


def test_an_id_travels_in_the_structure_that_the_groups_own_workers_take(fake):
    class TheirId(ctypes.Structure):
        _fields_ = (("internal", ctypes.c_byte * 128),)

    group = type("StatelessProcessGroup", (types.SimpleNamespace,), {"__module__": "vllm.distributed.utils"})
    wrapper = {"vllm.distributed.device_communicators.pynccl_wrapper": types.SimpleNamespace(ncclUniqueId=TheirId)}
    first = group(**vars(fake_group()))
    with modules(**wrapper):
        vllm.PyNcclCommunicator(first, 0)
    assert [(type(each), bytes(each)) for each in first.sent] == [(TheirId, UID)]
    second = vllm.PyNcclCommunicator(fake_group(rank=1, answer=TheirId.from_buffer_copy(UID[::-1])), 0)
    assert bytes(second.unique_id) == UID[::-1]


def test_a_rank_on_the_cpu_cannot_join_one_on_a_gpu(fake):
    join, first = vllm.PyNcclCommunicator, fake_group()
    pytest.raises(pl.MismatchError, join, fake_group(1, answer=UID), "cpu").match("rank 0 is on a GPU")
    pytest.raises(pl.CollectiveTimeoutError, join, first, "cpu", timeout=0.01)
    pytest.raises(pl.MismatchError, join, fake_group(1, answer=first.sent[0]), 0).match("on the CPU")


def test_the_library_that_is_named_is_the_one_used(fake):
    pynccl = vllm.PyNcclCommunicator(fake_group(), 0, str(fake.folder / "old.so"))
    assert pynccl.nccl_version == internal.nccl_info(pynccl.communicator).library.version_code == 21801
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        pynccl.suspend()
    assert "needs NCCL 2.29.7, and this is 2.18.1" in str(caught[0].message)
    pytest.raises(pl.ArgumentError, pynccl.register_comm_window_raw, 4096, 64).match("needs NCCL 2.27.3")


def test_sglangs_options_and_windows_reach_nccl(fake):
    pynccl = sglang.PyNcclCommunicator(fake_group(), 0, None, True, 2)
    assert fake.calls("policy") == [("policy", 2)]
    window = pynccl.register_comm_window_raw(0x7100000000, 8192)
    assert window.value == 0x7100000000
    pynccl.deregister_comm_window(window)
    pytest.raises(pl.ArgumentError, pynccl.deregister_comm_window, window).match("a window of this communicator")
    assert fake.calls() == [
        ("ncclCommWindowRegister", window.value, 8192, 1),
        ("ncclCommWindowDeregister", window.value),
    ]


def test_suspending_covers_bound_streams_and_refuses_calls(fake):
    pynccl, bound = vllm.PyNcclCommunicator(fake_group(), 0), types.SimpleNamespace(cuda_stream=5)
    pynccl.bind_stream(bound)
    pynccl.bind_stream(bound)
    handles = [call[-2] for call in fake.calls("ncclAllReduce")]
    for stream in (types.SimpleNamespace(cuda_stream=6), bound):
        pynccl.broadcast(X, 0, stream)
    assert [call[-2] for call in fake.calls()] == handles and len(set(handles)) == 2
    pynccl.group_start()
    pynccl.broadcast(X, 0, bound)
    pytest.raises(ValueError, pynccl.suspend).match("has a group open")
    assert not fake.calls()
    for _ in range(2):
        pynccl.suspend()
    pytest.raises(pl.DisabledError, pynccl.broadcast, X, 0, bound).match("suspended")
    for _ in range(2):
        pynccl.resume()
    assert fake.calls() == [("ncclCommSuspend", each, 1) for each in handles] + [
        ("ncclCommResume", each) for each in handles
    ]
    pynccl.broadcast(X, 0, bound)
    assert fake.calls()[0][-2] == handles[1]
