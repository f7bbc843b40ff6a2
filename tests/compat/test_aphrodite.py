import logging
import os

import pytest
import torch
import torch.distributed as dist

import pynccl_lite as pl
from pynccl_lite.compat import aphrodite

from ..fakes import UID, Array, Stream
from ..jobs import ON_EACH_DEVICE
from ..programs import python
from .groups import fake_group


@ON_EACH_DEVICE
@pytest.mark.parametrize("size", [2, 4])
def test_forked_workers_with_no_synchronisation(device, size):
    assert python("-m", "tests.compat.forked", device, size).stdout.count("passed\n") == size


def test_the_top_level_names_are_its_own():
    assert (pl.PyNcclCommunicator, pl.NCCLLibrary) == (aphrodite.PyNcclCommunicator, aphrodite.NCCLLibrary)


def test_a_call_takes_its_argument_else_the_chosen_stream_else_the_current_one(fake):
    comm, x = pl.PyNcclCommunicator(fake_group(), 0), Array(0x7100000000, (4,))
    assert (bytes(comm.unique_id), comm.comm.value) == (UID, fake.calls("ncclAllReduce")[0][-2])
    own, chosen = comm.stream, Stream(22)
    with Stream(11), comm.change_state():
        comm.all_reduce(x)
        with pytest.raises(KeyError), comm.change_state(stream=chosen):
            assert comm.stream is chosen
            comm.send(x, 1)
            comm.recv(x, 1, Stream(33))
            with comm.change_state(enable=True):
                comm.all_reduce(x)
            raise KeyError
        comm.all_reduce(x)
    assert [call[-1] for call in fake.calls()] == [11, 22, 33, 22, 11]
    assert comm.disabled and comm.stream is own


@pytest.fixture
def alone(tmp_path, monkeypatch):
    monkeypatch.setattr(pl.cuda, "device_count", lambda: 0)
    yield lambda **options: aphrodite.init_distributed_environment(1, 0, f"file://{tmp_path}/store", **options)
    aphrodite.destroy_distributed_environment()


def test_one_rank_needs_no_communicator(alone):
    pytest.raises(pl.Error, aphrodite.get_world_group).match("init_distributed_environment first")
    pytest.raises(pl.ArgumentError, alone, backend="mpi").match("backend is 'mpi'")
    alone()
    pytest.raises(pl.Error, aphrodite.get_tp_group).match("ensure_model_parallel_initialized first")
    pytest.raises(pl.ArgumentError, aphrodite.ensure_model_parallel_initialized, 2, 1).match("2 x 1, expected .* 1")
    aphrodite.ensure_model_parallel_initialized(1, 1)
    comm, x = pl.PyNcclCommunicator(None, "cuda:0"), torch.ones(2)
    with aphrodite.graph_capture(), comm.change_state(enable=True):
        comm.all_reduce(x)
        assert aphrodite.tensor_model_parallel_all_reduce(x).tolist() == [1, 1]
    assert (comm.available, comm.disabled, comm.stream, comm.world_size) == (False, True, None, 1)


def test_groups_that_cannot_carry_an_id_are_refused(alone, monkeypatch):
    pytest.raises(pl.ArgumentError, pl.PyNcclCommunicator, None, 0).match("an initialised torch.distributed")
    alone()
    pytest.raises(pl.ArgumentError, pl.PyNcclCommunicator, "world", 0).match("group is 'world'")
    pytest.raises(pl.ArgumentError, pl.PyNcclCommunicator, dist.GroupMember.NON_GROUP_MEMBER, 0).match("no member")
    pytest.raises(pl.ArgumentError, pl.PyNcclCommunicator, fake_group(rank=2), 0).match("rank is 2")
    monkeypatch.setattr(dist, "get_backend", lambda _: "nccl")
    pytest.raises(pl.ArgumentError, pl.PyNcclCommunicator, None, 0).match("backend nccl")


def test_updating_variables_warns_of_a_change_alone(monkeypatch, caplog):
    for name in ("SAME", "OTHER", "NEW"):
        monkeypatch.setenv(name, "1")
    del os.environ["NEW"]
    with caplog.at_level(logging.WARNING):
        aphrodite.update_environment_variables({"SAME": "1", "OTHER": "2", "NEW": "3"})
    assert caplog.messages == ["OTHER changes from '1' to '2'"]
    assert [os.environ[name] for name in ("SAME", "OTHER", "NEW")] == ["1", "2", "3"]
