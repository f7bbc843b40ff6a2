import json
import os
import signal
import sys
import time

import psutil
import pytest

from ...jobs import ON_EACH_DEVICE, until
from ...programs import finish, python, script, start, torchrun

LAUNCH = "-m", "pynccl_lite", "launch"
SUM = """
    import sys, pynccl_lite as pl
    for _ in range(2):
        with pl.init() as comm:
            total = pl.reduce_metrics(comm.rank + 1, comm, "sum")
    print(pl.cluster.detect().launcher, comm.device, total, sys.argv[1:])
"""
# Each rank has a child that has left its session and its parent, and nothing heeds SIGTERM.
IGNORES_SIGTERM = """
    import os, signal, sys, time
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)
    if os.fork() == 0:
        os.setsid()
        if os.fork():
            os._exit(0)
    open(f"{sys.argv[1]}/{os.getpid()}.pid", "w").close()
    while not os.path.exists(f"{sys.argv[1]}/fail") or os.environ["RANK"] == "0" or os.getsid(0) != os.getppid():
        time.sleep(0.02)
    sys.exit(3)
"""


def alive(pid):
    try:
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@ON_EACH_DEVICE
def test_ranks_meet_and_their_lines_are_labelled(tmp_path, device):
    where = ["--device", "cpu"] if device == "cpu" else ["--share-gpu"]
    done = python(*LAUNCH, "--ranks", 3, *where, script(tmp_path, SUM), "--ranks", "a b", "-h")
    name = "cpu" if device == "cpu" else "cuda:0"
    expected = [f"[rank {rank}] pynccl-lite {name} 6.0 ['--ranks', 'a b', '-h']" for rank in range(3)]
    assert sorted(done.stdout.splitlines()) == expected


def test_a_script_may_hold_torchs_port_as_well(tmp_path):
    program = """
        import os, socket, pynccl_lite as pl
        if os.environ["RANK"] == "0":
            store = socket.create_server((os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])))
        print(pl.init().world_size)
    """
    assert python(*LAUNCH, "--ranks", 2, "--device", "cpu", script(tmp_path, program)).stdout.count("] 2\n") == 2


def test_under_another_launcher_it_joins_that_job(tmp_path):
    command = "--no-python", sys.executable, *LAUNCH, "--device", "cpu", script(tmp_path, SUM)
    assert sorted(torchrun(2, *command).stdout.splitlines()) == [f"[rank {r}] torchrun cpu 3.0 []" for r in range(2)]


def test_many_launches_at_once(tmp_path):
    program = script(tmp_path, SUM)
    jobs = [start(*LAUNCH, "--ranks", 2, "--device", "cpu", program, job) for job in range(4)]
    assert [finish(each).stdout.count(f"3.0 ['{job}']") for job, each in enumerate(jobs)] == [2] * 4


def test_output_arrives_whole_whatever_it_is(tmp_path):
    program = """
        import os, sys, time
        rank = os.environ["RANK"]
        for index in range(2000):
            print(rank * 50, index)
        os.write(2, b"\\xff 1%\\r 2%")
        time.sleep(0.5 * int(rank))  # so that rank 1's unfinished line is forwarded while it runs
        print("read", repr(sys.stdin.read()), end="")
    """
    (tmp_path / "input").write_text("typed")
    with open(tmp_path / "input") as typed:
        process = start(
            *LAUNCH, "--ranks", 2, "--device", "cpu", script(tmp_path, program), stdin=typed, errors="replace"
        )
    done = finish(process)
    for rank, read in enumerate(("typed", "")):
        own = [line[9:] for line in done.stdout.splitlines() if line.startswith(f"[rank {rank}] ")]
        assert own == [f"{str(rank) * 50} {index}" for index in range(2000)] + [f"read '{read}'"]
        assert f"[rank {rank}] \ufffd 1%\n" in done.stderr and f"[rank {rank}]  2%\n" in done.stderr


@pytest.mark.parametrize(
    ("fault", "status", "error_text", "how"),
    [
        ("1 / 0", 1, "ZeroDivisionError: division by zero", "exited with status 1"),
        ("print('no data', file=sys.stderr) or sys.exit(7)", 7, "no data", "exited with status 7"),
        (
            "atexit.register(time.sleep, 99), comm.abort(), {}['key']",
            1,
            "KeyError",
            "raised an exception, and was ended before it had exited",
        ),
        ("ctypes.string_at(0)", 139, "Fatal Python error", "was killed by SIGSEGV (signal 11)"),
    ],
)
def test_the_first_failure_is_shown_even_if_its_victims_exit_first(tmp_path, fault, status, error_text, how):
    program = f"""
        import atexit, ctypes, resource, sys, time, pynccl_lite as pl
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        atexit.register(lambda: comm.rank == 1 and time.sleep(1))
        comm = pl.init()
        if comm.rank == 1:
            {fault}
        comm.barrier()
    """
    flags = "--ranks", 3, "--device", "cpu", "--json", tmp_path / "out.json"
    done = python(*LAUNCH, *flags, script(tmp_path, program), status=status)
    *quoted, last = done.stderr.rpartition("\n\n")[2].splitlines()
    assert last == f"pynccl-lite launch: rank 1 {how}"
    assert all(line.startswith("[rank 1] ") for line in quoted)
    assert error_text in done.stderr.partition("\n\n")[2]
    report = json.loads((tmp_path / "out.json").read_text())
    assert (report["status"], report["failed_rank"]) == (status, 1)


@pytest.mark.parametrize(
    ("number", "status"), [(None, 3), (signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)]
)
def test_nothing_survives(tmp_path, number, status):
    bystander = start("-c", "import time; time.sleep(60)")
    launcher = start(
        *LAUNCH, "--ranks", 2, "--device", "cpu", "--grace", 0.3, script(tmp_path, IGNORES_SIGTERM), tmp_path
    )
    try:
        until(lambda: len(list(tmp_path.glob("*.pid"))) == 4, 30)
        if number:
            launcher.send_signal(number)
        else:
            (tmp_path / "fail").touch()
        finish(launcher, status)
        assert [path.stem for path in tmp_path.glob("*.pid") if alive(path.stem)] == []
        assert bystander.poll() is None
    finally:
        for process in (bystander, launcher):
            process.kill()
            process.communicate()


def test_nothing_survives_the_supervisor_either(tmp_path):
    launcher = start(*LAUNCH, "--device", "cpu", script(tmp_path, IGNORES_SIGTERM), tmp_path)
    until(lambda: len(list(tmp_path.glob("*.pid"))) == 2, 30)
    (supervisor,) = psutil.Process(launcher.pid).children()
    supervisor.kill()
    assert "their supervisor ended with status -9" in finish(launcher, 1).stderr
    until(lambda: not any(alive(path.stem) for path in tmp_path.glob("*.pid")))


def test_a_closed_or_full_stdout_and_a_folder_that_shadows_a_module(tmp_path):
    (tmp_path / "src").mkdir()
    (tmp_path / "select.py").write_text("raise ImportError")
    program = script(tmp_path / "src", "print('result')")
    launch = (
        f"{sys.executable} -c 'import sys; del sys.path[0]; import pynccl_lite.cli as c; c.main()' launch {program}"
    )
    for redirection, status, text in (("", 0, "result"), (">&-", 0, ""), (">/dev/full", 1, "output is lost")):
        shell = f"import os; os.execlp('sh', 'sh', '-c', {f'{launch} {redirection}'!r})"
        done = python("-c", shell, cwd=tmp_path, env={"CUDA_VISIBLE_DEVICES": ""}, status=status)
        assert text in done.stdout + done.stderr


def test_what_a_finished_job_leaves_running_is_ended(tmp_path):
    program = "import subprocess; print(subprocess.Popen(['sleep', '100'], start_new_session=True).pid)"
    assert not alive(python(*LAUNCH, "--device", "cpu", script(tmp_path, program)).stdout.split()[-1])


@pytest.mark.parametrize("number", [signal.SIGUSR2, signal.SIGTERM])
def test_a_signal_is_forwarded_and_leaves_time_to_save(tmp_path, number):
    program = """
        import os, signal, sys, time
        def save(number, _):
            time.sleep(0.5 * int(os.environ["RANK"]))
            print("saved on", number)
            sys.exit()
        signal.signal(signal.SIGUSR2, save)
        signal.signal(signal.SIGTERM, save)
        print("ready")
        time.sleep(60)
    """
    launcher = start(*LAUNCH, "--ranks", 2, "--device", "cpu", script(tmp_path, program))
    assert all("ready" in launcher.stdout.readline() for _ in range(2))
    began = time.monotonic()
    launcher.send_signal(number)
    assert finish(launcher).stdout == f"[rank 0] saved on {number:d}\n[rank 1] saved on {number:d}\n"
    assert time.monotonic() - began < 10


def test_a_dry_run_starts_nothing_and_a_real_one_has_those_variables(tmp_path):
    program = script(tmp_path, "import os; print(*(os.environ[name] for name in ('NCCL_ALGO', 'NCCL_DEBUG')))")
    flags = "--ranks", 2, "--device", "cpu", "--preset", "safe", "--preset", "debug"
    lines = python(*LAUNCH, "--dry-run", *flags, program, env={"NCCL_DEBUG": "WARN"}).stdout.splitlines()
    assert lines[1].startswith("[rank 1] RANK=1 LOCAL_RANK=1 WORLD_SIZE=2") and lines[1].endswith(str(program))
    assert "NCCL_ALGO=Ring" in lines[0] and "NCCL_DEBUG=" not in lines[0] and lines[2].startswith("# NCCL_")
    assert python(*LAUNCH, *flags, program, env={"NCCL_DEBUG": "WARN"}).stdout.count("Ring WARN") == 2


def test_what_cannot_work_is_refused_before_any_rank_starts(tmp_path, fake_libraries):
    program = script(tmp_path, f"open({str(tmp_path / 'ran')!r}, 'w')")
    two_gpus = {"LD_LIBRARY_PATH": fake_libraries, "FAKE_LOG": os.devnull, "CUDA_VISIBLE_DEVICES": "GPU-a,GPU-b"}
    for arguments, message in (
        (["--ranks", 3, program], "--ranks is 3, but this machine shows 2 GPU(s)"),
        ([tmp_path / "missing.py"], "missing.py' does not exist"),
        (["--preset", "quick", program], "preset is 'quick'"),
        (["--json", tmp_path / "no" / "x.json", program], "cannot write"),
    ):
        assert message in python(*LAUNCH, *arguments, env=two_gpus, status=2).stderr
    shared = python(*LAUNCH, "--ranks", 3, "--share-gpu", "--dry-run", program, env=two_gpus).stdout
    assert shared.count("CUDA_VISIBLE_DEVICES=GPU-a ") == 3 and not (tmp_path / "ran").exists()
