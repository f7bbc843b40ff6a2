"""Running whole programs, under a timeout."""

import errno
import os
import secrets
import socket
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parent.parent


def start(*arguments, env=None, first_on_path="", **options):
    path = os.pathsep.join(filter(None, (str(first_on_path), str(ROOT), os.environ.get("PYTHONPATH"))))
    environment = {**os.environ, "PYTHONPATH": path, **{name: str(value) for name, value in (env or {}).items()}}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, *map(str, arguments)], env=environment, **pipes, **options)


def finish(process, status=0):
    try:
        out, err = process.communicate(timeout=150)
    finally:
        process.kill()
    assert process.returncode == status, f"exit status {process.returncode}\n{out}\n{err}"
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)


def python(*arguments, status=0, **options):
    return finish(start(*arguments, **options), status)


def script(folder, text):
    path = folder / "program.py"
    path.write_text(textwrap.dedent(text))
    return path


def free_port(host="127.0.0.1"):
    """Below those that the kernel hands out, one of which any rank's control port could take before it is used."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    while True:
        port = 10_000 + secrets.randbelow(6000)
        try:
            socket.create_server((host, port), family=family).close()
            return port
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise


def torchrun(ranks, *arguments, restarts=0, **options):
    where = "--master-addr=127.0.0.1", f"--master-port={free_port()}", "--local-addr=127.0.0.1"
    job = f"--nproc-per-node={ranks}", f"--max-restarts={restarts}"
    return python("-m", "torch.distributed.run", *where, *job, *arguments, **options)
