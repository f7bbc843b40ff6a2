"""The host backend's transport: a Unix socket between each pair of ranks, and one way to use them."""

import os
import select
import socket
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from ....cluster.deadline import Deadline
from ....cluster.rendezvous.channel import close_on_fork
from ....errors import CollectiveTimeoutError, MismatchError, PeerLostError, name_ranks

_LABEL_BYTES = 96
_BUFFER_BYTES = 4 << 20  # asked for; the kernel may grant less


class Peer(NamedTuple):
    """Another rank, and the socket to it."""

    rank: int
    connection: socket.socket


class Transfer(NamedTuple):
    """Bytes to send to a peer, or room for those to receive from it. The sender's label goes before the bytes."""

    peer: Peer
    label: str  # what this end is doing; it implies the length
    peers_label: str  # what the other end must be doing
    data: memoryview


@contextmanager
def private_listener(world_size: int) -> Iterator[socket.socket]:
    """A listening socket in a folder that only this user can enter. Both are gone after the block."""
    # A socket's path may have about 100 bytes.
    parent = tempfile.gettempdir() if len(os.fsencode(tempfile.gettempdir())) < 70 else "/tmp"
    with tempfile.TemporaryDirectory(prefix="pynccl-", dir=parent) as folder, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(os.path.join(folder, "sock"))
        listener.listen(world_size)
        yield listener


def connect_peers(listener: socket.socket, paths: list[str], rank: int, deadline: Deadline) -> dict[int, Peer]:
    """Connect to the listeners of the lower ranks, and accept the higher ranks at ours."""
    peers = {}
    with ExitStack() as on_error:
        try:
            for other, path in enumerate(paths[:rank]):
                connection = on_error.enter_context(socket.socket(socket.AF_UNIX))
                connection.settimeout(deadline.left())
                connection.connect(path)
                connection.sendall(rank.to_bytes(4, "big"))
                peers[other] = Peer(other, connection)
            while len(peers) < len(paths) - 1:
                _wait_until_readable(listener, deadline)
                connection = on_error.enter_context(listener.accept()[0])
                _wait_until_readable(connection, deadline)
                other = int.from_bytes(connection.recv(4), "big")
                if rank < other < len(paths):
                    peers[other] = Peer(other, connection)
        except OSError as error:
            absent = set(range(len(paths))) - {rank, *peers}
            if isinstance(error, TimeoutError):
                problem = f"{name_ranks(absent)} did not connect within {deadline}"
                raise CollectiveTimeoutError(problem, absent) from None
            raise PeerLostError(
                f"cannot reach rank {min(absent)} ({error}). It has ended, or has another user or temporary folder.",
                [min(absent)],
            ) from None
        on_error.pop_all()
    for peer in peers.values():
        close_on_fork(peer.connection)
        peer.connection.setblocking(False)
        peer.connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
    return peers


def _wait_until_readable(connection: socket.socket, deadline: Deadline) -> None:
    poll = select.poll()
    poll.register(connection, select.POLLIN)
    while not poll.poll(1000 * deadline.poll_interval()):
        if deadline.passed:
            raise TimeoutError


def exchange(sends: Iterable[Transfer], receives: Iterable[Transfer], deadline: Deadline) -> None:
    """Send and receive all at once, in order for each peer, so that two large sends cannot block each other.

    Each direction to each peer is a task: a generator that goes as far as its socket lets it, and then yields.
    """
    tasks = [(peer, select.POLLOUT, _send(peer, own)) for peer, own in _by_peer(sends).items()]
    tasks += [(peer, select.POLLIN, _receive(peer, own)) for peer, own in _by_peer(receives).items()]
    while True:
        blocked, labels = [], []
        for peer, event, task in tasks:
            if label := next(task, None):
                blocked.append((peer, event, task))
                labels.append(label)
        if not blocked:
            return
        if deadline.passed:
            late = {peer.rank for peer, _, _ in blocked}
            raise CollectiveTimeoutError(f"{labels[0]}: {name_ranks(late)} did not take part within {deadline}", late)
        wanted: dict[int, int] = defaultdict(int)
        for peer, event, _ in blocked:
            wanted[peer.connection.fileno()] |= event
        wanted.pop(-1, None)  # closed by another thread
        poll = select.poll()
        for descriptor, events in wanted.items():
            poll.register(descriptor, events)
        poll.poll(1000 * deadline.poll_interval())
        tasks = blocked


def _by_peer(transfers: Iterable[Transfer]) -> dict[Peer, list[Transfer]]:
    by_peer = defaultdict(list)
    for transfer in transfers:
        by_peer[transfer.peer].append(transfer)
    return by_peer


# The tasks. Whenever the socket would block, they yield the label of the transfer at hand.


def _send(peer: Peer, transfers: list[Transfer]) -> Iterator[str]:
    for _, label, _, data in transfers:
        header = memoryview(label.encode().ljust(_LABEL_BYTES))
        while header or data:
            try:
                sent = peer.connection.sendmsg((header, data))
            except BlockingIOError:
                yield label
            except OSError:
                raise _lost(peer, label) from None
            else:
                data = data[max(0, sent - len(header)) :]
                header = header[sent:]


def _receive(peer: Peer, transfers: list[Transfer]) -> Iterator[str]:
    header = bytearray(_LABEL_BYTES)
    for _, label, peers_label, data in transfers:
        yield from _fill(peer, label, memoryview(header))
        theirs = header.decode(errors="replace").rstrip()
        if theirs != peers_label:
            raise MismatchError(f"this rank is in {label}, but rank {peer.rank} is in {theirs}", [peer.rank])
        yield from _fill(peer, label, data)


def _fill(peer: Peer, label: str, space: memoryview) -> Iterator[str]:
    while space:
        try:
            received = peer.connection.recv_into(space)
        except BlockingIOError:
            yield label
            continue
        except OSError:
            received = 0
        if not received:
            raise _lost(peer, label)
        space = space[received:]


def _lost(peer: Peer, label: str) -> PeerLostError:
    return PeerLostError(f"{label}: rank {peer.rank} has ended or closed its communicator", [peer.rank])
