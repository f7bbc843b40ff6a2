import os
import signal
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

import pynccl_lite as pl

from ..programs import python

USR2, TERM = signal.SIGUSR2, signal.SIGTERM


def train(comm, folder, at_step_3, while_saving, **options):
    """The last rank alone is signalled."""

    def receive(numbers):
        for number in numbers if comm.rank == comm.world_size - 1 else ():
            os.kill(os.getpid(), number)

    before = signal.getsignal(TERM)
    with mock.patch.dict(os.environ, PATH=str(folder), SLURM_JOB_ID="42"), pl.Preemption(comm, **options) as preemption:
        for step in range(6):
            receive(at_step_3 if step == 3 else ())
            if preemption.should_stop():
                break
        receive(while_saving)
    assert signal.getsignal(TERM) is before
    return step


@pytest.fixture
def scontrol(tmp_path):
    (tmp_path / "scontrol").write_text(f'#!/bin/sh\necho "$@" >> {tmp_path}/calls\n')
    (tmp_path / "scontrol").chmod(0o755)
    (tmp_path / "calls").touch()
    return tmp_path


@pytest.mark.sizes(3)
@pytest.mark.parametrize(
    ("at_step_3", "while_saving", "options", "step", "calls"),
    [
        ([USR2, USR2], [USR2], {}, 3, "requeue 42\n"),
        ([USR2], [], {"requeue": False}, 3, ""),
        ([TERM], [], {}, 3, ""),
        ([USR2], [TERM], {}, 3, ""),
        ([], [USR2], {}, 5, ""),
    ],
)
def test_all_stop_at_one_step_and_a_warning_alone_requeues(
    ranks, scontrol, at_step_3, while_saving, options, step, calls
):
    assert ranks(train, scontrol, at_step_3, while_saving, **options) == [step] * 3
    assert (scontrol / "calls").read_text() == calls


def test_a_failed_save_is_not_requeued_and_a_failed_requeue_is_an_error(scontrol, monkeypatch):
    monkeypatch.setenv("PATH", str(scontrol))
    monkeypatch.setenv("SLURM_JOB_ID", "42")
    with pl.init(device="cpu") as comm:
        with pytest.raises(OSError), pl.Preemption(comm) as preemption:
            os.kill(os.getpid(), USR2)
            assert preemption.should_stop()
            raise OSError("the disk is full")
        assert (scontrol / "calls").read_text() == ""
        (scontrol / "scontrol").write_text("#!/bin/sh\necho requeue is disabled >&2; exit 1\n")
        pytest.raises(pl.Error, train, comm, scontrol, [USR2], []).match("not requeued: .* requeue is disabled")
        pytest.raises(pl.ArgumentError, pl.Preemption(comm).should_stop).match("inside `with")
        with ThreadPoolExecutor() as threads:
            pytest.raises(pl.ArgumentError, threads.submit(pl.Preemption(comm).__enter__).result).match("main thread")


def test_a_task_of_an_array_requeues_itself_alone(scontrol, monkeypatch):
    monkeypatch.setenv("SLURM_ARRAY_JOB_ID", "42")
    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "2")
    with pl.init(device="cpu") as comm:
        train(comm, scontrol, [USR2], [])
    assert (scontrol / "calls").read_text() == "requeue 42_2\n"


def test_a_forked_worker_can_still_be_ended():
    program = """if True:
        import multiprocessing, time, pynccl_lite as pl
        context = multiprocessing.get_context("fork")
        with pl.Preemption(pl.init(device="cpu")):
            worker = context.Process(target=lambda: ready.set() or time.sleep(20))
            ready = context.Event()
            worker.start(), ready.wait(), worker.terminate(), worker.join()
        print(worker.exitcode)
    """
    assert python("-c", program).stdout == "-15\n"
