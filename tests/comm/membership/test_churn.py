"""Random kills, stops and joins. tests/stress has a long run."""

import multiprocessing.connection
import os
import random
import threading
import time

import psutil

import pynccl_lite as pl

from ...crew import Crew
from ...jobs import JOB_SECONDS

SIZE, TIMEOUT = 5, 1


def work(hand, address, reports):
    """Sum for ever, and keep the job at its size. Report each communicator once it has worked."""
    reported = None
    while True:
        try:
            comm = hand.comm = hand.comm or pl.join(address, timeout=JOB_SECONDS)
            comm._core.backend.set_timeout(TIMEOUT)
            if comm.failure:
                hand.comm = comm.recover(10, replace=comm.generation % 3 == 0, quorum=True)
            elif comm.world_size < SIZE:
                hand.comm = comm.grow(SIZE - comm.world_size, 10)
            else:
                address, members = comm.address, comm.all_gather_json(os.getpid())
                x = comm.all_reduce(hand.xp.arange(20_000) + os.getpid())
                comm.synchronize()
                if not (x == SIZE * hand.xp.arange(20_000) + sum(members)).all():
                    return "a wrong sum"
                if comm is not reported:
                    reports.send((comm.generation, members, address))
                    reported = comm
                time.sleep(0.01)
        except (pl.PeerLostError, pl.CollectiveTimeoutError):
            continue
        except pl.Error as error:
            if "went on without this rank" not in str(error):
                raise
            hand.comm = None


class Churn:
    """One process is never killed, so that what it leaks adds up."""

    def __init__(self, crew, seed):
        self.crew, self.random = crew, random.Random(seed)
        self.reports, self.seen = {}, {}
        self.members_by_generation = {}
        self.workers = crew.job(SIZE)
        self.elder = self.workers[2]
        self.address = self.elder.do("address")
        for worker in self.workers:
            self.put_to_work(worker)

    def put_to_work(self, worker):
        self.reports[worker], theirs = multiprocessing.Pipe(duplex=False)
        worker.begin(work, self.address, theirs)

    def wait_until_whole(self, after):
        """Until all have summed together, in a generation after that one."""
        end = time.monotonic() + 2 * JOB_SECONDS
        while True:
            generation, *others = {self.seen.get(worker, -1) for worker in self.workers}
            members = set(self.members_by_generation.get(generation, ()))
            if not others and generation > after and members == {worker.pid for worker in self.workers}:
                return generation
            assert time.monotonic() < end, f"the job hangs: {[self.seen.get(worker) for worker in self.workers]}"
            multiprocessing.connection.wait([self.reports[worker] for worker in self.workers], 0.1)
            for worker in self.workers:
                assert not worker.pipe.poll(), worker.result()
                while self.reports[worker].poll():
                    self.seen[worker], members, self.address = self.reports[worker].recv()
                    assert self.members_by_generation.setdefault(self.seen[worker], members) == members, "two sides"

    def kill_and_join(self):
        victim = self.random.choice([worker for worker in self.workers if worker is not self.elder])
        victim.kill()
        self.workers.remove(victim)
        self.workers.append(self.crew.hire())
        self.put_to_work(self.workers[-1])

    def stop(self):
        """For so short a time that it is only late, or so long that it is left out."""
        victim = self.random.choice(self.workers)
        victim.stop()
        timer = threading.Timer(
            self.random.choice([0.2, 1.5, 3.5, 6, 11]), lambda: victim in self.workers and victim.resume()
        )
        timer.start()
        return timer

    def run(self, faults):
        """Every other fault comes while the job recovers from the one before."""
        generation = self.wait_until_whole(-1)
        elder = psutil.Process(self.elder.pid)
        files, threads = elder.num_fds(), elder.num_threads()
        for _ in range(faults // 2):
            timers = []
            for fault in self.random.sample(
                [self.kill_and_join, self.random.choice([self.kill_and_join, self.stop])], 2
            ):
                timers.append(fault())
                time.sleep(self.random.choice([0, self.random.uniform(0.25, 0.45), self.random.uniform(0, 2)]))
            for timer in filter(None, timers):
                timer.join()
            generation = self.wait_until_whole(generation)
        time.sleep(1)
        assert elder.num_fds() <= files + 2 * SIZE  # it may now have two channels to each peer
        assert elder.num_threads() <= threads + 1


def churn(faults, seed):
    with Crew() as crew:
        Churn(crew, seed).run(faults)


def test_job_outlives_random_kills_stops_and_joins():
    churn(8, seed=3)
