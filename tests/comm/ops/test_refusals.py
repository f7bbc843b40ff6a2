"""Bad input is refused before anything is enqueued. Only rank 0 is given it, so anything sent would show."""

import contextlib
import re

import numpy as np
import pytest

import pynccl_lite as pl

from ...arrays import OnlyDLPack, OnlyInterface

pytestmark = pytest.mark.sizes(2)


@contextlib.contextmanager
def refused(text):
    with pytest.raises(pl.ArgumentError, match=re.escape(text)):
        yield


def still_works(comm):
    assert comm.all_gather_json(comm.rank) == [0, 1]


def every_argument(comm, bad, good):
    """Each call, with `bad` as each of its arrays."""
    for name in (
        "all_reduce",
        "reduce",
        "broadcast",
        "all_gather",
        "gather",
        "reduce_scatter",
        "scatter",
        "all_to_all",
    ):
        yield f"{name}: x", lambda name=name: getattr(comm, name)(bad)
        yield f"{name}: out", lambda name=name: getattr(comm, name)(good, out=bad)
    yield "send: x", lambda: comm.send(bad, 1)
    yield "recv: x", lambda: comm.recv(bad, 1)
    yield "all_reduce: x", lambda: comm.prepare("all_reduce", bad)


def test_strided_views(comm, xp):
    square = xp.blank((4, 4))
    comm.all_reduce(source := xp.blank((4, 4)))  # the first call of all is remembered in another form
    comm.all_reduce(square)  # a good call of the same shape must not open the way
    comm.all_reduce(source, out=square)
    comm.all_reduce(square, out=source)
    if comm.rank == 0:
        with refused("all_reduce: out has strides"):
            comm.all_reduce(source, out=square.T)
        with refused("all_reduce: x has strides"):
            comm.all_reduce(square.T, out=source)
    views = square[:, 0], square.T, xp.module.broadcast_to(square[0], (4, 4)), OnlyDLPack(square.T)
    for view in views if comm.rank == 0 else ():
        for start, call in every_argument(comm, view, square):
            with refused(f"{start} has strides"):
                call()
    still_works(comm)


def test_wrong_device(comm, xp):
    import torch

    wrong = {"meta": (torch.empty(4, device="meta"), "has no memory of its own")}
    if comm.engine == "nccl":
        wrong["torch"] = torch.zeros(4), f"is on cpu, expected {comm.device}"
        wrong["numpy"] = np.zeros(4), f"is on cpu, expected {comm.device}"
        wrong["interface"] = OnlyInterface(xp.blank((4,)), data=(np.zeros(4).ctypes.data, False)), "points at"
    for array, problem in wrong.values() if comm.rank == 0 else ():
        for start, call in every_argument(comm, array, xp.blank((4,))):
            with refused(f"{start} {problem}"):
                call()
    still_works(comm)


def test_sizes_types_ranks_and_ops(comm, xp):
    x, odd = xp.blank((4, 8)), xp.blank((3,))
    halves = {"send_sizes": [2, 2], "recv_sizes": [2, 2]}
    cases = {
        "all_gather: out has 96 elements, expected 64 (2 ranks x 32)": lambda: comm.all_gather(x, out=xp.blank((96,))),
        "all_reduce: out has 3 elements, expected 32 (like x)": lambda: comm.all_reduce(x, out=odd),
        "reduce_scatter: out has 3 elements, expected 16 (32 / 2 ranks)": lambda: comm.reduce_scatter(x, out=odd),
        "out has dtype float32, expected int32": lambda: comm.all_to_all(x, out=xp.blank((4, 8), "float32")),
        "reduce_scatter: x has 3 rows, expected a multiple of 2": lambda: comm.reduce_scatter(odd),
        "all_to_all: x has no dimensions": lambda: comm.all_to_all(xp.blank(())),
        "scatter: x has 4 rows, expected 3 (the sum of sizes)": lambda: comm.scatter(x, sizes=[1, 2]),
        "all_gather: x has 4 rows, expected 1 (sizes[0])": lambda: comm.all_gather(x, sizes=[1, 4]),
        "sizes is [4], expected 2 row counts": lambda: comm.gather(x, sizes=[4]),
        "sizes is [5, -1], expected 2 row counts": lambda: comm.scatter(x, sizes=[5, -1]),
        "sizes is [2.0, 2.0], expected": lambda: comm.reduce_scatter(x, sizes=[2.0, 2.0]),
        "sizes is {1, 3}, expected": lambda: comm.scatter(x, sizes={3, 1}),
        "sizes is 4, expected": lambda: comm.all_gather(x, sizes=4),
        "out has 24 elements, expected at least 32": lambda: comm.all_to_all(x, out=xp.blank((3, 8)), **halves),
        "(9, 7), expected one dimension, or rows of 8": lambda: comm.all_to_all(x, out=xp.blank((9, 7)), **halves),
        "out has dtype int8, expected int32": lambda: comm.all_to_all(x, out=xp.blank((99, 8), "int8"), **halves),
        "out has 40 elements, expected 32": lambda: comm.all_to_all(x, out=xp.blank((5, 8))),
        "expected both or neither": lambda: comm.all_to_all(x, send_sizes=[2, 2]),
        "recv_sizes[0] is 1, expected 2": lambda: comm.all_to_all(x, send_sizes=[2, 2], recv_sizes=[1, 2]),
        "scatter: x is None on the root": lambda: comm.scatter(None, out=x),
        "scatter: out is None on rank 0": lambda: comm.scatter(None, 1),
        "scatter: out has 4 rows, expected 2": lambda: comm.scatter(None, 1, out=x, sizes=[2, 2]),
        "broadcast: root is 2, expected a rank from 0 to 1": lambda: comm.broadcast(x, 2),
        "reduce: root is -1, expected": lambda: comm.reduce(x, -1),
        "gather: root is '0', expected": lambda: comm.gather(x, "0"),
        "send: dst is 2, expected": lambda: comm.send(x, 2),
        "recv: src is [1], expected": lambda: comm.recv(x, [1]),
        "needs its recv in the same group": lambda: comm.send(x, 0),
        "all_reduce: op is 'mean', expected 'sum', 'prod'": lambda: comm.all_reduce(x, op="mean"),
        "all_reduce: op is 1, expected": lambda: comm.all_reduce(x, op=1),
        "x has dtype int16, expected one that can be reduced": lambda: comm.all_reduce(xp.blank((2,), "int16")),
        "x has dtype float8_e4m3fnuz, expected": lambda: comm.reduce(xp.blank((2,), "float8_e4m3fnuz")),
        "op is 'avg', expected 'sum', 'prod', 'max' or 'min' for bool": lambda: comm.reduce(xp.put([True]), op="avg"),
        "op is 'max', expected 'sum' or 'avg' for complex128": lambda: comm.all_reduce(xp.put([1j]), op="max"),
        "all_reduce: x is a list, expected a torch": lambda: comm.all_reduce([1.0]),
        "all_reduce: x is None": lambda: comm.all_reduce(None),
        "gives no way to make a writable result; pass out=": lambda: comm.all_gather(OnlyDLPack(x)),
        "all_reduce: stream is 'fast', expected": lambda: comm.all_reduce(x, stream="fast"),
        "prepare: name is 'barrier', expected one of": lambda: comm.prepare("barrier"),
        "all_gather_json: the value cannot be written as JSON": lambda: comm.all_gather_json({1, 2}),
        "broadcast_json: root is 5": lambda: comm.broadcast_json(1, 5),
        "split: color is -1, expected": lambda: comm.split(-1),
        "split: key is 'a', expected": lambda: comm.split(0, "a"),
        "timeout is 0, expected a positive number": lambda: comm.barrier(timeout=0),
    }
    for message, call in cases.items() if comm.rank == 0 else ():
        with refused(message):
            call()
    still_works(comm)


def test_overlap_other_than_in_place(comm, xp):
    memory = xp.blank((16,))
    comm.all_reduce(memory[:8], out=memory[8:])  # neighbours do not overlap, and this layout is now known
    if comm.rank == 0:
        for call, x, out in (
            (comm.all_reduce, memory[:8], memory[7:15]),
            (comm.all_reduce, memory[7:15], memory[:8]),
            (comm.reduce, memory[:8], memory[1:9]),
            (comm.broadcast, memory[:8], memory[1:9]),
            (comm.all_gather, memory[8:], memory),
            (comm.gather, memory[8:], memory),
            (comm.reduce_scatter, memory, memory[8:]),
            (comm.scatter, memory, memory[8:]),
            (comm.all_to_all, memory, memory),
        ):
            with refused(f"{call.__name__}: out overlaps x"):
                call(x, out=out)
    still_works(comm)


def test_read_only_output(comm, xp):
    good = xp.blank((4,))
    if comm.engine == "nccl":
        frozen = [OnlyInterface(good, data=(good.__cuda_array_interface__["data"][0], True))]
    else:
        frozen = [np.frombuffer(bytes(16), "int32"), OnlyDLPack(np.frombuffer(bytes(16), "int32"))]
    for array in frozen if comm.rank == 0 else ():
        for call in (comm.all_reduce, comm.reduce, lambda x: comm.recv(x, 1), lambda x: comm.broadcast(x, 1)):
            with refused("x is read-only"):
                call(array)
        with refused("all_gather: out is read-only"):
            comm.all_gather(xp.blank((2,)), out=array)
    still_works(comm)


def test_tensors_whose_memory_is_not_their_value(comm):
    import torch

    freed, complex_one = torch.ones(4, device=comm.device), torch.tensor([1j], device=comm.device)
    comm.all_gather(freed), comm.all_gather(complex_one)
    view = freed[1:]
    freed.untyped_storage().resize_(0)
    cases = [
        (complex_one.conj(), "is a lazy conjugate"),
        (complex_one.conj().imag, "is a lazy conjugate or negation"),
        (torch.eye(2, device=comm.device).to_sparse(), "layout torch.sparse_coo"),
        (freed, "has no memory"),
        (view, "has no memory"),
    ]
    for tensor, problem in cases if comm.rank == 0 else ():
        with refused(problem):
            comm.all_gather(tensor)
    still_works(comm)


def test_torch_ops_that_nccl_lacks(comm, xp):
    from torch.distributed import ReduceOp

    x = xp.blank((2,))
    comm.all_reduce(x, op=ReduceOp.AVG)
    for op in (ReduceOp.BXOR, int(ReduceOp.AVG)) if comm.rank == 0 else ():
        with refused("all_reduce: op is"):
            comm.all_reduce(x, op=op)
    still_works(comm)


@pytest.mark.host
def test_python_objects_and_graphs_on_the_host_engine(comm):
    with refused("has dtype object"):
        comm.broadcast(np.array([{}]))
    with refused("has a mask"):
        comm.broadcast(np.ma.array([1, 2], mask=[0, 1]))
    with refused("the communicators are on cpu, expected one GPU"), pl.capture(comm):
        pass
    still_works(comm)
