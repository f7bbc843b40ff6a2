"""`send_blocks` and `recv_blocks` against NumPy's own indexing, on both engines."""

import contextlib
import re
import tracemalloc

import numpy as np
import pytest
import torch

import pynccl_lite as pl
from pynccl_lite.cluster.sharing import MULTI_RANK_SINCE
from pynccl_lite.comm.backends.blocks import Blocks, Pool, overlap

from ...arrays import Arrays, OnlyDLPack, random_bits
from ...jobs import ends_with, fresh, needs_nccl, patient, until

pytestmark = pytest.mark.sizes(2)

# Given a number of blocks: the shapes and dtypes of a cache's arrays. Then the pools that one of those gives.
CACHES = {
    "layers": (lambda n: [((n, 4, 2, 8), "bfloat16")] * 40, lambda kv: [kv]),
    "keys and values first": (lambda n: [((2, n, 4, 16), "float8_e4m3fn")] * 3, lambda kv: [kv[0], kv[1]]),
    "keys and values second": (lambda n: [((n, 2, 4, 16), "float16")] * 3, lambda kv: [kv[:, 1], kv[:, 0]]),
    "values alone": (lambda n: [((n, 2, 5), "int32")], lambda kv: [kv[:, 1]]),
    "odd addresses": (lambda n: [((n, 4100), "uint8"), ((n, 7), "int16")], lambda kv: [kv[:, 3:]]),
    "mixed": (
        lambda n: [((n, 3), "int8"), ((n, 0), "int32"), ((n,), "float32"), ((n, 576), "bfloat16")],
        lambda kv: [kv],
    ),
    "many pieces": (lambda n: [((n, 300_001), "uint8"), ((n, 3 << 20), "uint8")], lambda kv: [kv]),
}


def send_a_cache(comm, xp, name):
    layouts, pools_of = CACHES[name]
    taken, filled = [8, 0, 3, 3, 5, 1], [2, 6, 0, 1, 5, 4]
    caches = [[random_bits([n, layer], *layout) for layer, layout in enumerate(layouts(n))] for n in (9, 7)]
    own = [xp.put(kv) for kv in caches[comm.rank]]
    pools = [pool for kv in own for pool in pools_of(kv)]
    if comm.rank == 0:
        assert comm.send_blocks(pools, taken, 1) is None
    else:
        assert comm.recv_blocks(pools, filled, 0) is None
    comm.barrier()
    for sent, received in zip(*caches, strict=True):
        for source, target in zip(pools_of(sent), pools_of(received), strict=True):
            target[filled] = source[taken]
    for kv, expected in zip(own, caches[comm.rank], strict=True):
        xp.expect(kv, expected, name)


@pytest.mark.parametrize("name", CACHES)
def test_the_chosen_rows_arrive_and_all_else_stays(comm, xp, name):
    send_a_cache(comm, xp, name)


def test_each_kind_of_indices(comm, xp):
    source = random_bits(0, (6, 5), "int32")
    kinds = (
        *(list, tuple, lambda values: np.array(values, "uint8"), lambda values: torch.tensor(values).int()),
        *(lambda values: xp.put(np.array(values)), lambda values: [np.int32(value) for value in values]),
    )
    for kind in kinds:
        for taken, filled in (([4, 1], [0, 5]), ([], [])):
            expected = np.zeros_like(source)
            pool = xp.put(source if comm.rank == 0 else expected)
            if comm.rank == 0:
                comm.send_blocks(pool, kind(taken), 1)
            else:
                comm.recv_blocks(pool, kind(filled), 0)
                expected[filled] = source[taken]
                xp.expect(pool, expected)


def pass_round_a_ring(comm, xp):
    rank, size = comm.rank, comm.world_size
    values = [random_bits(each, (8, 700_000), "int32") for each in range(size)]
    pool = xp.put(values[rank])
    with comm.group():
        comm.send_blocks(pool, [2, 0, 1, 1, 0, 2], (rank + 1) % size)
        comm.recv_blocks(target := xp.blank((6, 700_000)), range(6), (rank - 1) % size)
        comm.recv_blocks([pool], [7], (rank - 1) % size)
        comm.send_blocks([pool], [3], (rank + 1) % size)
    comm.barrier()
    xp.expect(target, values[rank - 1][[2, 0, 1, 1, 0, 2]])
    xp.expect(pool, np.concatenate([values[rank][:7], values[rank - 1][3:4]]))


@pytest.mark.sizes(1, 2, 3)
def test_a_group_sends_and_receives_at_once(comm, xp):
    pass_round_a_ring(comm, xp)


def two_send_to_two(comm, sources, grouped):
    """Ranks 0 and 1 group their sends to 2 and 3. Each has more than a socket's buffers, or one piece on a GPU."""
    pool = torch.full((80, 1 << 19), comm.rank, dtype=torch.uint8, device=comm.device)
    if comm.rank < 2:
        with comm.group():
            comm.send_blocks(pool, range(40), 2)
            comm.send_blocks(pool, range(40), 3)
    else:
        with comm.group() if grouped else contextlib.nullcontext():
            for src in sources:
                comm.recv_blocks(pool, range(40 * src, 40 * src + 40), src)
    comm.barrier()
    return pool


@pytest.mark.sizes(4)
def test_groups_that_are_met_by_groups_or_in_one_order(comm):
    for sources, grouped in (((0, 1) if comm.rank == 2 else (1, 0), True), ((1, 0), False)):
        pool = two_send_to_two(comm, sources, grouped)
        assert comm.rank < 2 or ((pool[:40] == 0).all() and (pool[40:] == 1).all())


@pytest.mark.host
@pytest.mark.sizes(4)
@pytest.mark.parametrize("one_groups", [False, True])
def test_groups_that_are_met_otherwise_time_out_with_the_rule(comm, one_groups):
    own = fresh(comm, timeout=2)
    with ends_with(pl.CollectiveTimeoutError, 15, match="all its peers in step(?s:.*)rank . .*waiting"):
        two_send_to_two(own, (0, 1) if own.rank == 2 else (1, 0), grouped=one_groups and own.rank == 2)
    assert own.failure.ranks
    own.abort()
    comm.barrier()


def test_blocks_keep_their_place_among_plain_messages_and_are_recorded(comm, xp):
    values = random_bits(0, (4, 3), "int16")
    pools = [xp.put(values if comm.rank == 0 else 0 * values) for _ in range(3)]
    plain, move = (comm.send, comm.send_blocks) if comm.rank == 0 else (comm.recv, comm.recv_blocks)
    indices = np.arange(4)
    move(pools[:2], indices, 1 - comm.rank)
    indices[:] = 0  # it has been read
    plain(pools[2], 1 - comm.rank)
    for pool in pools:
        xp.expect(pool, values)
    call, after = comm.history()[-2:]
    expected = {"operation": move.__name__, "count": 24, "dtype": "int16", "nbytes": 48, "row_length": 6}
    assert call.items() >= expected.items()
    assert (call["peer"], call["track"], call["turn"] + 1) == (after["peer"], after["track"], after["turn"])


def test_wrong_arguments_send_nothing(comm, xp):
    pool, kv = xp.blank((4, 6)), xp.blank((4, 2, 3))
    either = {
        "indices[1] is 4, expected one from 0 and below 4 (the rows of pools)": (pool, [0, 4], 1),
        "indices[0] is -1": (pool, [-1], 1),
        "indices[0] is 3, expected one from 0 and below 2 (the rows of pools[1])": ([pool, kv[:2]], [3], 1),
        "dtype float64, expected a list or an array of integers": (pool, [1.0], 1),
        "dtype bool": (pool, xp.put(np.ones(4, bool)), 1),
        "dtype object": (pool, [2**70], 1),
        "shape (1, 2)": (pool, [[0, 1]], 1),
        "indices is a int, expected a list": (pool, 1, 1),
        "indices is a set, expected a list": (pool, {0, 1}, 1),
        "indices is a generator, expected a list": (pool, (index for index in (0, 1)), 1),
        "indices is a slice, expected a list": (pool, slice(2), 1),
        "indices cannot be read": (pool, [0, [1]], 1),
        "pools is empty": ([], [0], 1),
        "pools is a NoneType": (None, [0], 1),
        "pools is a dict": ({"layer": pool}, [0], 1),
        "pools[1] is a OnlyDLPack, expected a torch, CuPy or NumPy array": ([pool, OnlyDLPack(kv)], [0], 1),
        "pools has no dimensions": (xp.blank(()), [0], 1),
        "expected each row to be contiguous": (kv[:, :, 0], [0], 1),
        "pools has strides of (12, 24, 4) bytes": (kv.swapaxes(0, 1), [0], 1),
        "is 2, expected a rank from 0 to 1": (pool, [0], 2),
        "the peer is this rank": (pool, [0], 0),
    }
    receiver = {
        "indices has 2 more than once": (pool, [2, 0, 2], 1),
        "pass a shared pool only once": ([pool, pool], [0], 1),
        "the chosen rows of the pools overlap": ([pool[1:], pool[:, 2:]], [0, 1], 1),
    }
    if comm.rank == 0:
        made = comm.history()[-1:]
        for call, cases in ((comm.send_blocks, either), (comm.recv_blocks, either | receiver)):
            for text, arguments in cases.items():
                pytest.raises(pl.ArgumentError, call, *arguments).match(f"{call.__name__}: .*{re.escape(text)}")
        pytest.raises(pl.ArgumentError, comm.prepare, "send_blocks", pool, [0], 1).match("expected one of all_reduce")
        with comm.change_state(enable=False):
            pytest.raises(pl.DisabledError, comm.send_blocks, pool, [0], 1)
        groups = {
            "send beside send_blocks or recv_blocks": lambda: comm.send(kv, 1),
            "writes a row that another call uses": lambda: comm.send_blocks(pool[:, 1:], [0, 2], 1),
            "another call uses": lambda: comm.recv_blocks(pool[1:], [1], 1),
            "expected .24. .what it sends itself": lambda: comm.send_blocks(kv, [0], 0),
        }
        for text, other_call in groups.items():
            with pytest.raises(pl.ArgumentError, match=text), comm.group():
                comm.recv_blocks(pool, [2], 1)
                other_call()
        assert comm.history()[-1:] == made
    send_a_cache(comm, xp, "values alone")


@pytest.mark.host
def test_pools_that_cannot_be_used_as_they_are(comm):
    frozen = np.frombuffer(bytes(range(8)), "u1").reshape(4, 2)
    cases = {
        "pools is read-only": frozen,
        "overlap": torch.zeros(1, 2).expand(4, 2),
        "lazy conjugate": torch.zeros(4, 2, dtype=torch.complex64).conj(),
        "nested or sparse": torch.zeros(4, 2).to_sparse(),
        "no memory of its own": torch.zeros(4, 2, device="meta"),
        "holds no Python objects": np.zeros((4, 2), object),
    }
    if comm.rank == 0:
        comm.send_blocks(frozen[::-1], [0, 2], 1)
        return
    for text, pool in cases.items():
        pytest.raises(pl.ArgumentError, comm.recv_blocks, pool, [0, 1], 0).match(text)
    comm.recv_blocks(pool := torch.zeros(2, 2, dtype=torch.uint8), [0, 1], 0)
    assert pool.tolist() == [[6, 7], [2, 3]]


@pytest.mark.parametrize(
    ("row_sizes", "count", "text"),
    [
        ([8, 24], 3, "sent 3 blocks of 32 bytes in 2 pools"),
        ([8, 24], 0, "sent 0 blocks"),
        ([4, 12], 4, "sent 4 blocks of 16 bytes in 2 pools"),  # as many bytes in all, like the next
        ([24, 8], 2, "sent pools whose rows have other sizes"),
    ],
)
def test_sides_that_disagree_fail_with_nothing_written(comm, row_sizes, count, text):
    own, xp = fresh(comm, timeout=30), Arrays("torch", comm.device.type)
    pools = [xp.put(np.full((4, size), own.rank, "u1")) for size in ([8, 24] if own.rank else row_sizes)]
    move = own.recv_blocks if own.rank else own.send_blocks
    with patient(own):
        move(pools[0][:, :1], [], 1 - own.rank)
        own.barrier()
    text = f"expects 2 blocks of 32 bytes in 2 pools of uint8, but rank 0 {text}"
    if comm.engine == "nccl" and count == 3:  # a network may be the first to notice too long a message
        text += "|send_blocks of 96 uint8 in rows of 32"
    with ends_with(pl.MismatchError, 15, match=text):
        move(pools, range(2 if own.rank else count), 1 - own.rank)
        if own.rank == 0:
            until(lambda: own.failure)
        own.synchronize()
    own.abort()
    for pool in pools:
        assert (xp.get(pool) == own.rank).all()
    comm.barrier()


@pytest.mark.host
@pytest.mark.parametrize(
    ("sent", "expected", "text"),
    [
        (["bfloat16"], ["float16"], "1 pool of float16, but rank 0 sent 1 blocks of 8 bytes in 1 pool of bfloat16"),
        (["float8_e4m3fnuz"], ["float8_e4m3fn"], "of float8_e4m3fn, but .* of float8_e4m3fnuz"),
        (["int8", "uint8"], ["uint8", "int8"], "of several dtypes, but rank 0 sent pools .* other sizes or dtypes"),
    ],
)
def test_pools_of_other_dtypes_are_not_reinterpreted(comm, sent, expected, text):
    own, xp = fresh(comm, timeout=30), Arrays("torch", "cpu")
    values = [random_bits(own.rank, (2, 4), dtype) for dtype in (expected if own.rank else sent)]
    pools = [xp.put(each) for each in values]
    with ends_with(pl.MismatchError, 15, match=text):
        (own.recv_blocks if own.rank else own.send_blocks)(pools, [0], 1 - own.rank)
        until(lambda: own.failure)
        own.synchronize()
    own.abort()
    for pool, each in zip(pools, values, strict=True):
        xp.expect(pool, each)
    comm.barrier()


def test_the_two_sides_may_use_different_libraries(comm, xp):
    dtypes = "bool", "uint8", "int64", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "complex64"
    values = [random_bits(0, (2, 3), dtype) for dtype in dtypes]
    if comm.rank == 0:
        comm.send_blocks([Arrays("torch", xp.device).put(each) for each in values], [0, 1], 1)
        comm.barrier()
        return
    comm.recv_blocks(pools := [xp.blank((2, 3), dtype) for dtype in dtypes], [0, 1], 0)
    comm.barrier()
    for pool, each in zip(pools, values, strict=True):
        xp.expect(pool, each)


@pytest.mark.host
def test_a_plain_recv_does_not_take_blocks(comm):
    own, pool = fresh(comm, timeout=30), np.zeros((4, 8), "u1")
    with ends_with(pl.MismatchError, 10, match="send_blocks of 32 uint8 in rows of 8 to rank 1"):
        if own.rank == 0:
            own.send_blocks(pool, range(4), 1)
            comm.barrier()
            until(lambda: own.failure)
            own.synchronize()
        comm.barrier()
        own.recv(pool, 0)
    own.abort()


@pytest.mark.host
def test_memory_stays_bounded(comm):
    pool = np.zeros((2048, 1 << 15), "u1")
    tracemalloc.start()
    (comm.recv_blocks if comm.rank else comm.send_blocks)(pool, range(2048), 1 - comm.rank)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 4 << 20


def test_overlap_against_sets_of_bytes():
    rng, outcomes = np.random.default_rng(0), set()

    def draw():
        layouts = rng.integers(100, 130, 3), rng.choice([-5, 0, 2, 9, 9, 9, 9], 3), rng.integers(5, size=3)
        pools = [Pool(*map(int, each)) for each in zip(*layouts, strict=True)]
        pools = pools[: rng.integers(1, 4)]
        return Blocks(pools, ["uint8"] * len(pools), rng.integers(4, size=rng.integers(3)))

    def addresses(calls):
        rows = [(pool, index) for blocks in calls for pool in blocks.pools for index in blocks.indices]
        return [pool.address + index * pool.stride + byte for pool, index in rows for byte in range(pool.row_bytes)]

    for _ in range(10_000):
        written, read = ([draw() for _ in range(rng.choice(counts))] for counts in ([0, 1, 1, 1, 2], [0, 0, 0, 1, 2]))
        own = addresses(written)
        expected = len(set(own)) < len(own) or not set(own).isdisjoint(addresses(read))
        assert overlap(written, read) == expected
        outcomes.add(expected)
    assert outcomes == {False, True}


# On a GPU


@pytest.mark.gpu
def test_calls_on_two_streams_share_the_buffer_and_wait_for_their_own_work(comm):
    streams = [torch.cuda.Stream(comm.device) for _ in range(2)]
    pools = [torch.zeros(64, 1 << 17, dtype=torch.int32, device=comm.device) for _ in streams]
    indices = torch.zeros(64, dtype=torch.int64, device=comm.device)
    rows = torch.arange(64, device=comm.device)
    torch.cuda.synchronize()
    move = comm.recv_blocks if comm.rank else comm.send_blocks
    for number, (stream, pool) in enumerate(zip(streams, pools, strict=True)):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(40_000_000)
            if number == 0:
                indices.copy_(rows)
            if comm.rank == 0:
                pool.copy_(rows[:, None] + 100 * number)
        move(pool, range(64) if number else indices, 1 - comm.rank, stream=stream)
    comm.synchronize()
    for number, pool in enumerate(pools):
        assert (pool == rows[:, None] + 100 * number).all()


@pytest.mark.gpu
def test_a_plain_graph_refuses_blocks(comm):
    pool = torch.zeros(4, 8, device=comm.device)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        pool.add_(1)
        pytest.raises(pl.ArgumentError, comm.send_blocks, pool, [0], 1 - comm.rank).match("graph capture")


def as_a_thread(comm):
    xp = Arrays("torch", "cuda")
    send_a_cache(comm, xp, "many pieces")
    pass_round_a_ring(comm, xp)
    return comm.broadcast_bytes(b"done", timeout=30)


@needs_nccl(MULTI_RANK_SINCE)
def test_ranks_that_are_threads():
    assert pl.spawn(as_a_thread, 2, share_gpu="threads", timeout=30) == [b"done"] * 2
