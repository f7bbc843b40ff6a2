"""Every type with every op, against Python's own arithmetic."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ...arrays import dtype_named, everyones

INTEGERS = ["int8", "uint8", "int32", "uint32", "int64", "uint64"]
FLOATS = ["float16", "float32", "float64", "bfloat16", "float8_e4m3fn", "float8_e5m2"]
OPS = ["sum", "prod", "max", "min", "avg"]
PYTHON = {"sum": sum, "prod": math.prod, "max": max, "min": min, "avg": sum}
EPSILON = dict(zip(FLOATS, (2**-10, 2**-23, 2**-52, 2**-7, 2**-3, 2**-2), strict=True))


def operands(comm, shape, dtype, seed=0):
    if dtype in INTEGERS:
        return everyones(comm, shape, dtype, seed)
    # Sums and products of up to four of these are exact even with two bits of mantissa.
    choices = [-2, -1, 0, 1, 2] if dtype.startswith("float8") else [-3, -1.5, -1, 0, 0.5, 1, 2, 3]
    draws = [np.random.default_rng([seed, rank]).choice(choices, shape) for rank in range(comm.world_size)]
    return [np.asarray(draw, float).astype(dtype_named(dtype)) for draw in draws]


def reference(inputs, dtype, op):
    columns = zip(
        *((each if dtype in INTEGERS else each.astype(float)).ravel().tolist() for each in inputs), strict=True
    )
    results = [PYTHON[op](column) for column in columns]
    if dtype in FLOATS:
        return [result / len(inputs) for result in results] if op == "avg" else results
    limits = np.iinfo(dtype)
    wrapped = [(result - limits.min) % 2**limits.bits + limits.min for result in results]
    return [abs(each) // len(inputs) * (1 if each > 0 else -1) for each in wrapped] if op == "avg" else wrapped


def check(xp, result, expected, dtype, op, ranks):
    actual = xp.get(result).ravel()
    assert actual.dtype == dtype_named(dtype)
    if dtype in INTEGERS:
        assert actual.tolist() == expected, (dtype, op, actual, expected)
    else:
        # Only a third is inexact. NCCL rounds it, and each term, to the type.
        slack = 3 * EPSILON[dtype] if op == "avg" and ranks == 3 else 0
        np.testing.assert_allclose(actual.astype(float), expected, rtol=0, atol=slack, err_msg=f"{dtype} {op}")


@pytest.mark.parametrize("dtype", INTEGERS + FLOATS)
def test_every_op(comm, xp, dtype):
    inputs = operands(comm, (67,), dtype)
    for op in OPS:
        result = comm.all_reduce(xp.put(inputs[comm.rank]), op=op)
        check(xp, result, reference(inputs, dtype, op), dtype, op, comm.world_size)


def test_all_ranks_get_the_same_bits_from_inexact_sums(comm, xp):
    for size in (100, 200_000):
        inputs = [np.random.default_rng(rank).standard_normal(size, "float32") for rank in range(comm.world_size)]
        result = comm.all_reduce(xp.put(inputs[comm.rank]))
        np.testing.assert_allclose(xp.get(result), np.sum(inputs, axis=0, dtype="float64"), atol=1e-5)
        xp.expect(comm.all_gather(result), np.tile(xp.get(result), comm.world_size))


def test_bool_is_or_and_and(comm, xp):
    inputs = everyones(comm, (64,), "bool")
    for op, logic in (("sum", np.any), ("max", np.any), ("prod", np.all), ("min", np.all)):
        xp.expect(comm.all_reduce(xp.put(inputs[comm.rank]), op=op), logic(inputs, axis=0), op)


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_complex_sum_and_average(comm, xp, dtype):
    size = comm.world_size
    inputs = [(np.random.default_rng(rank).random((size, 4, 2)) @ [1, 1j]).astype(dtype) for rank in range(size)]
    x = xp.put(inputs[comm.rank])
    mean = np.mean(inputs, axis=0)[comm.rank : comm.rank + 1]
    np.testing.assert_allclose(xp.get(comm.reduce_scatter(x, op="avg")), mean, rtol=1e-6)
    np.testing.assert_allclose(xp.get(comm.reduce_scatter(x, op="avg", sizes=[1] * size)), mean, rtol=1e-6)
    np.testing.assert_allclose(xp.get(comm.all_reduce(x)), np.sum(inputs, axis=0), rtol=1e-6)


@pytest.mark.sizes(2)
def test_float8_saturates(comm, xp):
    x = xp.put(np.array([448, -448], dtype_named("float8_e4m3fn")))
    assert xp.get(comm.all_reduce(x)).astype(float).tolist() == [448, -448]


@pytest.mark.sizes(2)
def test_torch_reduce_ops(comm, xp):
    from torch.distributed import ReduceOp

    for name, expected in {"SUM": 8, "PRODUCT": 15, "MAX": 5, "MIN": 3, "AVG": 4}.items():
        for op in (getattr(ReduceOp, name), ReduceOp(getattr(ReduceOp, name))):
            xp.expect(comm.all_reduce(xp.put([3.0 + 2 * comm.rank]), op=op), [float(expected)], name)


def drawn_case(comm, xp, call, rows, inner, dtype, op, root, seed):
    size, rank, root = comm.world_size, comm.rank, root % comm.world_size
    inputs = operands(comm, (rows * size, *inner), dtype, seed)
    x, mine = xp.put(inputs[rank]), slice(rank * rows, (rank + 1) * rows)
    if call == "all_reduce":
        check(xp, comm.all_reduce(x, op=op), reference(inputs, dtype, op), dtype, op, size)
    elif call == "reduce_scatter":
        expected = reference([each[mine] for each in inputs], dtype, op)
        check(xp, comm.reduce_scatter(x, op=op), expected, dtype, op, size)
    elif call == "reduce":
        comm.reduce(x, root, op=op)
        check(xp, x, reference(inputs if rank == root else [inputs[rank]], dtype, op), dtype, op, size)
    elif call == "broadcast":
        xp.expect(comm.broadcast(x, root), inputs[root])
    elif call == "all_to_all":
        xp.expect(comm.all_to_all(x), np.concatenate([each[mine] for each in inputs]))
    else:
        joined = comm.gather(x, root)
        if rank == root:
            xp.expect(joined, np.concatenate(inputs))
        xp.expect(comm.scatter(joined, root, out=xp.blank(inputs[0].shape, dtype)), inputs[rank])


@settings(max_examples=40)
@given(
    call=st.sampled_from(["all_reduce", "reduce_scatter", "reduce", "broadcast", "all_to_all", "gather and scatter"]),
    rows=st.integers(0, 40),
    inner=st.lists(st.integers(0, 7), max_size=2),
    dtype=st.sampled_from(INTEGERS + FLOATS),
    op=st.sampled_from(OPS),
    root=st.integers(0, 11),
    seed=st.integers(0, 1000),
)
def test_drawn_cases(ranks, xp, call, rows, inner, dtype, op, root, seed):
    ranks(drawn_case, xp, call, rows, inner, dtype, op, root, seed)
