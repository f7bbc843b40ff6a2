"""Where the ranks of a launched job meet.

torchrun's agent already holds MASTER_PORT, so there rank 0 takes a free port and leaves its address in the
agent's store. That is the package's only use of torch.distributed.
"""

import itertools
import os
import socket
import time
from datetime import timedelta

from ..errors import CollectiveTimeoutError, Error
from .address import LOOPBACK, Address, listen, parse_address
from .deadline import Deadline
from .job import Job

Venue = socket.socket | Address  # the listening socket on rank 0, its address elsewhere

_meetings = itertools.count()


def venue_at(address: Address, rank: int) -> Venue:
    return address if rank else listen(address)


def venue_of(job: Job, deadline: Deadline) -> Venue:
    host = LOOPBACK if job.one_machine and job.master_addr != "::1" else job.master_addr
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return venue_at(Address(host, job.master_port), job.rank)
    from torch.distributed import DistError, TCPStore  # type: ignore[attr-defined]

    # Keys outlive a restart of the ranks, and a process may meet more than once.
    key = f"pynccl_lite/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_meetings)}"
    try:
        store = TCPStore(job.master_addr, job.master_port, timeout=timedelta(seconds=deadline.left()))
        if job.rank == 0:
            listener = listen(Address(host, 0))
            store.set(key, str(Address(host, listener.getsockname()[1])))
            return listener
        # Polled, because the store's own wait does not heed Ctrl-C.
        while not store.check([key]):
            if deadline.passed:
                raise CollectiveTimeoutError(f"rendezvous: rank 0 did not arrive within {deadline}", [0])
            time.sleep(0.02)
        return parse_address(store.get(key).decode())
    except DistError as error:
        agent = Address(job.master_addr, job.master_port)
        raise Error(f"rendezvous: torchrun's agent at {agent} does not answer: {error}") from None
