"""check=True, and what is always compared at the rendezvous."""

import os
import warnings
from unittest import mock

import numpy as np
import pytest

import pynccl_lite as pl

from ...jobs import ends_with, fresh, short_timeout


@pytest.mark.sizes(3)
def test_any_difference_is_raised_on_all_ranks_and_nothing_runs(comm, xp):
    x, odd = xp.put(np.ones(6, "float32")), comm.rank == 1
    other, part = xp.put(np.ones(6, "int32")), xp.put(np.ones(2, "float32"))

    def grouped(op):
        with own.group():
            own.broadcast(other)
            own.all_reduce(x, op=op)

    with fresh(comm, check=True, timeout=30) as own:
        for call, ours, theirs in (
            (lambda: (own.all_gather if odd else own.all_reduce)(x), "all_gather of 6", "all_reduce of 6"),
            (lambda: own.all_reduce(x[: 6 - odd]), "all_reduce of 5", "all_reduce of 6"),
            (lambda: own.broadcast(other if odd else x), "broadcast of 6 int32", "broadcast of 6 float32"),
            (own.prepare("all_reduce", x, op="max" if odd else "sum"), r".*\(max\)", r".*\(sum\)"),
            (lambda: own.reduce(x, int(odd)), ".*root 1", ".*root 0"),
            (lambda: own.all_gather(part, sizes=[2, 2, 2 + odd]), r".*\[2, 2, 3\]", r".*\[2, 2, 2\]"),
            (lambda: own.barrier() if odd else own.all_gather_json(0), "barrier", "all_gather_json"),
            (lambda: grouped("min" if odd else "sum"), r".*\(min\)", r".*\(sum\)"),
        ):
            with ends_with(pl.MismatchError, 20, [1], f"ranks 0, 2: {theirs}.*\n  rank 1: {ours}"):
                call()
        with ends_with(
            pl.MismatchError, 20, match=r"rank 1: .* parts of \[3, 2, 1\].*\n  rank 0: .*receiving \[2, 2, 2"
        ):
            own.all_to_all(x, send_sizes=[3, 2, 1] if odd else [2, 2, 2], recv_sizes=[2, 2, 2])
        xp.expect(own.all_reduce(x), np.full(6, 3, "float32"))


@pytest.mark.sizes(2)
def test_mismatch_in_a_group_leaves_no_trace_on_any_of_its_communicators(comm, xp):
    x, y = xp.put([1]), xp.put([1, 2])
    with fresh(comm, check=True) as first, fresh(comm, check=True) as second:
        with pytest.raises(pl.MismatchError), first.group(), second.group():
            first.send(x, 1 - comm.rank)
            second.all_reduce(y[comm.rank :])
        assert first.history() == second.history() == []
        xp.expect(second.all_reduce(first.all_reduce(x)), [4])


@pytest.mark.sizes(1, 3)
def test_calls_that_rightly_differ_pass(comm, xp):
    rank, size = comm.rank, comm.world_size
    rows, x = list(range(1, size + 1)), xp.put(np.full((rank + 1, 2), rank))
    with fresh(comm, check=True, timeout=30) as own:
        whole = own.all_gather(x, sizes=rows)
        own.gather(x, sizes=rows)
        own.reduce_scatter(whole, sizes=rows)
        xp.expect(own.scatter(None if rank else whole, out=xp.blank((rank + 1, 2), "int64"), sizes=rows), xp.get(x))
        own.scatter(None if rank else whole[:size], out=xp.blank((2,), "int64"))
        own.all_to_all(whole, send_sizes=rows, recv_sizes=[rank + 1] * size)
        if size > 1 and rank < 2:
            own.send(x[0], 1) if rank == 0 else own.recv(x[0], 0)
        with own.split(rank % 2) as part:
            if part.world_size > 1:
                pytest.raises(pl.MismatchError, part.all_reduce, x)


@pytest.mark.sizes(2)
def test_check_names_a_rank_that_never_comes(comm):
    own = fresh(comm, check=True)
    if comm.rank == 0:
        with ends_with(pl.CollectiveTimeoutError, short_timeout(comm.device) + 5, [1], "never arrived .* barrier"):
            own.barrier()
    comm.barrier()
    own.close()


@pytest.mark.gpu
@pytest.mark.sizes(2)
def test_capture_and_replay_are_not_checked(comm, xp):
    x = xp.put([1])
    with fresh(comm, check=True) as own:
        with mock.patch.object(own._core.faults.control, "check", side_effect=AssertionError):
            with pl.capture(own) as graph:
                own.all_reduce(x)
            graph.replay()
        xp.expect(own.all_reduce(x), [4])


@pytest.mark.host
@pytest.mark.sizes(3)
def test_rendezvous_warns_of_protocol_variables_and_refuses_other_options(comm):
    odd = {"NCCL_PROTO": "LL", "NCCL_DEBUG": "WARN"} if comm.rank == 2 else {}
    with mock.patch.dict(os.environ, odd, NCCL_ALGO="Ring"), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fresh(comm).close()
    assert [str(each.message) for each in caught] == [
        "NCCL_PROTO differs between ranks: unset on ranks 0, 1; LL on rank 2"
    ]
    for keyword in ("check", "watch"):
        with ends_with(pl.MismatchError, 5, [2], f"{keyword} is False on ranks 0, 1; True on rank 2"):
            fresh(comm, **{keyword: comm.rank == 2})


@pytest.mark.host
@pytest.mark.sizes(2)
def test_protocol_variables_in_nccls_file_count(comm, tmp_path):
    (file := tmp_path / f"{comm.rank}.conf").write_text("NCCL_PROTO=LL\nNCCL_ALGO=Ring\n")
    own = {"NCCL_CONF_FILE": str(file)} if comm.rank else {"NCCL_ALGO": "Ring"}
    with mock.patch.dict(os.environ, own), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fresh(comm).close()
    assert [str(each.message) for each in caught] == ["NCCL_PROTO differs between ranks: unset on rank 0; LL on rank 1"]


def test_ranks_with_different_nccl_are_refused(fake):
    from pynccl_lite.comm import bootstrap

    from ..backends.test_nccl import meet

    libraries = [pl.nccl.Library(fake.folder / name) for name in ("old.so", "new.so")]
    with mock.patch.object(bootstrap, "Library", lambda _: libraries.pop()):
        for future in meet(0, 1):
            pytest.raises(pl.MismatchError, future.result).match(r"one version of NCCL.* 2\.18\.1 on rank")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"on_failure": "ignore"}, "on_failure is 'ignore', expected 'raise', 'exit' or a function"),
        ({"check": "no"}, "check is 'no', expected True or False"),
        ({"check": True, "watch": False}, "check is True and watch is False"),
        ({"timout": 5}, "timout is no keyword here"),
        ({"max_ctas": "8"}, "maxCTAs is '8', expected a 32-bit integer"),
        ({"max_ctas": 8, "maxCTAs": 8}, "given twice"),
    ],
)
def test_bad_options_are_refused_by_every_way_in(options, message):
    for way, arguments in (
        (pl.init, ()),
        (pl.connect, ("127.0.0.1:1", 1, 2)),
        (pl.spawn, (print, 2)),
        (pl.Communicator, (bytes(128), 0, 1)),
    ):
        pytest.raises(pl.ArgumentError, way, *arguments, **options).match(message)
