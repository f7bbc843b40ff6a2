"""How the timing constants must relate, to each other and to what docs/failures.md promises."""

import pytest

from pynccl_lite import timing

WORLD_SIZES = pytest.mark.parametrize("world_size", [1, 2, 8, 64, 1024, 2**16])
NOTICING_A_TIMEOUT = (1 + timing.WATCHDOG_STRIKES) * timing.WATCHDOG_TICK  # one tick starts the clock


@WORLD_SIZES
def test_rank_outwaits_a_coordinator_that_waits_for_a_stopped_rank(world_size):
    assert timing.diagnosis_wait(world_size) > timing.report_wait(world_size) + timing.SEND_WAIT


def test_call_that_finished_before_a_death_is_seen_to():
    assert timing.DEATH_GRACE > timing.WATCHDOG_TICK


def test_waits_raise_before_kernels_are_stopped():
    assert timing.ABORT_DELAY > timing.CANCEL_POLL


def test_close_and_exit_leave_an_abort_time_to_begin():
    assert timing.CLOSE_WAIT > timing.GOODBYE_WAIT + timing.ABORT_DELAY
    assert timing.EXIT_TEARDOWN_WAIT > timing.ABORT_DELAY


def test_idle_and_busy_connections_give_up_a_silent_machine_alike():
    assert timing.KEEPALIVE_IDLE + timing.KEEPALIVE_PROBES * timing.KEEPALIVE_INTERVAL == timing.SILENT_PEER


def test_faults_are_named_within_the_times_in_the_manual():
    assert timing.DEATH_GRACE + timing.COORDINATOR_TICK + timing.CANCEL_POLL < 1  # a rank is killed
    assert 2 * timing.STUCK_POLL + timing.CANCEL_POLL < 2  # a call needs a rank that has closed
    assert NOTICING_A_TIMEOUT + timing.COORDINATOR_TICK < 1  # a rank is late
    assert NOTICING_A_TIMEOUT + timing.diagnosis_wait(64) < 4  # a rank is stopped, even rank 0
