"""Diagnoses of records that real ranks would be slow or unlikely to produce."""

import json
import random

import pytest

from pynccl_lite.comm.fault import diagnosis, digests
from pynccl_lite.comm.fault.collector import Collector
from pynccl_lite.comm.fault.flight_recorder import (
    EXCHANGING,
    IDLE,
    QUEUED,
    WAITING,
    FlightRecorder,
    OpInfo,
    replay_of,
)

TIMEOUT = diagnosis.RankFailure(0, "CollectiveTimeoutError", "it did not finish", [])


def sums(*counts):
    return [OpInfo("all_reduce", count, "float32", 4 * count, "sum") for count in counts]


def to(peer, nbytes=4):
    return OpInfo("send", nbytes, "uint8", nbytes, peer=peer, track=f"send {peer}")


def of(peer, nbytes=4):
    return OpInfo("recv", nbytes, "uint8", nbytes, peer=peer, track=f"recv {peer}")


def report(calls, activity=WAITING):
    record = FlightRecorder()
    for call in calls:
        record.write(call)
    return record.snapshot(activity)


def as_sent(value):
    return json.loads(json.dumps(value))


def collect(reports, failure=TIMEOUT, finished=0):
    """What the coordinator makes of these ranks' reports, and which ranks it asks for calls."""
    collector = Collector(failure, len(reports))
    for rank, own in enumerate(reports):
        collector.add_summary(rank, as_sent(digests.summary(own, rank, len(reports), finished)))
    wanted = collector.wanted(range(len(reports)))
    for rank, request in wanted.items():
        collector.add_calls(rank, as_sent(digests.calls_on(reports[rank], request["pages"], request["whole"])))
    collector.spread_first_differences()
    return diagnosis.diagnose(failure, collector.reports, []), set(wanted)


def diagnose(*reports, failure=TIMEOUT):
    """From digests. It must be what comparing the whole records gives."""
    found, _ = collect(reports, failure)
    assert found == diagnosis.diagnose(failure, dict(enumerate(reports)), [])
    return found.error_on(0)


def test_first_difference_is_found_among_sends_that_only_some_ranks_make():
    error = diagnose(report([to(1), *sums(1, 2, 3)]), report([*sums(1, 5), of(0), *sums(7)]), report(sums(1, 2, 3)))
    assert error.ranks == [1]
    assert (
        "first differ at collective 1:\n  ranks 0, 2: all_reduce of 2 float32 (sum)\n  rank 1: all_reduce of 5"
        in str(error)
    )


def test_send_and_recv_of_different_sizes():
    error = diagnose(report([to(1), to(1, 8)]), report([of(0), of(0)]))
    assert error.ranks == [1]
    assert "first differ at rank 0's send 1" in str(error)


def test_bytes_moved_under_another_dtype_are_no_difference():
    ours, theirs = OpInfo("broadcast", 1, "float32", 4, root=0), OpInfo("broadcast", 4, "uint8", 4, root=0)
    assert diagnose(report([ours, *sums(1)]), report([theirs, *sums(1)]), report([ours], IDLE)).ranks == [2]


def test_rank_further_behind_than_the_record_is_long():
    error = diagnose(report(sums(1) * 5000), report(sums(1) * 10, IDLE))
    assert error.ranks == [1]
    assert "never arrived at collective 10" in str(error)


def test_an_exchange_is_held_up_by_the_ranks_that_wait_nowhere():
    error = diagnose(*(report(sums(1), activity) for activity in (EXCHANGING, IDLE, EXCHANGING, WAITING)))
    assert error.ranks == [1]
    assert "rank 1 is not in it: alive but elsewhere" in str(error)


def test_a_rank_that_left_out_a_call_is_named_though_its_exchange_timed_out_first():
    error = diagnose(report(sums(1), EXCHANGING), report(sums(1, 2)))
    assert error.ranks == [0]
    assert "rank 0 never arrived at collective 1" in str(error)


def test_a_rank_that_is_behind_because_it_waits_in_an_exchange_is_only_a_victim():
    assert diagnose(report(sums(1, 2)), report(sums(1), EXCHANGING), report(sums(1), IDLE)).ranks == [2]


def test_ranks_that_wait_for_each_other():
    error = diagnose(report([of(1)]), report([of(0)]), report([], IDLE))
    assert error.ranks == [1]
    assert "alive and waiting too, after recv of 4 uint8 from rank 0" in str(error)


def test_rank_whose_gpu_is_late_and_then_nobody():
    assert diagnose(report(sums(1)), report(sums(1), QUEUED), report(sums(1))).ranks == [1]
    error = diagnose(report(sums(1)), report(sums(1)))
    assert (error.ranks, "suspect the network" in str(error)) == ([], True)


def test_rank_with_an_error_of_its_own_is_at_fault_whoever_is_behind():
    error = diagnose(
        report(sums(1)), report([], IDLE), failure=diagnosis.RankFailure(0, "NcclError", "out of memory", [])
    )
    assert (type(error).__name__, error.ranks, str(error)) == (
        "PeerLostError",
        [0],
        "rank 0 failed: NcclError: out of memory",
    )


def test_rank_that_reports_a_failure_and_then_falls_silent():
    assert diagnosis.diagnose(TIMEOUT, {1: report([], IDLE)}, [0]).ranks == [0]


def test_replays_of_different_graphs_differ():
    assert diagnose(report(replay_of(sums(1, 2))), report(replay_of(sums(1, 2)))).ranks == []
    assert diagnose(report(replay_of(sums(1, 2))), report(replay_of(sums(2, 1)))).ranks == [1]
    assert diagnose(report(replay_of([to(1)])), report(replay_of([of(0)])), report([], IDLE)).ranks == []


def test_report_of_calls_with_many_sizes_stays_small():
    record = FlightRecorder()
    for number in range(2000):
        record.write(OpInfo("all_to_all", 1, "int8", 1, sizes=(number,) * 1024, recv_sizes=(10**9,) * 1024))
    own = record.snapshot(IDLE)
    summary = digests.summary(own, 0, 1024)
    assert len(json.dumps([summary, digests.calls_on(own, summary["digests"])])) < 100_000


def uneven(rank, size, turn, surplus=0):
    """Rank r sends rank s (r + 2 s + turn) % 5 elements. With a surplus, it sends rank 20 more than that."""
    sizes = tuple((rank + 2 * other + turn) % 5 + surplus * (other == 20) for other in range(size))
    recv_sizes = tuple((other + 2 * rank + turn) % 5 for other in range(size))
    return OpInfo("all_to_all", sum(sizes), "int8", sum(sizes), sizes=sizes, recv_sizes=recv_sizes)


def test_late_rank_among_uneven_calls_is_named_from_the_calls_of_two_ranks():
    kinds = [[uneven(rank, 96, turn) for turn in range(5)] for rank in range(96)]
    found, asked = collect([report((own * 420)[: 2100 - (rank == 70)]) for rank, own in enumerate(kinds)])
    assert (found.ranks, asked) == ([70], {0, 70})
    assert f"never arrived at collective 2099, {kinds[0][4]}" in found.text


@pytest.mark.parametrize("behind", [0, 1])
def test_uneven_sizes_that_do_not_fit_are_found_by_their_balance(behind):
    calls = [[uneven(rank, 30, turn, (rank, turn) == (25, 3)) for turn in range(6)] for rank in range(30)]
    error = diagnose(*(report(own[: 6 - behind * (rank == 9)]) for rank, own in enumerate(calls)))
    assert error.ranks == [20, 25] and "first differ at collective 3" in str(error)


def test_uneven_sizes_are_compared_where_the_gpus_hang_though_many_calls_were_enqueued_since():
    calls = [[uneven(rank, 128, 0)] * 1500 for rank in range(128)]
    calls[5][600] = uneven(5, 128, 0, surplus=1)
    assert collect(list(map(report, calls)), finished=600)[0].ranks == [5, 20]


def test_digests_give_the_diagnosis_of_whole_records_for_ranks_that_have_run_ahead_unevenly():
    draw = random.Random(0)
    for _ in range(30):
        reports = []
        for rank in range(6):
            calls = sums(*(turn % 7 for turn in range(2300 + draw.choice([0, 0, 1, 4, 300]))))
            calls += [to(rank ^ 1), of(rank ^ 1)] * draw.choice([0, 20, 21])
            if draw.random() < 0.15:
                calls[draw.randrange(-1500, 0)] = draw.choice([*sums(99), to(rank ^ 1, 8)])
            reports.append(report(calls, draw.choice([WAITING, IDLE])))
        diagnose(*reports)
