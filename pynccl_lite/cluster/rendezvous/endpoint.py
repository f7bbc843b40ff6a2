"""Where the ranks of a launched job meet.

torchrun's agent already holds MASTER_PORT, so there rank 0 takes a free port and leaves its address in the
agent's store. That is the package's only use of torch.distributed.
"""

import itertools
import os
import socket
import time
from datetime import timedelta

from ...errors import CollectiveTimeoutError, Error
from ..address import LOOPBACK, Address, listen, parse_address
from ..deadline import Deadline
from ..job import Job
from .handshake import is_open

Endpoint = socket.socket | Address  # the listening socket on rank 0, its address elsewhere

_meetings = itertools.count()


def endpoint_at(address: Address, rank: int) -> Endpoint:
    return address if rank else listen(address)


def endpoint_of(job: Job, deadline: Deadline) -> Endpoint:
    host = LOOPBACK if job.one_machine and job.master_addr != "::1" else job.master_addr
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return endpoint_at(Address(host, job.master_port), job.rank)
    from torch.distributed import DistError, TCPStore  # type: ignore[attr-defined]

    key = f"pynccl_lite/{next(_meetings)}"  # a process may meet more than once
    try:
        store = TCPStore(job.master_addr, job.master_port, timeout=timedelta(seconds=deadline.left()))
        if job.rank == 0:
            listener = listen(Address(host, 0))
            store.set(key, str(Address(host, listener.getsockname()[1])))
            return listener
        # Polled, because the store's own wait does not heed Ctrl-C. The key may be from before a restart, and the
        # count of restarts cannot tell: an agent that restarts only to follow another does not count that.
        while not (store.check([key]) and is_open(address := parse_address(store.get(key).decode()))):
            if deadline.passed:
                raise CollectiveTimeoutError(f"rendezvous: rank 0 did not arrive within {deadline}", [0])
            time.sleep(0.02)
        return address
    except DistError as error:
        agent = Address(job.master_addr, job.master_port)
        raise Error(f"rendezvous: torchrun's agent at {agent} does not answer: {error}") from None
