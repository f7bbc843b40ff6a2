"""Processes that a test gives one order at a time, and kills or stops in between; and a network that it can cut."""

import multiprocessing
import os
import select
import signal
import socket
import threading
from contextlib import suppress

import pynccl_lite as pl
from pynccl_lite import cuda
from pynccl_lite.cluster.sharing import shared_gpu_variables

from .jobs import JOB_SECONDS, patient, patient_start
from .programs import free_port

TOKEN = "a token for tests"


class Hand:
    """A worker's own side. Its methods are the orders, and so is any function that takes it first."""

    def __init__(self, device):
        self.device = device
        self.xp = __import__("numpy" if device == "cpu" else "cupy")
        self.comm = None

    def connect(self, address, rank, size, **options):
        if self.device == "cuda" and cuda.device_count() < 8:
            os.environ.update(shared_gpu_variables(True, rank))
        with patient_start():
            self.comm = pl.connect(address, rank, size, device=self.device, **options)
        return self.check()

    def join(self, address, **options):
        self.comm = pl.join(address, **{"timeout": JOB_SECONDS} | options)
        return self.check()

    def recover(self, *arguments, **options):
        self.comm = self.comm.recover(*arguments or [JOB_SECONDS], **options)
        return self.check()

    def grow(self, *arguments):
        self.comm = self.comm.grow(*arguments)
        return self.check()

    def check(self):
        """The generation, the previous ranks, and each rank's process id, by a sum."""
        comm = self.comm
        x = self.xp.zeros(comm.world_size, "int64")
        x[comm.rank] = os.getpid()
        with patient(comm):
            comm.all_reduce(x)
            comm.barrier()
        return comm.generation, comm.previous_ranks, x.tolist()

    def address(self):
        return self.comm.address


def _obey(device, variables, pipe):
    os.environ.update(variables)
    hand = Hand(device)
    while True:
        order, arguments, options = pipe.recv()
        try:
            pipe.send((getattr(Hand, order) if isinstance(order, str) else order)(hand, *arguments, **options))
        except Exception as error:
            pipe.send(error)


class Worker:
    def __init__(self, device, variables):
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_obey, args=(device, variables, theirs))
        self.process.start()
        theirs.close()
        self.pid = self.process.pid

    def begin(self, order, *arguments, **options):
        self.pipe.send((order, arguments, options))
        return self

    def result(self):
        """What the order returned or raised."""
        assert self.pipe.poll(JOB_SECONDS), f"process {self.pid} hangs"
        return self.pipe.recv()

    def do(self, order, *arguments, **options):
        return self.begin(order, *arguments, **options).result()

    def kill(self):
        self.process.kill()
        self.process.join()

    def stop(self):
        os.kill(self.pid, signal.SIGSTOP)
        os.waitid(os.P_PID, self.pid, os.WSTOPPED)  # until all its threads have

    def resume(self):
        os.kill(self.pid, signal.SIGCONT)


class Crew:
    """Starts workers, and ends them all with its block."""

    def __init__(self, device="cpu", token=TOKEN):
        self.device, self.token, self.workers = device, token, []

    def hire(self, **variables):
        self.workers.append(Worker(self.device, {"PYNCCL_LITE_TOKEN": self.token} | variables))
        return self.workers[-1]

    def job(self, size, through=(), **options):
        """Workers that have connected. `through` has a Proxy for each rank that is to reach rank 0 by one."""
        port = free_port()
        ranks = [self.hire() for _ in range(size)]
        for rank, worker in enumerate(ranks):
            address = f"127.0.0.1:{through[rank].lead_to(port) if rank in through else port}"
            worker.begin("connect", address, rank, size, **{"timeout": JOB_SECONDS} | options)
        assert results(ranks) == [(0, list(range(size)), pids(ranks))] * size
        return ranks

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for worker in self.workers:
            worker.kill()


def pids(workers):
    return [worker.pid for worker in workers]


def results(workers):
    return [worker.result() for worker in workers]


def all_do(workers, order, *arguments, **options):
    return results([worker.begin(order, *arguments, **options) for worker in workers])


class Proxy:
    """Passes one connection on, over loopback. Once `cut`, it drops all bytes and closes nothing, until `close`."""

    def __init__(self):
        self.cut = False
        self.delay = 0  # of the first bytes from the first client
        self.sockets = [socket.create_server(("127.0.0.1", 0))]
        self.closed = threading.Event()

    def lead_to(self, port):
        threading.Thread(target=self._serve, args=(port,), daemon=True).start()
        return self.sockets[0].getsockname()[1]

    def _serve(self, port):
        listener, other_end = self.sockets[0], {}
        while not self.closed.is_set():
            for ready in select.select([listener, *other_end], [], [], 0.05)[0]:
                if ready is listener:
                    near = listener.accept()[0]
                    try:
                        far = socket.create_connection(("127.0.0.1", port))
                    except OSError:
                        near.close()
                        continue
                    self.sockets += near, far
                    other_end |= {near: far, far: near}
                elif ready in other_end:
                    self._pass_on(ready, other_end)
        for each in self.sockets:
            each.close()

    def _pass_on(self, source, other_end):
        data = b""
        with suppress(OSError):
            data = source.recv(1 << 16)
            if self.delay and source is self.sockets[1]:
                self.closed.wait(self.delay)
                self.delay = 0
            if data and not self.cut:
                other_end[source].sendall(data)
        if not data:
            target = other_end.pop(source)
            with suppress(OSError):
                if not self.cut:
                    target.shutdown(socket.SHUT_WR)

    def close(self):
        self.closed.set()
