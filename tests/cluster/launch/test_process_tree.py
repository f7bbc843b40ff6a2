import os
import signal
import subprocess
from unittest import mock

import psutil
import pytest

from pynccl_lite.cluster.launch import process_tree, termination

from ...programs import python, script


def test_descendants_include_grandchildren_zombies_and_adopted_orphans(tmp_path):
    program = """
        import os, signal, subprocess
        from pynccl_lite.cluster.launch import process_tree

        def shell(command):
            process = subprocess.Popen(["sh", "-c", command], stdout=subprocess.PIPE)
            return process, int(process.stdout.readline())

        process_tree.adopt_orphans()
        child, grandchild = shell("sleep 60 & echo $!; wait")
        zombie, orphan = shell("sleep 60 & echo $!")
        os.waitid(os.P_PID, zombie.pid, os.WEXITED | os.WNOWAIT)
        try:
            assert sorted(process_tree.descendants()) == sorted([child.pid, grandchild, zombie.pid, orphan])
        finally:
            for pid in (grandchild, orphan):
                os.kill(pid, signal.SIGKILL)
    """
    python(script(tmp_path, program))


def test_process_that_cannot_be_read_hides_no_descendant(monkeypatch):
    real_ppid = psutil.Process.ppid

    def ppid(process):
        if process.pid == os.getppid():
            raise psutil.AccessDenied(process.pid)
        return real_ppid(process)

    monkeypatch.setattr(psutil.Process, "ppid", ppid)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        assert child.pid in process_tree.descendants()


def test_ctrl_c_between_sigterm_and_sigkill_kills_at_once():
    sent = []
    any_left = mock.Mock(side_effect=[True, KeyboardInterrupt, True, False])
    pytest.raises(KeyboardInterrupt, termination.terminate_then_kill, sent.append, any_left, 600)
    assert sent == [signal.SIGTERM, signal.SIGKILL]


def test_a_rank_does_not_import_psutil():
    program = "import sys, pynccl_lite as pl; pl.init(device='cpu').close(); print('psutil' in sys.modules)"
    assert python("-c", program).stdout == "False\n"
