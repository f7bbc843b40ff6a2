"""Verdicts on records that real ranks would be slow or unlikely to produce."""

import json

from pynccl_lite.comm.watch import blame
from pynccl_lite.comm.watch.record import IDLE, QUEUED, WAITING, About, Record, Report, replay_of

TIMEOUT = blame.Trouble(0, "CollectiveTimeoutError", "it did not finish", [])


def sums(*counts):
    return [About("all_reduce", count, "float32", 4 * count, "sum") for count in counts]


def to(peer, nbytes=4):
    return About("send", nbytes, "uint8", nbytes, peer=peer, track=f"send {peer}")


def of(peer, nbytes=4):
    return About("recv", nbytes, "uint8", nbytes, peer=peer, track=f"recv {peer}")


def report(calls, activity=WAITING):
    record = Record()
    for call in calls:
        record.write(call)
    return Report.unpacked(json.loads(json.dumps(record.report(activity))))


def judge(*reports, trouble=TIMEOUT):
    return blame.judge(trouble, dict(enumerate(reports)), []).error_on(0)


def test_first_difference_is_found_among_sends_that_only_some_ranks_make():
    error = judge(report([to(1), *sums(1, 2, 3)]), report([*sums(1, 5), of(0), *sums(7)]), report(sums(1, 2, 3)))
    assert error.ranks == [1]
    assert (
        "first differ at collective 1:\n  ranks 0, 2: all_reduce of 2 float32 (sum)\n  rank 1: all_reduce of 5"
        in str(error)
    )


def test_send_and_recv_of_different_sizes():
    error = judge(report([to(1), to(1, 8)]), report([of(0), of(0)]))
    assert error.ranks == [1]
    assert "first differ at rank 0's send 1" in str(error)


def test_bytes_moved_under_another_dtype_are_no_difference():
    ours, theirs = About("broadcast", 1, "float32", 4, root=0), About("broadcast", 4, "uint8", 4, root=0)
    assert judge(report([ours, *sums(1)]), report([theirs, *sums(1)]), report([ours], IDLE)).ranks == [2]


def test_rank_further_behind_than_the_record_is_long():
    error = judge(report(sums(1) * 5000), report(sums(1) * 10, IDLE))
    assert error.ranks == [1]
    assert "never arrived at collective 10" in str(error)


def test_ranks_that_wait_for_each_other():
    error = judge(report([of(1)]), report([of(0)]), report([], IDLE))
    assert error.ranks == [1]
    assert "alive and waiting too, after recv of 4 uint8 from rank 0" in str(error)


def test_rank_whose_gpu_is_late_and_then_nobody():
    assert judge(report(sums(1)), report(sums(1), QUEUED), report(sums(1))).ranks == [1]
    error = judge(report(sums(1)), report(sums(1)))
    assert (error.ranks, "suspect the network" in str(error)) == ([], True)


def test_rank_with_an_error_of_its_own_is_at_fault_whoever_is_behind():
    error = judge(report(sums(1)), report([], IDLE), trouble=blame.Trouble(0, "NcclError", "out of memory", []))
    assert (type(error).__name__, error.ranks, str(error)) == (
        "PeerLostError",
        [0],
        "rank 0 failed: NcclError: out of memory",
    )


def test_rank_that_reports_trouble_and_then_falls_silent():
    assert blame.judge(TIMEOUT, {1: report([], IDLE)}, [0]).ranks == [0]


def test_replays_of_different_graphs_differ():
    assert judge(report(replay_of(sums(1, 2))), report(replay_of(sums(1, 2)))).ranks == []
    assert judge(report(replay_of(sums(1, 2))), report(replay_of(sums(2, 1)))).ranks == [1]
    assert judge(report(replay_of([to(1)])), report(replay_of([of(0)])), report([], IDLE)).ranks == []


def test_report_of_calls_with_many_sizes_stays_small():
    record = Record()
    for number in range(2000):
        record.write(About("all_to_all", 1, "int8", 1, sizes=(number,) * 1024, recv_sizes=(10**9,) * 1024))
    assert len(json.dumps(record.report(IDLE))) < 2 << 20
