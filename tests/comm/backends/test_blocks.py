"""Blocks on the NCCL engine, over stand-ins: the kernel's source runs on the CPU, and a mailbox carries messages."""

import ctypes
import functools
import subprocess
import weakref
from collections import defaultdict, deque
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import pynccl_lite as pl
from pynccl_lite.comm.backends.low_latency import build
from pynccl_lite.comm.backends.nccl import blocks
from pynccl_lite.comm.backends.nccl.backend import NcclBackend
from pynccl_lite.cuda import Gpu

from ...arrays import random_bits
from ...fakes import HERE, Array, Stream
from ...jobs import meet_as_threads, until


class OnGpu(Array):
    """A NumPy array that passes for CuPy's."""

    def __init__(self, values, device=0):
        super().__init__(values.ctypes.data, values.shape, values.dtype, device)
        self.values, self._c_contiguous = values, values.flags.c_contiguous
        self.ndim, self.strides, self.itemsize = values.ndim, values.strides, values.itemsize

    def __len__(self):
        return len(self.values)

    def __getitem__(self, key):
        return OnGpu(self.values[key], self.data.device_id)


@functools.cache
def kernel(folder):
    """It traps at a misaligned access, as a GPU does."""
    flags = "-O1", "-shared", "-fPIC", "-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"
    sources = Path(build.__file__).parent / "kernels"
    subprocess.run(["c++", *flags, f"-I{sources}", HERE / "blocks.cpp", "-o", folder / "blocks.so"], check=True)
    return f"0{folder / 'blocks.so'}".encode()


@contextmanager
def two_ranks(fake, piece_bytes=blocks.PIECE_BYTES, **options):
    """Both in this thread, so the sender goes first."""
    mail = defaultdict(deque)

    def launch_together(self, batch, real=NcclBackend.launch_together):
        real(self, batch)
        for backend, work in sorted(batch, key=lambda each: each[1].steps[0].name == "Recv"):
            (step,) = work.steps
            if step.name == "Send":
                mail[backend.rank, step.peer].append(ctypes.string_at(work.src, step.count))
            elif waiting := mail[step.peer, backend.rank]:
                data = waiting.popleft()
                ctypes.memmove(work.dst, data, min(len(data), step.count))

    with (
        mock.patch.object(build, "cubin", lambda *_: kernel(fake.folder)),
        mock.patch.object(NcclBackend, "launch_together", launch_together),
        mock.patch.object(blocks, "PIECE_BYTES", piece_bytes),
    ):
        yield fake.comm(0, 2, **options), fake.comm(1, 2, **options)


def carved(memory, length, row_sizes, rng):
    """Pools at any address in the memory, with gaps between their rows, and some of them backwards."""
    pools, start = [], 0
    for row_bytes in row_sizes:
        alignment = int(rng.choice([1, 4, 16]))
        start += -(memory.ctypes.data + start) % 16 + alignment
        stride = row_bytes + alignment * int(rng.integers(3))
        pools.append(np.ndarray((length, row_bytes), "u1", memory, start, (stride, 1))[:: rng.choice([1, 1, -1])])
        start += length * stride
    return pools


@pytest.mark.parametrize("piece_bytes", [4096, 50_000, 16 << 20])
def test_the_kernel_moves_the_chosen_rows_and_nothing_else(fake, piece_bytes):
    with two_ranks(fake, piece_bytes) as (sender, receiver):
        for seed in range(25):
            rng = np.random.default_rng(seed)
            row_sizes = rng.choice([0, 1, 3, 16, 100, 4096, 4112, 9001, 70_000], rng.integers(1, 7))
            count = rng.integers(0, 9)
            taken, filled = rng.integers(11, size=count), rng.permutation(9)[:count]
            theirs, ours, expected = (random_bits([seed, n], (6 << 20,), "uint8") for n in (0, 1, 1))
            sources = carved(theirs, 11, row_sizes, rng)
            targets = carved(ours, 9, row_sizes, np.random.default_rng(seed))
            for source, target in zip(sources, targets, strict=True):
                start = target.ctypes.data - ours.ctypes.data
                np.ndarray(target.shape, "u1", expected, start, target.strides)[filled] = source[taken]
            sender.send_blocks(map(OnGpu, sources), taken, 1)
            receiver.recv_blocks(map(OnGpu, targets), filled, 0)
            receiver.synchronize()
            assert np.array_equal(ours, expected), seed


def test_pieces_go_through_one_buffer_on_the_chosen_stream(fake):
    pools = [OnGpu(np.zeros((700, 1 << 15), "u1"))] * 2
    with two_ranks(fake) as (sender, _), sender.change_state(stream=Stream(77)):
        sender.send_blocks(pools, range(600), 1)
        sender.send_blocks(pools, [5], 1, stream=Stream(88))
    log = [call for call in fake.calls("") if call[0] in ("ncclSend", "cuLaunchKernelEx", "cuStreamWaitEvent")]
    sends = [call for call in log if call[0] == "ncclSend"]
    assert [call[2] for call in sends] == [40, 16 << 20, 16 << 20, 1200 * 2**15 - (32 << 20), 40, 2 << 15]
    assert len({call[1] for call in sends if call[2] != 40}) == 1
    assert [call[-1] for call in log] == [77] * 8 + [88] * 4
    assert log[8] == ("cuStreamWaitEvent", 88)  # for the first call to be done with the buffer


def test_more_indices_than_the_first_table_holds(fake):
    source, target = np.arange(200_000, dtype="i4"), np.zeros(200_000, "i4")
    with two_ranks(fake) as (sender, receiver):
        sender.send_blocks(OnGpu(source), np.arange(200_000)[::-1], 1)
        receiver.recv_blocks(OnGpu(target), range(200_000), 0)
    assert np.array_equal(target, source[::-1])


def test_a_group_has_a_buffer_for_each_peer_and_direction(fake):
    pool = random_bits(0, (8, 5000), "uint8")
    expected = pool[[0, 1, 2, 3, 2, 0, 1, 3]]
    with two_ranks(fake, 4096) as (comm, _), comm.group():
        comm.recv_blocks(OnGpu(pool), [4, 5, 6], 0)
        comm.send_blocks(OnGpu(pool), [0], 1)
        comm.send_blocks(OnGpu(pool), [2, 0, 1], 0)
        comm.send_blocks(OnGpu(pool), [3], 0)
        comm.recv_blocks(OnGpu(pool), [7], 0)
        assert not fake.calls("ncclSend")
    assert np.array_equal(pool, expected)
    assert len({call[1] for call in fake.calls() if call[0] in ("ncclSend", "ncclRecv") and call[2] != 40}) == 3


@pytest.mark.parametrize("watch", [True, False])
def test_the_kernel_writes_nothing_after_a_mismatch_and_the_host_hears_of_it(fake, watch):
    source, target = np.ones((4, 6), "u1"), np.zeros((6, 4), "u1")
    with two_ranks(fake, watch=watch) as (sender, receiver):
        sender.send_blocks(OnGpu(source), range(4), 1)
        fake.set(FAKE_BUSY=1)  # NCCL may wait for ever for a piece of another size
        receiver.recv_blocks(OnGpu(target), range(6), 0)
        if watch:
            until(lambda: receiver.failure)
        text = "expects 6 blocks of 4 bytes in 1 pool of uint8, but rank 0 sent 4 blocks of 6 bytes in 1 pool of uint8"
        assert pytest.raises(pl.MismatchError, receiver.synchronize).match(text)
        fake.set(FAKE_BUSY=0)
    assert not target.any()


def test_the_kernel_writes_nothing_into_a_pool_of_another_dtype(fake):
    source, target = np.ones((2, 4), "int16"), np.zeros((2, 4), "float16")
    with two_ranks(fake, watch=False) as (sender, receiver):
        sender.send_blocks(OnGpu(source), [0], 1)
        receiver.recv_blocks(OnGpu(target), [0], 0)
        pytest.raises(pl.MismatchError, receiver.synchronize).match("of float16, but rank 0 sent .* of int16")
    assert not target.any()


def test_a_deadlock_on_the_streams_names_the_ranks_and_the_rule(fake):
    comms = meet_as_threads(5, timeout=2)
    pools = [OnGpu(np.zeros((2, 8), "u1"), device=rank % 2) for rank in range(4)]

    def is_the_start_of_a_call(_, event):
        return any(span.events[0] == event for comm in comms for span in list(comm._core.faults.activity.spans))

    fake.set(FAKE_SKIP_KERNELS=1)
    with (
        mock.patch.object(build, "cubin", lambda *_: kernel(fake.folder)),
        mock.patch.object(Gpu, "reached", is_the_start_of_a_call),
    ):
        for sender in comms[:2]:
            with sender.group():
                sender.send_blocks(pools[sender.rank], [0], 2)
                sender.send_blocks(pools[sender.rank], [0], 3)
        for receiver, src in ((2, 0), (2, 1), (3, 1), (3, 0)):
            comms[receiver].recv_blocks(pools[receiver], [1], src)
        until(lambda: all(comm.failure for comm in comms))
    for comm in comms:
        assert (type(comm.failure), comm.failure.ranks) == (pl.CollectiveTimeoutError, [0, 1, 2, 3])
        assert "all its peers in step" in str(comm.failure)


def test_pools_are_held_while_another_stream_uses_them(fake):
    with two_ranks(fake) as (sender, _):
        pools = [np.zeros((2, 8), "u1") for _ in range(3)]
        alive = [weakref.ref(pool) for pool in pools]
        fake.set(FAKE_BUSY=1)
        sender.send_blocks([OnGpu(pool) for pool in pools], [1], 1, stream=Stream(77))
        del pools
        assert all(each() is not None for each in alive)
        fake.set(FAKE_BUSY=0)
        sender.synchronize()
        assert all(each() is None for each in alive)


def test_a_capture_refuses_blocks(fake):
    with two_ranks(fake) as (sender, _), pl.capture(sender):
        for call in (sender.send_blocks, sender.recv_blocks):
            pytest.raises(pl.ArgumentError, call, OnGpu(np.zeros((2, 8))), [1], 1).match("inside a graph capture")
    assert not fake.calls("ncclSend")
