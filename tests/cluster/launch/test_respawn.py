"""`launch --respawn`, with plain scripts as the ranks."""

import json
import os
import signal
import textwrap

import pytest

from pynccl_lite.cluster import respawn

from ...jobs import until
from ...programs import finish, python, script, start
from .test_launch import LAUNCH, alive

PRELUDE = """
import os, pathlib, signal, subprocess, sys, time
from pynccl_lite.cluster import respawn
rank, life = int(os.environ.get("RANK", -1)), int(os.environ.get("PYNCCL_LITE_RESPAWNS", 0))
here = pathlib.Path(__file__).parent

def until(condition):
    end = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.01)
"""


def launch(folder, program, respawns, *flags, ranks=2, **options):
    (folder / "tmp").mkdir()
    flags = "--ranks", ranks, "--device", "cpu", "--respawn", respawns, "--json", folder / "out.json", *flags
    program = script(folder, PRELUDE + textwrap.dedent(program))
    return start(*LAUNCH, *flags, program, env={"TMPDIR": folder / "tmp"}, **options)


def messages(done):
    return [line.partition(": ")[2] for line in done.stderr.splitlines() if line.startswith("pynccl-lite launch: ")]


def test_each_rank_is_started_again_as_it_was_and_no_output_is_lost(tmp_path):
    program = """
        variables = repr(sorted(item for item in os.environ.items() if item[0] != "PYNCCL_LITE_RESPAWNS"))
        if life == 0:
            (here / f"variables-{rank}").write_text(variables)
        assert variables == (here / f"variables-{rank}").read_text()
        print("line\\n" * 5000, life, os.read(0, 1), sep="", end="")
        if life == 0:
            sys.exit(3)
        if life == 1:
            os.kill(os.getpid(), signal.SIGTERM)
    """
    (tmp_path / "input").write_text("abc")
    with open(tmp_path / "input") as typed:
        done = finish(launch(tmp_path, program, 2, stdin=typed))
    for rank, reads in enumerate(([b"a", b"b", b"c"], [b""] * 3)):
        own = [line[9:] for line in done.stdout.splitlines() if line.startswith(f"[rank {rank}] ")]
        assert "".join(own) == "".join(f"{'line' * 5000}{life}{read}" for life, read in enumerate(reads))
        assert not any("'line" in line for line in own)  # an unfinished line is not continued by the next process
        assert [each for each in messages(done) if each.startswith(f"rank {rank}")] == [
            f"rank {rank} exited with status 3; starting it again (1 of 2)",
            f"rank {rank} was killed by SIGTERM (signal 15); starting it again (2 of 2)",
        ]
    assert json.loads((tmp_path / "out.json").read_text()) == {"status": 0, "failed_rank": None, "statuses": [0, 0]}
    assert os.listdir(tmp_path / "tmp") == []


def test_beyond_the_limit_the_job_ends(tmp_path):
    done = finish(launch(tmp_path, "sys.exit(3 + life) if rank else time.sleep(60)", 1), 4)
    assert messages(done) == ["rank 1 exited with status 3; starting it again (1 of 1)", "rank 1 exited with status 4"]
    assert json.loads((tmp_path / "out.json").read_text()) == {"status": 4, "failed_rank": 1, "statuses": [-15, 4]}


def test_a_newcomer_finds_the_living_and_learns_when_they_have_finished(tmp_path):
    program = """
        assert os.stat(os.environ["PYNCCL_LITE_RESPAWN_DIR"]).st_mode & 0o777 == 0o700
        assert respawn.is_newcomer() == (life == 1) and not respawn.job_has_finished()
        if life == 0:
            respawn.publish(rank, f"first {rank}")
            until(lambda: respawn.addresses() == ["first 0", "first 1" if rank else "second 1"])
            sys.exit(rank)
        assert respawn.addresses() == ["first 0"]
        respawn.publish(rank, "second 1")
        assert not respawn.is_newcomer()
        until(respawn.job_has_finished)
    """
    assert len(messages(finish(launch(tmp_path, program, 1)))) == 1


def test_without_the_option_there_is_no_folder_and_nothing_is_published(tmp_path):
    program = """
        respawn.publish(rank, "address")
        print(respawn.addresses(), respawn.is_newcomer(), respawn.job_has_finished(), os.listdir(here / "tmp"))
        sys.exit(3)
    """
    assert finish(launch(tmp_path, program, 0, ranks=1), 3).stdout == "[rank 0] [] False False []\n"


def test_a_dead_ranks_daemon_is_ended_first_and_a_living_ranks_is_not(tmp_path):
    program = """
        if life == 0:
            shell = f"trap '' TERM; sleep 60 & echo $! > {here}/new-{rank}; mv {here}/new-{rank} {here}/daemon-{rank}"
            subprocess.run(shell, shell=True, start_new_session=True, env={"PATH": os.defpath})
            until((here / "daemon-0").exists if rank else respawn.job_has_finished)
            sys.exit(rank)
        print([os.path.exists(f"/proc/{int((here / f'daemon-{each}').read_text())}") for each in range(2)])
    """
    assert finish(launch(tmp_path, program, 1)).stdout == "[rank 1] [True, False]\n"


def test_nothing_is_started_again_after_a_signal(tmp_path):
    program = """
        signal.signal(signal.SIGUSR2, lambda *_: sys.exit(3))
        print("ready")
        until(lambda: life)  # one long sleep would miss a signal that comes just before it
    """
    launcher = launch(tmp_path, program, 1, ranks=1)
    launcher.stdout.readline()
    launcher.send_signal(signal.SIGUSR2)
    assert messages(finish(launcher, 3)) == ["rank 0 exited with status 3"]


def test_nothing_is_started_again_after_a_signal_that_came_while_leftovers_were_ended(tmp_path):
    program = """
        if life == 0:
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
            supervisor = os.getppid()
            if os.fork() == 0:
                signal.sigwait([signal.SIGTERM])
                os.kill(supervisor, signal.SIGUSR2)
            os._exit(3)
    """
    assert messages(finish(launch(tmp_path, program, 1, ranks=1), 3)) == ["rank 0 exited with status 3"]


def test_nothing_is_started_again_while_the_job_waits_for_its_culprit(tmp_path):
    program = """
        if rank == 1:
            if life:
                respawn.publish(rank, "address")
                until((here / "seen").exists)
            sys.exit("PeerLostError")
        until(respawn.addresses)
        (here / "seen").touch()
        until(lambda: not respawn.addresses())
        sys.exit(7)
    """
    assert messages(finish(launch(tmp_path, program, 1), 7))[1:] == ["rank 0 exited with status 7"]


@pytest.mark.parametrize("victim", ["launcher", "supervisor"])
def test_the_folder_and_a_new_rank_go_when_either_parent_is_killed(tmp_path, victim):
    program = "life or sys.exit(1); print(os.getpid(), os.getppid()); time.sleep(60)"
    launcher = launch(tmp_path, program, 1, ranks=1)
    pid, supervisor = launcher.stdout.readline().split()[2:]
    assert len(os.listdir(tmp_path / "tmp")) == 1
    os.kill(launcher.pid if victim == "launcher" else int(supervisor), signal.SIGKILL)
    finish(launcher, -9 if victim == "launcher" else 1)
    until(lambda: not alive(pid) and not os.listdir(tmp_path / "tmp"))


def test_a_nested_job_gets_neither_variable(tmp_path):
    program = """
        import pynccl_lite as pl

        def seen(comm=None):
            return [name for name in os.environ if "RESPAWN" in name]

        if sys.argv[1:]:
            print(seen())
        elif __name__ == "__main__":
            life or sys.exit(1)
            print(len(seen()), *pl.spawn(seen, 1, device="cpu"))
            subprocess.run([sys.executable, "-m", "pynccl_lite", "launch", __file__, "nested"])
            with pl.cluster.clean_env():
                print(seen())
    """
    done = finish(launch(tmp_path, program, 1, ranks=1))
    assert done.stdout.splitlines() == ["[rank 0] 2 []", "[rank 0] [rank 0] []", "[rank 0] []"]


def test_a_negative_count_and_another_launchers_job_are_refused(tmp_path):
    program = script(tmp_path, "")
    assert "--respawn is -1, expected 0 or more" in python(*LAUNCH, "--respawn", -1, program, status=2).stderr
    job = {"RANK": 0, "WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 1, "TORCHELASTIC_RUN_ID": "id"}
    assert "but torchrun has started the ranks" in python(*LAUNCH, "--respawn", 1, program, env=job, status=2).stderr


def test_addresses_come_in_the_order_of_the_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv(respawn.FOLDER_VARIABLE, str(tmp_path))
    for rank, address in ((10, "old"), (2, "two"), (10, "ten")):
        respawn.publish(rank, address)
    assert respawn.addresses() == ["two", "ten"]
