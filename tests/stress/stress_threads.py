"""Several communicators in one process, each used by a thread of its own."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import pynccl_lite as pl

from ..arrays import Arrays, everyones, total
from ..jobs import fresh
from ..programs import free_port

THREADS, WIDTH, SECONDS = 4, 257, 20


class Work:
    """All its memory is made beforehand: on a GPU, an allocation can wait for another thread's collective."""

    def __init__(self, comm, seed):
        self.comm, self.xp = comm, Arrays("torch", comm.device)
        self.rounds = 300 if comm.device == "cpu" else 30
        self.inputs = everyones(comm, (self.rounds, WIDTH), seed=seed)
        self.x = self.xp.put(self.inputs[comm.rank])
        self.sums, self.passed = (self.xp.blank((self.rounds, WIDTH)) for _ in range(2))
        self.gathered = self.xp.blank((self.rounds, comm.world_size * WIDTH))
        comm.synchronize()

    def round(self, number):
        comm, x = self.comm, self.x[number]
        with comm.change_state(enable=True, stream=comm.stream):
            comm.all_reduce(x, out=self.sums[number])
            comm.all_gather(x, out=self.gathered[number])
            with comm.group():
                comm.send(x, (comm.rank + 1) % comm.world_size)
                comm.recv(self.passed[number], (comm.rank - 1) % comm.world_size)
        comm.synchronize()

    def verify(self):
        self.xp.expect(self.sums, total(self.inputs))
        self.xp.expect(self.gathered, np.concatenate(self.inputs, axis=1))
        self.xp.expect(self.passed, self.inputs[self.comm.rank - 1])


def in_threads(function):
    with ThreadPoolExecutor(THREADS) as threads:
        list(threads.map(function, range(THREADS)))


@pytest.mark.sizes(2)
@pytest.mark.parametrize("order", ["in_turn", "at_once"])
def test_each_thread_has_a_communicator(comm, order):
    """NCCL promises only the first order. The second works while a GPU has room for all the kernels together."""
    works = [Work(fresh(comm, timeout=SECONDS), seed) for seed in range(THREADS)]
    for work in works:
        work.round(0)  # NCCL connects, and loads its kernels, at first use
    turns = [threading.Semaphore(number == 0) for number in range(THREADS)]

    def run(number):
        if comm.device != "cpu":
            torch.cuda.set_device(comm.device)
        for each in range(1, works[number].rounds):
            assert order == "at_once" or turns[number].acquire(timeout=SECONDS)
            works[number].round(each)
            turns[(number + 1) % THREADS].release()

    in_threads(run)
    for work in works:
        work.verify()
        work.comm.close()


@pytest.mark.host
@pytest.mark.sizes(3)
def test_threads_also_open_and_close_theirs_at_once(comm):
    ports = set()
    while len(ports) < THREADS:
        ports.add(free_port())
    ports = comm.broadcast_json(sorted(ports))

    def run(number):
        for _ in range(5):
            with pl.connect(f"127.0.0.1:{ports[number]}", comm.rank, 3, device="cpu", timeout=SECONDS) as own:
                work = Work(own, number)
                for each in range(work.rounds):
                    work.round(each)
            work.verify()

    in_threads(run)
