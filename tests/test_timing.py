"""How the timing constants must relate, to each other and to what docs/failures.md promises."""

import pytest

from pynccl_lite import timing

WORLD_SIZES = pytest.mark.parametrize("world_size", [1, 2, 8, 64, 1024, 2**16])
NOTICING_A_TIMEOUT = timing.WATCHDOG_TICK + timing.WATCHDOG_STRIKES * timing.CLOCK_BEAT  # one tick starts the clock


@WORLD_SIZES
def test_rank_outwaits_a_coordinator_that_waits_for_a_stopped_rank(world_size):
    assert timing.diagnosis_wait(world_size) > 2 * timing.keepalive_interval(world_size)


def test_late_beat_loses_no_time():
    assert timing.CLOCK_GAP > 2 * timing.CLOCK_BEAT


def test_call_that_finished_before_a_death_is_seen_to():
    assert timing.DEATH_GRACE > timing.WATCHDOG_TICK


def test_waits_raise_before_kernels_are_stopped():
    assert timing.ABORT_DELAY > timing.CANCEL_POLL


def test_close_and_exit_leave_an_abort_time_to_begin():
    assert timing.CLOSE_WAIT > timing.GOODBYE_WAIT + timing.ABORT_DELAY
    assert timing.EXIT_TEARDOWN_WAIT > timing.ABORT_DELAY


def test_idle_and_busy_connections_give_up_a_silent_machine_alike():
    assert timing.KEEPALIVE_IDLE + timing.KEEPALIVE_PROBES * timing.KEEPALIVE_INTERVAL == timing.SILENT_PEER


def test_kernel_holds_its_stream_until_the_process_has_exited():
    assert timing.WATCHDOG_TICK + timing.diagnosis_wait(8) + timing.ANNOUNCE_WAIT < timing.EXIT_HOLD


def test_faults_are_named_within_the_times_in_the_manual():
    assert timing.DEATH_GRACE + timing.CANCEL_POLL < 1  # a rank is killed
    assert 2 * timing.STUCK_POLL + timing.CANCEL_POLL < 2  # a call needs a rank that has closed
    assert NOTICING_A_TIMEOUT < 1  # a rank is late
    assert NOTICING_A_TIMEOUT + timing.diagnosis_wait(64) < 4  # a rank is stopped, even rank 0


def test_recovery_gives_a_rank_several_pings_and_time_to_free_its_old_communicator():
    assert timing.RECOVERY_GRACE >= 3 * timing.PING_INTERVAL
    assert timing.MEET_WAIT > timing.RECOVERY_TEARDOWN_WAIT


# Supervising ranks

EXITING = timing.EXIT_WORK_WAIT + timing.EXIT_TEARDOWN_WAIT


def test_culprit_is_waited_for_while_it_frees_its_communicators():
    assert timing.CULPRIT_WAIT >= EXITING
    assert timing.CULPRIT_WAIT >= timing.CLOSE_WAIT


def test_rank_that_exits_in_order_is_not_cut_short():
    assert EXITING < timing.LAUNCH_TERMINATE_WAIT < timing.DEFAULT_GRACE
    assert EXITING < timing.SPAWN_EXIT_WAIT


def test_unfinished_last_line_is_read_before_the_culprit_is_chosen():
    assert timing.LAST_OUTPUT_WAIT > timing.PARTIAL_LINE_WAIT
