"""How soon the coordinator names the rank at fault, by size of job. It needs no GPU.

    python benchmarks/control_plane.py [--ranks 64 1024 16384] [--faults late stopped ...] [--idle]

Rank 0 is real, and runs Python without a pause unless --idle is given. One other process plays all other ranks, each
with a TCP connection over loopback and the digests of a full flight recorder. It works out their answers beforehand,
since real ranks would do that side by side. The time runs from the fault's detection until the last rank has heard.
"""

import argparse
import functools
import json
import multiprocessing
import resource
import selectors
import socket
import threading
import time

from pynccl_lite.cluster import open_files
from pynccl_lite.cluster.rendezvous import framing
from pynccl_lite.cluster.rendezvous.router import Router
from pynccl_lite.comm.fault import digests, protocol
from pynccl_lite.comm.fault.activity import Activity
from pynccl_lite.comm.fault.announce import Identity
from pynccl_lite.comm.fault.control_client import ControlClient
from pynccl_lite.comm.fault.flight_recorder import CAPACITY, IDLE, WAITING, FlightRecorder, OpInfo
from pynccl_lite.comm.fault.protocol import Kind
from pynccl_lite.comm.lifecycle import Lifecycle

FAULTS = "killed", "late", "different", "stopped"
NAME, CALLS = "benchmark", CAPACITY + 345


def recorder_with(calls, last_count=None):
    recorder = FlightRecorder()
    for turn in range(calls):
        count = last_count if last_count and turn == calls - 1 else 1 + turn % 50
        recorder.write(OpInfo("all_reduce", count, "float32", 4 * count, "sum"))
    return recorder


class SimulatedRecord:
    """What all ranks with one flight recorder answer."""

    def __init__(self, recorder, activity, world_size):
        self.report = recorder.snapshot(activity)
        self.summary = message(Kind.REPORT, report=digests.summary(self.report, 0, world_size))

    @functools.cache  # noqa: B019
    def calls(self, pages):
        return message(Kind.CALLS, calls=digests.calls_on(self.report, pages))


def message(kind, **fields):
    coordinator, client = protocol.topics(NAME)
    return framing.pack({"to": coordinator, "from": client, "say": kind, **fields})


def play_ranks(port, world_size, fault, culprit, pipe):
    """All but the culprit time out at once, as real ranks do. Sends the seconds, and the ranks that were named."""
    open_files.reserve(world_size, "the simulated ranks")
    healthy = SimulatedRecord(recorder_with(CALLS), WAITING, world_size)
    odd = {"late": (recorder_with(CALLS - 1), IDLE), "different": (recorder_with(CALLS, 999), WAITING)}
    records = {culprit: SimulatedRecord(*odd[fault], world_size)} if fault in odd else {}
    connections = {rank: socket.create_connection(("127.0.0.1", port)) for rank in range(1, world_size)}
    selector = selectors.DefaultSelector()
    failures = {}
    for rank, connection in connections.items():
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if rank != culprit or fault in odd:
            selector.register(connection, selectors.EVENT_READ, (rank, bytearray()))
        if rank != culprit:
            failure = [rank, "CollectiveTimeoutError", "all_reduce did not finish", []]
            failures[rank] = healthy.summary + message(Kind.FAILURE, failure=failure)
    pipe.recv()
    began, named = time.monotonic(), set()
    if fault == "killed":
        connections[culprit].close()
    else:
        for rank, data in failures.items():
            connections[rank].sendall(data)
    while selector.get_map():
        for key, _ in selector.select():
            rank, data = key.data
            data += key.fileobj.recv(1 << 16)
            while len(data) >= (end := 36 + int.from_bytes(data[:4], "big")):
                heard = json.loads(data[36:end])
                del data[:end]
                if heard["say"] == Kind.REQUEST_REPORT and rank == culprit:
                    key.fileobj.sendall(records[rank].summary)
                elif heard["say"] == Kind.REQUEST_CALLS:
                    key.fileobj.sendall(records.get(rank, healthy).calls(tuple(heard["pages"])))
                elif heard["say"] == Kind.DIAGNOSIS:
                    named.add(tuple(heard["verdict"][2]))
                    selector.unregister(key.fileobj)
    pipe.send((time.monotonic() - began, named))


def be_rank_0(world_size, fault, busy, results):
    open_files.reserve(world_size, "rank 0")
    culprit = 2 * world_size // 3
    ours, theirs = multiprocessing.Pipe()
    with socket.create_server(("127.0.0.1", 0), backlog=4096) as listener:
        arguments = listener.getsockname()[1], world_size, fault, culprit, theirs
        player = multiprocessing.Process(target=play_ranks, args=arguments)
        player.start()
        connections = [listener.accept() for _ in range(1, world_size)]
    by_address = {f"127.0.0.1:{port}": connection for connection, (_, port) in connections}
    router = Router(socket.create_server(("127.0.0.1", 0)), b"key", by_address)
    lifecycle, activity, heard = Lifecycle(), Activity(), threading.Event()
    lifecycle.start()
    identity, addresses = Identity(NAME, 0, world_size), [router.address, *by_address]
    ControlClient(router, addresses, identity, lifecycle, recorder_with(CALLS), activity, lambda _: heard.set())
    router.start()
    time.sleep(0.5 + world_size / 10_000)  # for the other process to be ready
    ours.send("go")
    while busy and not heard.is_set():
        pass
    seconds, named = ours.recv()
    player.join()
    results.send((seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3, named == {(culprit,)}, named))


def measure(world_size, fault, busy=True):
    """The seconds, and rank 0's peak memory in MB. It raises unless every rank heard the culprit's name alone."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    process = context.Process(target=be_rank_0, args=(world_size, fault, busy, theirs))
    process.start()
    theirs.close()
    seconds, megabytes, is_right, named = ours.recv()
    process.join()
    if not is_right:
        raise SystemExit(f"{fault} at {world_size} ranks: the ranks named were {str(named)[:200]}")
    return seconds, megabytes


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, nargs="+", default=[64, 1024, 4096, 16384])
    parser.add_argument("--faults", nargs="+", choices=FAULTS, default=FAULTS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--idle", action="store_true", help="let rank 0's program sleep")
    arguments = parser.parse_args()
    print(f"The slowest of {arguments.rounds} rounds, in seconds.\n")
    print(f"| ranks | {' | '.join(arguments.faults)} | rank 0's MB |\n{'|--:' * (len(arguments.faults) + 2)}|")
    for size in arguments.ranks:
        runs = [
            [measure(size, fault, not arguments.idle) for _ in range(arguments.rounds)] for fault in arguments.faults
        ]
        times = " | ".join(f"{max(rounds)[0]:.2f}" for rounds in runs)
        print(f"| {size} | {times} | {max(megabytes for rounds in runs for _, megabytes in rounds):.0f} |", flush=True)


if __name__ == "__main__":
    main()
