"""`broadcast_bytes`, the JSON calls, and waiting in them."""

import math
import os
import signal
import threading
import time
import tracemalloc
import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

import pynccl_lite as pl
from pynccl_lite.comm.backends.nccl.backend import NcclBackend
from pynccl_lite.comm.fault.arrivals import Arrivals
from pynccl_lite.comm.ops import messages

from ...jobs import ON_EACH_DEVICE, ends_with, fresh, meet_as_threads, patient, run_job, short_timeout, until


@pytest.mark.sizes(1, 3)
def test_bytes_of_any_length(comm):
    for turn, length in enumerate((0, 1, 1014, 1015, 1016, 1015 + (8 << 20), (9 << 20) + 1)):
        root, data = turn % comm.world_size, np.random.default_rng(length).bytes(length)
        given = (bytes, bytearray, memoryview)[turn % 3](data) if comm.rank == root else None
        received = comm.broadcast_bytes(given, root, timeout=(None, 60)[turn % 2])
        assert type(received) is bytes and received == data
    assert comm.history()[-1]["operation"] == "broadcast_bytes"


@pytest.mark.sizes(3)
def test_values_of_uneven_lengths_are_gathered_in_bounded_pieces(comm):
    backend, piece = comm._core.backend, (8 << 20) // 3
    for lengths, steps in (((2, 900, 30), 2), ((piece + 1, piece, 2), 3), ((100, 2 * piece + 7, piece - 1), 4)):
        values = [np.random.default_rng(length).bytes(length).hex()[: length - 2] for length in lengths]
        with mock.patch.object(backend, "run_on_bytes", wraps=backend.run_on_bytes) as run_on_bytes:
            is_right = comm.all_gather_json(values[comm.rank]) == values
        assert is_right and run_on_bytes.call_count == steps
        assert max(call.args[2] for call in run_on_bytes.call_args_list) <= 8 << 20


@pytest.mark.sizes(3)
def test_too_much_is_refused_on_all_ranks_which_stay_in_step(comm):
    with pytest.raises(pl.ArgumentError, match="rank 1, has 1073741825 bytes, expected at most 1073741824"):
        comm.broadcast_bytes(bytes(2**30 + 1) if comm.rank == 1 else None, 1, timeout=math.inf)
    with mock.patch.object(messages, "MAX_BYTES", 10):
        assert comm.broadcast_json("x" * 8) == "x" * 8
        with pytest.raises(pl.ArgumentError, match="broadcast_json: the root, rank 0, has 11 bytes"):
            comm.broadcast_json("x" * 9)
        with pytest.raises(pl.ArgumentError, match="all_gather_json: the value of rank 2 is too long"):
            comm.all_gather_json("x" * (7 + comm.rank))
    assert comm.all_gather_json(comm.rank) == [0, 1, 2]


@pytest.mark.sizes(2)
def test_wrong_arguments_send_nothing(comm):
    cases = {
        "data is a str, expected bytes": lambda: comm.broadcast_bytes("text"),
        "data is a int, expected bytes": lambda: comm.broadcast_bytes(5),
        "broadcast_bytes: root is 2": lambda: comm.broadcast_bytes(b"", 2),
        "broadcast_bytes: timeout is 0": lambda: comm.broadcast_bytes(b"", timeout=0),
        "broadcast_json: timeout is nan": lambda: comm.broadcast_json(1, timeout=math.nan),
        "all_gather_json: timeout is 'long'": lambda: comm.all_gather_json(1, timeout="long"),
        "barrier: timeout is 0": lambda: comm.barrier(0),
        "synchronize: timeout is 0": lambda: comm.synchronize(0),
        "recover: timeout is 0": lambda: comm.recover(0),
        "grow: timeout is 0": lambda: comm.grow(1, 0),
    }
    for text, call in cases.items() if comm.rank == 0 else ():
        pytest.raises(pl.ArgumentError, call).match(text)
    with comm.group(), pytest.raises(pl.ArgumentError, match=r"broadcast_bytes: .* inside group"):
        comm.broadcast_bytes(b"", timeout=math.inf)
    assert comm.broadcast_bytes(b"in step", timeout=30) == b"in step"


@pytest.mark.host
@pytest.mark.sizes(1)
def test_too_much_is_refused_without_a_copy(comm):
    data = bytearray(4 << 20)
    tracemalloc.start()
    with mock.patch.object(messages, "MAX_BYTES", 1 << 20):
        for given in (data, memoryview(data).cast("q")):
            pytest.raises(pl.ArgumentError, comm.broadcast_bytes, given).match("has 4194304 bytes")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1 << 20


@pytest.mark.host
@pytest.mark.sizes(2)
@pytest.mark.parametrize(
    ("roots_call", "value", "other_call"),
    [("bytes", b"\xff", "json"), ("bytes", b"12", "json"), ("json", 12, "bytes")],
)
def test_bytes_do_not_meet_json(comm, roots_call, value, other_call):
    own = fresh(comm, timeout=30)
    text = f"is in broadcast_{other_call}, but its root, rank 0, is in broadcast_{roots_call}"
    with ends_with(pl.MismatchError, 10, match=text):
        getattr(own, f"broadcast_{other_call if own.rank else roots_call}")(value)
        until(lambda: own.failure)
        own.synchronize()
    own.abort()
    comm.barrier()


@pytest.mark.host
@pytest.mark.sizes(2)
def test_keys_that_become_strings_warn_their_sender(comm):
    keys = {5: "5", -7: "-7", 1e-9: "1e-09", True: "true", False: "false", None: "null", -math.inf: "-Infinity"}
    for key, text in keys.items():
        for wrap in (lambda inner: inner, lambda inner: [0, {"deep": [inner]}]):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                assert comm.broadcast_json(wrap({key: 1.0})) == wrap({text: 1.0})
                assert comm.all_gather_json((wrap({key if comm.rank else text: 1.0}),)) == [[wrap({text: 1.0})]] * 2
                comm.all_gather_json({text: f'{{"{text}": 1}}'})  # these only look like it
            (warning,) = caught
            assert (warning.category, warning.filename) == (RuntimeWarning, __file__)
            call = "all_gather_json" if comm.rank else "broadcast_json"
            assert f"{call}: JSON turns a dict's {type(key).__name__} keys into strings" in str(warning.message)


@pytest.mark.host
@pytest.mark.sizes(2)
def test_a_warning_that_raises_leaves_no_rank_waiting(comm):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        if comm.rank == 0:
            pytest.raises(RuntimeWarning, comm.broadcast_json, {5: 1.0})
        else:
            assert comm.broadcast_json(None, timeout=10) == {"5": 1.0}


# Waiting


def connected(comm):
    """With NCCL's first connections made, which are not under test."""
    with patient(comm):
        for root in range(comm.world_size):
            comm.broadcast_json(None, root)
        comm.all_gather_json(0)
    return comm


@pytest.mark.sizes(3)
@pytest.mark.parametrize("check", [False, True])
def test_followers_sleep_for_longer_than_the_timeout(comm, check):
    pause = short_timeout(comm.device) + 0.5
    with connected(fresh(comm, check=check)) as own:
        backend, steps_began = own._core.backend, []

        def run_on_bytes(*arguments, real=backend.run_on_bytes):
            steps_began.append(time.monotonic())
            return real(*arguments)

        calls = [
            (0, lambda timeout: own.broadcast_bytes(b"go", 0, timeout), b"go"),
            (2, lambda timeout: own.all_gather_json(own.rank, timeout), [0, 1, 2]),
            (1, lambda timeout: own.broadcast_json(own.rank, 1, timeout), 1),
        ]
        for late, call, expected in calls[: 1 if check else 3]:
            steps_began.clear()
            comm.barrier()
            if own.rank == late:
                time.sleep(pause)
            came, used = time.monotonic(), time.process_time()
            with mock.patch.object(backend, "run_on_bytes", run_on_bytes):
                assert call(None if own.rank == late else math.inf) == expected
            assert time.process_time() - used < pause / 4
            assert steps_began[0] >= comm.all_gather_json(came)[late]  # so no kernel has waited
        assert own.failure is None


@pytest.mark.sizes(3)
def test_ranks_mix_roots_and_timeouts_in_any_order_of_arrival(comm):
    shared, private = np.random.default_rng(0), np.random.default_rng(1 + comm.rank)
    with connected(fresh(comm, timeout=30)) as own:
        for turn in range(200 if comm.device == "cpu" else 30):
            root, timeout = int(shared.integers(4)), (None, 30, math.inf)[private.integers(3)]
            time.sleep(0.002 * private.integers(2))
            if root == 3:
                assert own.all_gather_json([turn, own.rank], timeout) == [[turn, rank] for rank in range(3)]
            else:
                assert own.broadcast_json([turn, own.rank], root, timeout) == [turn, root]


@pytest.mark.sizes(2)
@pytest.mark.parametrize("name", ["broadcast_bytes", "broadcast_json", "all_gather_json"])
def test_a_short_timeout_names_the_late_rank(comm, name):
    own = connected(fresh(comm, timeout=60))
    if comm.rank == 1:
        with ends_with(pl.CollectiveTimeoutError, 10, [0], f"rank 0 never arrived at .*{name}", after=0.3):
            getattr(own, name)(None, timeout=0.3)
    comm.barrier()
    own.abort()


@pytest.mark.sizes(2)
def test_data_calls_keep_their_deadline(comm):
    own = connected(fresh(comm))
    x = own.empty(4, "float32")
    with patient(own):
        own.all_reduce(x)
        own.broadcast_bytes(b"", timeout=math.inf)
    if comm.rank == 1:
        with ends_with(pl.CollectiveTimeoutError, short_timeout(comm.device) + 8, [0], "all_reduce"):
            own.all_reduce(x)
            own.broadcast_bytes(None, timeout=math.inf)
    else:
        until(lambda: own.failure, 30)
    own.abort()
    comm.barrier()


@pytest.mark.host
@pytest.mark.sizes(2)
@pytest.mark.parametrize("watch", [True, False])
def test_a_root_has_the_communicators_timeout_in_place_of_an_infinite_one(comm, watch):
    own = fresh(comm, timeout=1, watch=watch)
    if own.rank == 0:
        with ends_with(pl.CollectiveTimeoutError, 8, [1], after=1):
            own.broadcast_bytes(bytes(32 << 20), timeout=math.inf)
    comm.barrier(timeout=20)
    own.abort()


@pytest.mark.host
@pytest.mark.sizes(2)
@pytest.mark.parametrize("watch", [True, False])
@pytest.mark.parametrize("name", ["broadcast_json", "all_gather_json"])
def test_a_call_that_has_begun_has_the_communicators_timeout(comm, name, watch):
    own = fresh(comm, timeout=1, watch=watch)
    backend, steps = own._core.backend, []

    def stall_in_the_second_step(*arguments, real=backend.run_on_bytes):
        if steps:
            comm.barrier(timeout=20)
            raise KeyboardInterrupt
        steps.append(arguments)
        return real(*arguments)

    if own.rank == 0:
        with mock.patch.object(backend, "run_on_bytes", stall_in_the_second_step), pytest.raises(KeyboardInterrupt):
            getattr(own, name)("x" * 5000, timeout=math.inf)
    else:
        with ends_with(pl.CollectiveTimeoutError, 8, [0], after=1):
            getattr(own, name)(None, timeout=math.inf)
        comm.barrier()
    own.abort()


@pytest.mark.host
@pytest.mark.sizes(2, 3)
def test_ranks_that_disagree_on_the_root_do_not_wait_for_ever(comm):
    own = fresh(comm, timeout=1)
    with ends_with(pl.CollectiveTimeoutError, 8, match="first differ(?s:.*)with root 1"):
        own.broadcast_bytes(b"x", (own.rank + 1) % own.world_size, timeout=math.inf)
    own.abort()
    comm.barrier()


def test_no_kernel_of_a_broadcast_runs_for_ever(fake):
    comms = meet_as_threads(2, timeout=1)
    both_are_there = threading.Barrier(2)

    def never_finish(*arguments, real=NcclBackend.run_on_bytes):
        both_are_there.wait(10)
        fake.set(FAKE_BUSY=1)
        return real(*arguments)

    with mock.patch.object(NcclBackend, "run_on_bytes", never_finish), ThreadPoolExecutor(2) as threads:
        calls = [threads.submit(comm.broadcast_bytes, b"x", timeout=math.inf) for comm in comms]
        try:
            assert [type(call.exception(10)) for call in calls] == [pl.CollectiveTimeoutError] * 2
        finally:
            fake.set(FAKE_BUSY=0)


def lose_the_root(rank, root, how):
    comm = connected(rank.join(timeout=math.inf))
    rank.meet()
    if rank.number == root:
        time.sleep(0.3)
        if how == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        comm.close()
        return
    with ends_with(pl.PeerLostError, 10, [root]):
        comm.broadcast_bytes(None, root, timeout=math.inf)


@ON_EACH_DEVICE
@pytest.mark.parametrize(("root", "how"), [(0, "killed"), (1, "killed"), (0, "closes"), (1, "closes")])
def test_a_root_that_goes_wakes_its_followers(device, root, how):
    run_job(lose_the_root, 3, device, root, how, lost=[root] if how == "killed" else [])


def send_a_last_word(rank, root):
    comm = connected(rank.join())
    if rank.number == root:
        comm.broadcast_bytes(b"stop", root)
        comm.close()
        return
    if rank.device == "cpu":  # on a GPU the root waits for this rank as it closes
        until(lambda: root in comm._core.faults.control.ranks_that_left())
    time.sleep(0.5)
    assert comm.broadcast_bytes(None, root, timeout=math.inf) == b"stop"


@ON_EACH_DEVICE
@pytest.mark.parametrize("root", [0, 1])
def test_a_late_follower_gets_the_last_word_of_a_root_that_has_closed(device, root):
    run_job(send_a_last_word, 2, device, root)


def interrupt_the_follower(rank):
    comm = connected(rank.join())
    if rank.number == 1:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        with ends_with(KeyboardInterrupt, 5):
            comm.broadcast_json(None, timeout=math.inf)
    else:
        until(lambda: comm.failure)
        assert (type(comm.failure), comm.failure.ranks) == (pl.PeerLostError, [1])
    rank.meet()


@ON_EACH_DEVICE
def test_ctrl_c_ends_the_wait(device):
    run_job(interrupt_the_follower, 2, device)


@pytest.mark.host
@pytest.mark.sizes(2)
def test_the_host_engine_needs_no_control_channel(comm):
    with fresh(comm, watch=False) as own, warnings.catch_warnings():
        warnings.simplefilter("error")
        if own.rank == 0:
            time.sleep(short_timeout("cpu") + 0.3)
        assert own.broadcast_bytes(b"go", timeout=math.inf) == b"go"
        if own.rank == 1:
            with ends_with(pl.PeerLostError, 5, [0]):
                own.broadcast_bytes(None, timeout=math.inf)


def test_nccl_hears_nothing_of_a_follower_until_its_root_comes(fake):
    root, follower = meet_as_threads(2, timeout=0.5)
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(follower.broadcast_bytes, None, timeout=math.inf)
        time.sleep(1)
        assert not (waiting.done() or fake.calls("ncclBroadcast"))
        root.broadcast_bytes(b"")
        waiting.result(10)
        assert len(fake.calls("ncclBroadcast")) == 2

        waiting = thread.submit(follower.all_gather_json, None, timeout=math.inf)
        until(lambda: follower.history()[-1]["operation"] == "all_gather_json")
        root.close()
        with ends_with(pl.PeerLostError, 10, [0]):
            waiting.result(10)
        assert not fake.calls("ncclAllGather")


def test_from_a_bare_id_waiting_for_ever_warns(fake):
    comm = fake.comm(rank=1)
    with pytest.warns(RuntimeWarning, match="from a bare id or with watch=False, the wait keeps a kernel") as caught:
        comm.broadcast_bytes(None, timeout=math.inf)
    assert caught[0].filename == __file__
    assert len(fake.calls("ncclBroadcast")) == 1
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        comm.broadcast_bytes(None, timeout=5)
        comm.broadcast_bytes(b"", root=1, timeout=math.inf)


def test_the_coordinator_asks_once_and_wakes_only_those_whose_ranks_have_come():
    arrivals = Arrivals(4)
    assert arrivals.add_sleeper(1, 1, root=0) == {0}
    assert arrivals.note_arrival(1, 1) == []
    assert arrivals.add_sleeper(2, 1, root=0) == set()
    assert arrivals.note_arrival(2, 1) == []
    assert arrivals.note_arrival(0, 1) == [1, 2]
    assert arrivals.add_sleeper(1, 2, root=None) == {0, 2, 3}
    assert arrivals.add_sleeper(3, 1, root=0) == set()  # it is a call behind, and its root has long come
    assert arrivals.note_arrival(3, 1) == [3]
    assert [arrivals.note_arrival(rank, 2) for rank in (0, 2, 3)] == [[], [], [1]]
