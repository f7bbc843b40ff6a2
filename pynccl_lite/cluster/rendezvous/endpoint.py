"""Where rank 0 listens for a rendezvous.

torchrun's agent already holds MASTER_PORT, so there rank 0 takes a free port and leaves its address in the
agent's store. Outside `compat/`, this is the only file that imports torch.distributed.
"""

import itertools
import os
import socket
import time
from contextlib import suppress
from datetime import timedelta

from ...errors import CollectiveTimeoutError, Error
from ..address import LOOPBACK, Address, listen, own_host_towards, parse_address
from ..deadline import Deadline
from ..job import Job, stale_rank_hint
from . import framing
from .client import is_open

Endpoint = socket.socket | Address  # the listening socket on rank 0, and its address on the others

_rendezvous_numbers = itertools.count()  # a process may take part in more than one


def endpoint_at(address: Address, rank: int) -> Endpoint:
    return listen(address) if rank == 0 else address


def lone_endpoint(address: Address) -> Address | None:
    """For a job of one rank. With a token, newcomers can reach it at that host, if that is one of this machine's."""
    if framing.job_token():
        with suppress(OSError, UnicodeError):
            return Address(own_host_towards(address), 0)
    return None


def endpoint_of(job: Job, deadline: Deadline) -> Endpoint | None:
    """That of a launched job. On one machine it is on loopback, whatever MASTER_ADDR says."""
    if job.world_size == 1:
        return None
    host = LOOPBACK if job.one_machine and job.master_addr != "::1" else job.master_addr
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        return _through_torchruns_store(job, host, deadline)
    try:
        return endpoint_at(Address(host, job.master_port), job.rank)
    except Error as error:
        if hint := stale_rank_hint():
            raise Error(f"{error}. {hint}") from None
        raise


def _through_torchruns_store(job: Job, host: str, deadline: Deadline) -> Endpoint:
    from torch.distributed import DistError, TCPStore  # type: ignore[attr-defined]

    key = f"pynccl_lite/{next(_rendezvous_numbers)}"
    try:
        store = TCPStore(job.master_addr, job.master_port, timeout=timedelta(seconds=deadline.left()))
        if job.rank == 0:
            listener = listen(Address(host, 0))
            store.set(key, str(Address(host, listener.getsockname()[1])))
            return listener
        # Polled, because the store's own wait does not heed Ctrl-C.
        problem = f"did not arrive within {deadline}"
        while True:
            if store.check([key]):
                published = parse_address(store.get(key).decode())
                address = Address(host, published.port)  # this machine may know rank 0's by another name
                # The key may be from before a restart, and the count of restarts cannot tell: an agent that
                # restarts only to follow another does not count that.
                if is_open(address):
                    return address
                if address != published:
                    problem = f"listens on {published}, and does not answer at {address} within {deadline}"
            if deadline.passed:
                raise CollectiveTimeoutError(f"rendezvous: rank 0 {problem}", [0])
            time.sleep(0.02)
    except DistError as error:
        agent = Address(job.master_addr, job.master_port)
        raise Error(f"rendezvous: torchrun's agent at {agent} does not answer: {error}") from None
