"""The host engine's transport: a Unix socket between each pair of ranks, and one way to use them."""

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


class Link(NamedTuple):
    peer: int
    connection: socket.socket


class Message(NamedTuple):
    link: Link
    label: str  # what this end is doing; it implies the length
    counterpart: str  # what the other end must be doing
    data: memoryview


@contextmanager
def doorway(world_size: int) -> Iterator[socket.socket]:
    """A listening socket in a folder that only this user can enter, removed once the links are made."""
    # A socket's path may have about 100 bytes.
    parent = tempfile.gettempdir() if len(os.fsencode(tempfile.gettempdir())) < 70 else "/tmp"
    with tempfile.TemporaryDirectory(prefix="pynccl-", dir=parent) as folder, socket.socket(socket.AF_UNIX) as door:
        door.bind(os.path.join(folder, "door"))
        door.listen(world_size)
        yield door


def link_up(door: socket.socket, paths: list[str], rank: int, deadline: Deadline) -> dict[int, Link]:
    """Connect to the doors of lower ranks, and let the higher ranks in at ours."""
    links = {}
    with ExitStack() as opened:
        try:
            for peer, path in enumerate(paths[:rank]):
                connection = opened.enter_context(socket.socket(socket.AF_UNIX))
                connection.settimeout(deadline.left())
                connection.connect(path)
                connection.sendall(rank.to_bytes(4, "big"))
                links[peer] = Link(peer, connection)
            while len(links) < len(paths) - 1:
                while not _knocked(door, deadline.nap()):
                    if deadline.passed:
                        raise TimeoutError
                connection = opened.enter_context(door.accept()[0])
                connection.settimeout(deadline.left())
                if rank < (peer := int.from_bytes(connection.recv(4), "big")) < len(paths):
                    links[peer] = Link(peer, connection)
        except OSError as error:
            absent = set(range(len(paths))) - {rank, *links}
            if isinstance(error, TimeoutError):
                raise CollectiveTimeoutError(
                    f"{name_ranks(absent)} did not connect within {deadline}", absent
                ) from None
            raise PeerLostError(
                f"cannot reach rank {min(absent)} ({error}). It has ended, or has another user or temporary folder.",
                [min(absent)],
            ) from None
        opened.pop_all()
    for link in links.values():
        close_on_fork(link.connection)
        link.connection.setblocking(False)
        link.connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
    return links


def _knocked(door: socket.socket, seconds: float) -> bool:
    poll = select.poll()
    poll.register(door, select.POLLIN)
    return bool(poll.poll(1000 * seconds))


def exchange(sends: Iterable[Message], receives: Iterable[Message], deadline: Deadline) -> None:
    """Send and receive all at once, in order on each link, so that two large sends cannot block each other."""
    tasks = []
    for messages, worker, event in ((sends, _send, select.POLLOUT), (receives, _receive, select.POLLIN)):
        by_link = defaultdict(list)
        for message in messages:
            by_link[message.link].append(message)
        tasks += [(link, event, worker(link, queue)) for link, queue in by_link.items()]
    while True:
        blocked = [(link, event, label, task) for link, event, task in tasks if (label := next(task, None))]
        if not blocked:
            return
        if deadline.passed:
            late = {link.peer for link, *_ in blocked}
            raise CollectiveTimeoutError(
                f"{blocked[0][2]}: {name_ranks(late)} did not take part within {deadline}", late
            )
        wanted: dict[int, int] = defaultdict(int)
        for link, event, *_ in blocked:
            wanted[link.connection.fileno()] |= event
        wanted.pop(-1, None)  # closed by another thread
        poll = select.poll()
        for connection, events in wanted.items():
            poll.register(connection, events)
        poll.poll(1000 * deadline.nap())
        tasks = [(link, event, task) for link, event, _, task in blocked]


# These two yield the label of the message at hand whenever the socket would block.


def _send(link: Link, messages: list[Message]) -> Iterator[str]:
    for _, label, _, data in messages:
        header = memoryview(label.encode().ljust(_LABEL_BYTES))
        while header or data:
            try:
                sent = link.connection.sendmsg((header, data))
            except BlockingIOError:
                yield label
            except OSError:
                raise _lost(link, label) from None
            else:
                header, data = header[sent:], data[max(0, sent - len(header)) :]


def _receive(link: Link, messages: list[Message]) -> Iterator[str]:
    header = bytearray(_LABEL_BYTES)
    for _, label, counterpart, data in messages:
        yield from _fill(link, label, memoryview(header))
        if (theirs := header.decode(errors="replace").rstrip()) != counterpart:
            raise MismatchError(f"this rank is in {label}, but rank {link.peer} is in {theirs}", [link.peer])
        yield from _fill(link, label, data)


def _fill(link: Link, label: str, space: memoryview) -> Iterator[str]:
    while space:
        try:
            received = link.connection.recv_into(space)
        except BlockingIOError:
            yield label
            continue
        except OSError:
            received = 0
        if not received:
            raise _lost(link, label)
        space = space[received:]


def _lost(link: Link, label: str) -> PeerLostError:
    return PeerLostError(f"{label}: rank {link.peer} has ended or closed its communicator", [link.peer])
