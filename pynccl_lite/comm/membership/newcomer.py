"""A process that waits for a running job to take it in."""

import threading
from collections.abc import Sequence
from contextlib import suppress

from ... import timing
from ...cluster.address import Address, listen, own_host_towards, parse_ip_address
from ...cluster.deadline import Deadline
from ...cluster.rendezvous.framing import MALFORMED, Message, field, list_of
from ...cluster.rendezvous.router import UNKNOWN, Loss, Router
from ...errors import ArgumentError, CollectiveTimeoutError, Error, PeerLostError
from . import protocol
from .protocol import Kind
from .view import View, contacts_among


def parse_job_address(text: object) -> tuple[list[str], str]:
    """Read a communicator's `address`: some of its ranks' control ports, and the job's name."""
    with suppress(ValueError):
        ports, _, job = (text.strip() if isinstance(text, str) else "").partition("/")
        if job.isascii() and job.isalnum():
            return [str(parse_ip_address(port)) for port in ports.split(",")], job
    raise ArgumentError(f"join: address is {text!r}, expected the `address` of one of the job's communicators")


class Newcomer:
    """Keeps in touch with a job's lowest ranks, whichever those become, until the leader sends a view that has it."""

    def __init__(self, addresses: Sequence[str], job: str, token: bytes) -> None:
        self.addresses = list(addresses)  # of the job's ranks, as far as they are known
        self._epoch = -2  # of the view that those are from; below that of any rank's WELCOME
        self._about_job: Message | None = None
        self._view: View | None = None
        self._join: Message | None = None  # the fields of its JOIN, once it is ready
        self._contacts: set[str] = set()
        self._leaders: set[str] = set()  # that contacts have named
        self._gone: dict[str, Loss] = {}
        self._changed = threading.Condition()
        try:
            host = own_host_towards(parse_ip_address(addresses[0]))
        except (OSError, ValueError) as error:
            raise Error(f"join: this machine has no route to {addresses[0]}: {error}") from None
        self.router = Router(listen(Address(host, 0), "join"), token, {})
        self._subscription = self.router.subscribe(job, job, self)
        self.router.start()

    def about_job(self, deadline: Deadline) -> Message:
        """What the first rank to answer says of the job."""
        with self._changed:
            while self._about_job is None:
                self._wait(self.addresses, deadline, "no rank of the job answered")
            return self._about_job

    def view(self, rank: int | None, deadline: Deadline) -> View:
        """Offer to join, as that rank if it is free, and wait to be taken in."""
        with self._changed:
            self._join = {"rank": rank}
            self._subscription.send(self._contacts, Kind.JOIN, **self._join)
            while self._view is None:
                contacts = contacts_among([address for address in self.addresses if address not in self._gone])
                self._wait(
                    [*contacts, *self._leaders], deadline, "the job did not call grow() or recover(replace=True)"
                )
            return self._view

    def close(self) -> None:
        self._subscription.close()

    def _wait(self, contacts: list[str], deadline: Deadline, problem: str) -> None:
        if self._gone.keys() >= set(self.addresses) - {self.router.address}:
            for address, loss in self._gone.items():
                if loss is not Loss.REFUSED:
                    raise Error(f"join: the rank at {address} cannot take this process in, since {loss.value}")
            raise PeerLostError(f"join: no rank of the job is left at {', '.join(contacts_among(self.addresses))}")
        if deadline.passed:
            raise CollectiveTimeoutError(f"join: {problem} within {deadline}")
        new = set(contacts) - self._contacts - self._gone.keys()
        self._contacts.update(new)
        self._subscription.send(new, Kind.KNOCK)
        if self._join:
            self._subscription.send(new, Kind.JOIN, **self._join)
        self._changed.wait(timing.RECONNECT_PAUSE)

    # On the router's thread

    def on_message(self, peer: str, message: Message) -> None:
        with self._changed, suppress(*MALFORMED):
            match message["say"]:
                case Kind.PING:
                    self._subscription.send([peer], Kind.PONG)
                case Kind.WELCOME:
                    self._about_job, addresses = field(message["job"], dict), list_of(message["addresses"], str)
                    if (epoch := field(message["started"][0], int)) > self._epoch:
                        self._epoch, self.addresses, self._leaders = epoch, addresses, set()
                    if message["leader"] is not None:
                        self._leaders.add(field(message["leader"], str))
                case Kind.VIEW if self._view is None:
                    view = protocol.parse_view(message["view"])
                    self._view = view if self.router.address in view.addresses else None
            if message["say"] == UNKNOWN:
                self.on_lost(peer, Loss.REFUSED)
            self._changed.notify_all()

    def on_lost(self, peer: str, loss: Loss) -> None:
        with self._changed:
            self._contacts.discard(peer)
            if loss is not Loss.BROKEN:
                self._gone[peer] = loss
