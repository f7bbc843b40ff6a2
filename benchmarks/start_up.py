"""How long importing takes, and how long 1,024 ranks take to meet.

python benchmarks/start_up.py
"""

import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from pynccl_lite.cluster.address import LOOPBACK, Address, listen
from pynccl_lite.cluster.deadline import Deadline
from pynccl_lite.cluster.rendezvous import handshake


def import_milliseconds(statement):
    program = f"import time; start = time.perf_counter(); {statement}; print(time.perf_counter() - start)"
    return 1e3 * statistics.median(float(subprocess.check_output([sys.executable, "-c", program])) for _ in range(15))


def rendezvous_seconds(ranks):
    """Each rank is a thread, with a real connection."""
    listener, deadline = listen(Address(LOOPBACK, 0)), Deadline(60)
    address, info, start = Address(*listener.getsockname()), {"gpu": "0" * 32}, time.perf_counter()

    def meet(rank):
        endpoint = address if rank else listener
        handshake.rendezvous(endpoint, rank, ranks, info, lambda _: {"id": "0" * 256}, b"", deadline).close()

    with ThreadPoolExecutor(ranks) as threads:
        list(threads.map(meet, range(ranks)))
    return time.perf_counter() - start


if __name__ == "__main__":
    for statement in ("import pynccl_lite", "from pynccl_lite import init"):
        print(f"{statement}: {import_milliseconds(statement):.1f} ms (median of 15 new processes)")
    print(f"1,024 simulated ranks meet in {rendezvous_seconds(1024):.2f} s")
