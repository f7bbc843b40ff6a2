"""Every data call against results worked out locally, on both engines."""

import numpy as np
import pytest

import pynccl_lite as pl

from ...arrays import OnlyDLPack, OnlyInterface, OnlyOldDLPack, everyones, random_bits, total


def rows_of(comm):
    """Uneven, with an empty rank."""
    return [3, 0, 5, 1][: comm.world_size]


def test_all_reduce(comm, xp):
    inputs = everyones(comm, (5, 3))
    x, out = xp.put(inputs[comm.rank]), xp.blank((15,))
    assert comm.all_reduce(x, out=out) is out
    xp.expect(out, total(inputs).ravel())
    xp.expect(x, inputs[comm.rank])
    assert comm.all_reduce(x) is x
    xp.expect(x, total(inputs))


def test_reduce_writes_only_on_the_root(comm, xp):
    inputs = everyones(comm, (7,))
    for root in range(comm.world_size):
        x, out = xp.put(inputs[comm.rank]), xp.put(np.zeros(7, "int32"))
        assert comm.reduce(x, root, out=out) is (out if comm.rank == root else None)
        xp.expect(out, total(inputs) if comm.rank == root else np.zeros(7, "int32"))
        assert comm.reduce(x, root) is (x if comm.rank == root else None)
        xp.expect(x, total(inputs) if comm.rank == root else inputs[comm.rank])


def test_broadcast(comm, xp):
    inputs = everyones(comm, (2, 3))
    for root in range(comm.world_size):
        x, out = xp.put(inputs[comm.rank]), xp.blank((2, 3))
        assert comm.broadcast(x, root, out=out) is out
        xp.expect(out, inputs[root])
        xp.expect(x, inputs[comm.rank])
        assert comm.broadcast(x, root) is x
        xp.expect(x, inputs[root])


@pytest.mark.parametrize("shape", [(), (2, 3)])
def test_all_gather_and_gather(comm, xp, shape):
    inputs = everyones(comm, shape)
    x, joined = xp.put(inputs[comm.rank]), np.concatenate([np.atleast_1d(each) for each in inputs])
    xp.expect(comm.all_gather(x), joined)
    root = comm.world_size - 1
    result = comm.gather(x, root)
    if comm.rank == root:
        xp.expect(result, joined)
    else:
        assert result is None


def test_reduce_scatter_and_scatter(comm, xp):
    inputs = everyones(comm, (2 * comm.world_size, 3))
    x, mine = xp.put(inputs[comm.rank]), slice(2 * comm.rank, 2 * comm.rank + 2)
    xp.expect(comm.reduce_scatter(x), total(inputs)[mine])
    for root in range(comm.world_size):
        result = comm.scatter(x, root) if comm.rank == root else comm.scatter(None, root, out=xp.blank((2, 3)))
        xp.expect(result, inputs[root][mine])


def test_all_to_all(comm, xp):
    inputs = everyones(comm, (2 * comm.world_size, 3))
    expected = np.concatenate([each[2 * comm.rank : 2 * comm.rank + 2] for each in inputs])
    xp.expect(comm.all_to_all(xp.put(inputs[comm.rank])), expected)


def test_uneven_all_gather_and_gather(comm, xp):
    sizes = rows_of(comm)
    inputs = everyones(comm, lambda rank: (sizes[rank], 2))
    x = xp.put(inputs[comm.rank])
    xp.expect(comm.all_gather(x, sizes=sizes), np.concatenate(inputs))
    for root in range(comm.world_size):
        result = comm.gather(x, root, sizes=np.array(sizes))
        assert (result is None) == (comm.rank != root)
        if comm.rank == root:
            xp.expect(result, np.concatenate(inputs))


def test_uneven_reduce_scatter_and_scatter(comm, xp):
    sizes = rows_of(comm)
    inputs = everyones(comm, (sum(sizes), 2))
    x, mine = xp.put(inputs[comm.rank]), slice(sum(sizes[: comm.rank]), sum(sizes[: comm.rank + 1]))
    xp.expect(comm.reduce_scatter(x, sizes=sizes), total(inputs)[mine])
    for root in range(comm.world_size):
        out = xp.blank((sizes[comm.rank], 2))
        xp.expect(comm.scatter(x if comm.rank == root else None, root, out=out, sizes=sizes), inputs[root][mine])


def test_uneven_all_to_all_fills_the_start_of_a_larger_out(comm, xp):
    rank, ranks = comm.rank, range(comm.world_size)
    for shape in ((20, 3), (61,), (2, 10, 3)):
        expected = random_bits(7, shape, "int32")
        out = xp.put(expected)
        for most in (4, 2, 1):  # ever fewer rows, and at last none, so what an earlier call wrote must stay
            rows = [[(1 + src + 2 * dst) % most for dst in ranks] for src in ranks]
            inputs = [random_bits([most, src], (sum(rows[src]), 3), "int32") for src in ranks]
            arriving = np.concatenate([inputs[src][sum(rows[src][:rank]) :][: rows[src][rank]] for src in ranks])
            expected.reshape(-1)[: arriving.size] = arriving.reshape(-1)
            sizes = {"send_sizes": rows[rank], "recv_sizes": [each[rank] for each in rows]}
            assert comm.all_to_all(xp.put(inputs[rank]), out=out, **sizes) is out
            xp.expect(out, expected)


@pytest.mark.sizes(1)
def test_the_rows_of_a_larger_out_are_checked_though_its_memory_has_served_before(comm, xp):
    x, memory, sizes = xp.blank((2, 4)), xp.blank((48,)), {"send_sizes": [2], "recv_sizes": [2]}
    for _ in range(2):  # a communicator's very first call is cached under a key of another kind
        comm.all_to_all(x, out=memory.reshape(12, 4), **sizes)
    with pytest.raises(pl.ArgumentError, match="expected one dimension, or rows of 4 elements"):
        comm.all_to_all(x, out=memory.reshape(6, 8), **sizes)


def test_uneven_all_to_all(comm, xp):
    size = comm.world_size
    rows = [[(2 * src + dst + 1) % 4 for dst in range(size)] for src in range(size)]
    inputs = everyones(comm, lambda rank: (sum(rows[rank]), 3))
    expected = [np.split(inputs[src], np.cumsum(rows[src]))[comm.rank] for src in range(size)]
    received = [rows[src][comm.rank] for src in range(size)]
    result = comm.all_to_all(xp.put(inputs[comm.rank]), send_sizes=rows[comm.rank], recv_sizes=received)
    xp.expect(result, np.concatenate(expected))


@pytest.mark.parametrize("even", [True, False])
def test_in_place_forms(comm, xp, even):
    rows = [4] * comm.world_size if even else rows_of(comm)
    sizes, root = None if even else rows, comm.world_size - 1
    inputs = everyones(comm, (sum(rows),))
    parts = [slice(sum(rows[:rank]), sum(rows[: rank + 1])) for rank in range(comm.world_size)]
    mine, joined = parts[comm.rank], np.concatenate([each[part] for each, part in zip(inputs, parts, strict=True)])
    a, b, c, d = (xp.put(inputs[comm.rank]) for _ in range(4))
    xp.expect(comm.all_gather(a[mine], out=a, sizes=sizes), joined)
    xp.expect(comm.reduce_scatter(b, out=b[mine], sizes=sizes), total(inputs)[mine])
    comm.gather(c[mine], root, out=c, sizes=sizes)
    xp.expect(c, joined if comm.rank == root else inputs[comm.rank])
    xp.expect(comm.scatter(d if comm.rank == root else None, root, out=d[mine], sizes=sizes), inputs[root][mine])


@pytest.mark.sizes(2, 3, 4)
def test_send_and_recv_along_a_chain(comm, xp):
    inputs = everyones(comm, (6,))
    x = xp.put(inputs[comm.rank])
    if comm.rank > 0:
        assert comm.recv(x, comm.rank - 1) is x
    if comm.rank < comm.world_size - 1:
        assert comm.send(x, comm.rank + 1) is None
    xp.expect(x, inputs[0])


def test_empty_arrays(comm, xp):
    x = xp.put(np.zeros((0, 3), "float32"))
    for call in (comm.all_reduce, comm.broadcast, comm.all_gather, comm.reduce_scatter, comm.all_to_all):
        xp.expect(call(x), np.zeros((0, 3), "float32"))
    xp.expect(comm.all_gather(x, sizes=[0] * comm.world_size), np.zeros((0, 3), "float32"))


def test_large_arrays_of_awkward_length(comm, xp):
    inputs = everyones(comm, (1_000_003,))
    x = xp.put(inputs[comm.rank])
    xp.expect(comm.all_gather(x), np.concatenate(inputs))
    xp.expect(comm.all_reduce(x, out=xp.blank((1_000_003,))), total(inputs))
    xp.expect(comm.all_reduce(x), total(inputs))


def test_slice_at_an_odd_offset_changes_nothing_around_it(comm, xp):
    inputs = everyones(comm, (40,), "int8")
    x, expected = xp.put(inputs[comm.rank]), inputs[comm.rank].copy()
    expected[3:30] = total(inputs)[3:30]
    comm.all_reduce(x[3:30])
    xp.expect(x, expected)


def test_same_layout_at_another_address_is_read_anew(comm, xp):
    rounds = [everyones(comm, (4,), seed=seed) for seed in range(3)]
    results = [comm.all_reduce(xp.put(inputs[comm.rank])) for inputs in rounds]
    for result, inputs in zip(results, rounds, strict=True):
        xp.expect(result, total(inputs))


@pytest.mark.sizes(1, 3)
@pytest.mark.parametrize("dtype", ["bool", "int16", "uint16", "bfloat16", "float8_e4m3fnuz", "float64", "complex128"])
def test_any_dtype_moves_bit_for_bit(comm, xp, dtype):
    size, rank = comm.world_size, comm.rank
    inputs = everyones(comm, (size, 5), dtype)
    x, ring = xp.put(inputs[rank]), xp.blank((size, 5), dtype)
    xp.expect(comm.all_gather(x), np.concatenate(inputs))
    xp.expect(comm.all_to_all(x), np.stack([each[rank] for each in inputs]))
    with comm.group():
        comm.send(x, (rank + 1) % size)
        comm.recv(ring, (rank - 1) % size)
    xp.expect(ring, inputs[rank - 1])
    xp.expect(comm.broadcast(x, size - 1), inputs[-1])


@pytest.mark.host
@pytest.mark.sizes(2)
@pytest.mark.parametrize("dtype", ["i2,f8", "S3", ">f4", "datetime64[s]"])
def test_numpy_records_strings_and_dates_move(comm, dtype):
    inputs = everyones(comm, (4,), dtype)
    result = comm.all_gather(inputs[comm.rank])
    assert (result.dtype, result.tobytes()) == (np.dtype(dtype), b"".join(each.tobytes() for each in inputs))


@pytest.mark.sizes(1, 2)
@pytest.mark.parametrize("wrap", [OnlyDLPack, OnlyOldDLPack, OnlyInterface])
def test_arrays_known_only_by_a_protocol(comm, xp, wrap):
    if wrap is OnlyInterface and comm.engine == "host":
        wrap = OnlyDLPack
    inputs = everyones(comm, (6, 2))
    x, out = xp.put(inputs[comm.rank]), xp.blank((5 * comm.world_size, 2))
    comm.all_gather(wrap(x[1:]), out=wrap(out))
    comm.all_reduce(wrap(x))
    xp.expect(out, np.concatenate([each[1:] for each in inputs]))
    xp.expect(x, total(inputs))


@pytest.mark.sizes(2)
def test_x_and_out_may_come_from_different_libraries(comm, xp):
    import torch

    inputs = everyones(comm, (9,))
    out = torch.zeros(9, dtype=torch.int32, device=comm.device)
    comm.all_reduce(xp.put(inputs[comm.rank]), out=out)
    assert out.tolist() == total(inputs).tolist()


@pytest.mark.sizes(2)
def test_parameters_are_reduced_in_place(comm):
    import torch

    weight = torch.nn.Parameter(torch.full((3,), comm.rank + 1.0, device=comm.device))
    assert weight.device == comm.device
    assert comm.all_reduce(weight).tolist() == [3, 3, 3]


@pytest.mark.host
@pytest.mark.sizes(2)
def test_read_only_arrays_can_be_sent(comm):
    x = np.frombuffer(random_bits(0, (4,), "int32").tobytes(), "int32")
    assert comm.all_gather(x).tolist() == x.tolist() * 2
    assert comm.broadcast(x if comm.rank == 0 else np.zeros(4, "int32")).tolist() == x.tolist()


def test_json(comm):
    def value(rank):
        return {"rank": rank, "text": "é\0" * 20_000 * rank, "more": [None, 1.5]}

    assert comm.all_gather_json(value(comm.rank)) == [value(rank) for rank in range(comm.world_size)]
    root = comm.world_size - 1
    assert comm.broadcast_json(value(root) if comm.rank == root else object(), root) == value(root)
