"""The ranks of one communicator, and whether some of them may go on without the rest."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from ...errors import PeerLostError, name_ranks


class View(NamedTuple):
    """One communicator's ranks. A process is known by the address of its control port, which it keeps for the job."""

    name: str
    epoch: int  # greater than that of any view that its ranks knew of, whether or not that one ever started
    generation: int
    addresses: list[str]  # by rank
    previous_ranks: list[int | None]

    @classmethod
    def first(cls, name: str, addresses: list[str]) -> "View":
        return cls(name, 0, 0, addresses, list(range(len(addresses))))

    def ranks_of(self, addresses: Collection[str]) -> list[int]:
        return [rank for rank, address in enumerate(self.addresses) if address in addresses]


def contacts_among(addresses: list[str]) -> list[str]:
    """Those that a newcomer turns to: the first, which are likely to lead, and one likely to be on another machine."""
    return list(dict.fromkeys(addresses[:4] + addresses[-1:]))


def require_right_to_go_on(
    views: Iterable[View],
    leader: str,
    going_on: Collection[str],
    gone: Collection[str],
    quorum: bool,
    were_silent: Collection[str] = (),
) -> None:
    """Raise a PeerLostError unless no other side can have this right too, in every view that may have started.

    `gone` are known to have exited or closed. One that `were_silent` before may have gone on with others meanwhile, so
    it counts as absent for as long as any other is.
    """
    for view in views:
        voters = [address for address in view.addresses if address not in gone or address in were_silent]
        absent = {address for address in voters if address not in going_on}
        ranks = view.ranks_of(absent.difference(gone))
        if not ranks:
            continue
        if quorum and 2 * len(absent) + (voters[0] in absent) > len(voters):
            raise PeerLostError(
                f"recover: there is no quorum without {name_ranks(ranks)}, not known to have exited. Going on takes "
                f"more than half of the {len(voters)} ranks that count, or half with the lowest of them.",
                ranks,
            )
        if not quorum and voters[0] in absent and voters[0] != leader:
            first = view.addresses.index(voters[0])
            if voters[0] not in gone:
                raise silent_leader_error(first)
            text = f"recover: rank {first} was silent before it exited, and may have gone on with {name_ranks(ranks)}"
            raise PeerLostError(f"{text}, so this side waits until each of those calls recover() or has exited", ranks)


def silent_leader_error(rank: int) -> PeerLostError:
    return PeerLostError(
        f"recover: rank {rank} does not answer, and is not known to have exited, so recovery cannot be had: it may be "
        "going on with others. Try again once it answers or has exited, or use quorum=True on all ranks.",
        [rank],
    )
