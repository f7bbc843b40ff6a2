"""The clock that leaves suspensions out. Each test has a process of its own, in which no communicator holds it."""

import textwrap

from ..programs import python

PRELUDE = """
import atexit, gc, os, sys, threading, time
from unittest import mock
from pynccl_lite.cluster import clock
from pynccl_lite.comm.lifecycle import Lifecycle

def counted(wait):
    began = clock.now()
    wait()
    return clock.now() - began

def sleep():
    time.sleep(0.7)

def suspend():
    os.system(f"kill -STOP {os.getpid()}; sleep 0.7; kill -CONT {os.getpid()}")

def threads():
    time.sleep(0.3)
    return threading.active_count() - 1
"""


def run(program):
    result = python("-W", "ignore::DeprecationWarning", "-c", PRELUDE + textwrap.dedent(program))
    assert not result.stderr
    return result.stdout


def test_suspension_is_left_out_only_while_the_clock_is_held():
    run("""
        assert counted(suspend) >= 0.7 and threads() == 0
        with clock.running(), clock.running():
            assert threads() == 1
            assert counted(sleep) > 0.65
            assert 0.29 < counted(suspend) < 0.5
            last = clock.now()
        assert threads() == 0
        assert 0.29 < clock.now() - last < 0.55  # what was left out stays out
        began = clock.now()
        sleep()
        with clock.running():
            assert clock.now() - began >= 0.7
    """)


def test_readers_neither_wait_for_the_beat_nor_go_backwards():
    run("""
        def read(readings):
            while not done.is_set():
                readings.append(clock.now())

        sys.setswitchinterval(1e-5)
        done, lists = threading.Event(), [[], []]
        with clock.running(), clock._lock:  # which blocks the thread
            readers = [threading.Thread(target=read, args=(each,)) for each in lists]
            for reader in readers:
                reader.start()
            suspended, slept = counted(suspend), counted(sleep)
            done.set()
        assert suspended < 0.6 < slept
        assert all(each == sorted(each) for each in (list(each) for each in lists))
    """)


def test_lifecycle_holds_the_clock_until_it_is_closed_or_dropped():
    run("""
        lifecycle = Lifecycle()
        lifecycle.fail(Exception())
        lifecycle.begin_close()
        assert threads() == 1
        lifecycle.finish_close(abort=True)
        assert threads() == 0
        lifecycle = Lifecycle()
        assert threads() == 1
        del lifecycle
        assert threads() == 0
    """)


def test_forked_child_has_a_clock_of_its_own():
    run("""
        with clock.running():
            with clock._lock:
                child = os.fork()
                if not child:
                    assert counted(sleep) >= 0.7
                    with clock.running():
                        assert counted(suspend) < 0.5
                    os._exit(threads())
            assert os.waitpid(child, 0)[1] == 0
    """)


def test_clock_keeps_its_pace_where_no_thread_can_start():
    run("""
        with mock.patch.object(threading.Thread, "start", side_effect=RuntimeError), clock.running():
            assert counted(sleep) >= 0.7
    """)


def test_clock_keeps_its_pace_once_python_has_ended_its_thread():
    program = """
        class Late:
            def __del__(self, now=clock.now, sleep=time.sleep, write=os.write, is_finalizing=sys.is_finalizing):
                began = now()
                sleep(0.7)
                write(1, b"%d %d" % (is_finalizing(), now() - began >= 0.7))

        late = Late()
        clock.hold(threading.main_thread())
    """
    assert run(program) == "1 1"


def test_check_that_raises_is_logged_and_ends_no_other():
    run("""
        broken, sound = mock.Mock(side_effect=ValueError), mock.Mock()
        clock.checks.update((broken, sound))
        with mock.patch("logging.Logger.exception") as logged, clock.running():
            sleep()
        assert broken.call_count == logged.call_count == 1 < sound.call_count
    """)
