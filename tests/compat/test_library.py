import ctypes
import re

import pytest
import torch
from torch.distributed import ReduceOp

import pynccl_lite as pl
from pynccl_lite.compat import sglang, vllm

from ..fakes import UID, wheel_folder


def test_the_real_library_gives_a_signed_id_and_errors_that_callers_know():
    nccl = pl.NCCLLibrary()
    unique_id = nccl.ncclGetUniqueId()
    assert len(unique_id.internal) == 128 and any(unique_id.internal)
    assert list(nccl.unique_id_from_bytes(UID).internal)[63:66] == [126, -128, -126]
    assert re.fullmatch(r"2\.\d+\.\d+", nccl.ncclGetVersion())
    assert nccl.ncclGetErrorString(4).startswith("invalid argument") and nccl.NCCL_CHECK(0) is None
    pytest.raises(RuntimeError, nccl.NCCL_CHECK, ctypes.c_int(4)).match("^NCCL error: .*invalid argument")
    pytest.raises(RuntimeError, nccl.ncclGroupEnd).match("^NCCL error: ncclGroupEnd")
    assert nccl.has_symbol("ncclSend") and not nccl.has_symbol("ncclSent")


def test_enums_are_the_headers():
    header = dict(re.findall(r"(nccl\w+)\s*=\s*(\d+)", (wheel_folder() / "include/nccl.h").read_text()))
    for enum in (vllm.ncclDataTypeEnum, vllm.ncclRedOpTypeEnum):
        members = {name: value for name, value in vars(enum).items() if name.startswith("nccl")}
        assert members == {name: int(header[name]) for name in members} != {}
    assert vllm.ncclDataTypeEnum.from_torch(torch.bfloat16) == int(header["ncclBfloat16"])
    assert vllm.ncclRedOpTypeEnum.from_torch(ReduceOp.MIN) == int(header["ncclMin"])
    assert not vllm.ncclDataTypeEnum.supports_torch_dtype(torch.int16)
    pytest.raises(ValueError, vllm.ncclDataTypeEnum.from_torch, torch.int16)
    pytest.raises(ValueError, vllm.ncclRedOpTypeEnum.from_torch, ReduceOp.BXOR)


def test_arguments_reach_c_in_order(fake):
    fake.set(FAKE_VERSION=23000)
    nccl, x, y, count, stream = sglang.NCCLLibrary(), 0x7100000000, 0x7200000000, 2**32 + 1, 0x7300000000
    assert (nccl.ncclGetVersion(), nccl.ncclGetRawVersion()) == ("2.30.0", 23000)
    config = sglang.ncclConfig_t.create()
    config.CTAPolicy = 2
    nccl.ncclCommInitRankConfig(4, nccl.ncclGetUniqueId(), 3, config)
    assert fake.calls("policy") == [("policy", 2)]
    comm = nccl.ncclCommInitRank(4, nccl.ncclGetUniqueId(), 3)
    assert fake.calls() == [("ncclCommInitRank", 4, UID[-1], 3)]
    for name, arguments in (
        ("ncclAllReduce", (x, y, count, 7, 2)),
        ("ncclReduce", (x, y, count, 7, 2, 1)),
        ("ncclReduceScatter", (x, y, count, 7, 2)),
        ("ncclAllGather", (x, y, count, 7)),
        ("ncclBroadcast", (x, y, count, 7, 1)),
        ("ncclSend", (x, count, 7, 1)),
        ("ncclRecv", (x, count, 7, 1)),
    ):
        getattr(nccl, name)(sglang.buffer_type(arguments[0]), *arguments[1:], comm, sglang.cudaStream_t(stream))
        assert fake.calls() == [(name, *arguments, comm.value, stream)]
    address = nccl.ncclMemAlloc(4096)
    nccl.ncclCommWindowDeregister(comm, nccl.ncclCommWindowRegister(comm, address, 4096, 1))
    nccl.ncclMemFree(address)
    nccl.ncclCommAbort(comm)
    assert [call[1:] for call in fake.calls()] == [(4096,), (address, 4096, 1), (address,), (address,), (comm.value,)]
