"""What the engines read from a communicator, and what they do with it."""

import gc
import importlib.metadata
import weakref
from unittest import mock

import pytest
import torch

import pynccl_lite as pl
from pynccl_lite.compat import sglang

from ..fakes import Array
from .drop_ins import DIALECTS, IN_EACH_DIALECT, drop_in, enabled
from .groups import fake_group


@IN_EACH_DIALECT
@pytest.mark.host
@pytest.mark.sizes(2)
def test_on_the_cpu_it_has_the_attributes_of_one_on_a_gpu(comm, dialect):
    with drop_in(comm, dialect) as first, drop_in(comm, dialect) as second:
        major, minor, patch = map(int, first.nccl.ncclGetVersion().split("."))
        assert first.nccl_version == major * 10000 + minor * 100 + patch
        assert f"{major}.{minor}.{patch}" in {each.version for each in importlib.metadata.distributions()}
        ids = [bytes(each.unique_id.internal).hex() for each in (first, second)]  # vLLM's key for a communicator
        assert comm.all_gather_json(ids) == [ids, ids] and ids[0] != ids[1] and len(ids[0]) == 256
        gc.collect()
        assert None is not first.comm.value != second.comm.value  # and SGLang's


@pytest.mark.host
@pytest.mark.sizes(2)
def test_the_cpu_needs_no_libnccl(comm):
    missing = mock.patch.object(sglang.NCCLLibrary, "__init__", side_effect=pl.Error("no libnccl"))
    with missing, enabled(comm, "sglang") as pynccl:
        assert (pynccl.nccl, pynccl.nccl_version) == (None, 0)
        assert pynccl.outplace_all_reduce(torch.ones(2)).tolist() == [2, 2]


@pytest.mark.parametrize("dialect", ["vllm", "sglang"])
@pytest.mark.host
@pytest.mark.sizes(2)
def test_a_window_on_the_cpu_has_a_value(comm, dialect):
    x = torch.ones(1024)
    with drop_in(comm, dialect) as pynccl:
        for _ in range(2):
            window = pynccl.register_comm_window_raw(x.data_ptr(), x.nbytes)
            assert window.value == x.data_ptr()
            pytest.raises(pl.ArgumentError, pynccl.register_comm_window, x).match("already")
            pynccl.deregister_comm_window(window)


@pytest.mark.sizes(2)
def test_sglang_may_destroy_the_handle_itself(comm):
    """As its weight cache does."""
    x = torch.ones(2, device=comm.device)
    with enabled(comm, "sglang") as pynccl:
        pynccl.all_reduce(x)
        handle, pynccl.comm = pynccl.comm, None
        pynccl.nccl.ncclCommDestroy(handle)
        assert x.tolist() == [2, 2] and pynccl.failure is None
        pytest.raises(pl.ClosedError, pynccl.all_reduce, x)


@pytest.mark.parametrize("function", ["ncclCommDestroy", "ncclCommAbort"])
def test_a_handle_that_is_freed_through_the_library_is_freed_once_and_not_used_again(fake, function):
    pynccl = sglang.PyNcclCommunicator(fake_group(), 0)
    pynccl.disabled = False
    foreign = pynccl.nccl.ncclCommInitRank(1, pynccl.unique_id, 0)
    fake.calls()
    for handle in (foreign, pynccl.comm.value):
        getattr(pynccl.nccl, function)(handle)
    pytest.raises(pl.ClosedError, pynccl.send, Array(0x7100000000, (4,)), 1)
    pynccl.destroy()
    assert fake.calls("ncclComm") == [(function, foreign.value), (function, pynccl.comm.value)]


@IN_EACH_DIALECT
def test_a_dropped_communicator_lets_go_of_its_group_at_once(fake, dialect):
    """A torch group that is left to the collector ends in whatever thread that runs."""
    pynccl = weakref.ref(DIALECTS[dialect].PyNcclCommunicator(fake_group(), 0))
    assert pynccl() is None
