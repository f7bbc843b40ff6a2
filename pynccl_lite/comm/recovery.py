"""From one communicator to the next, for `recover`, `grow` and `join`: the ranks agree on a view, and start it afresh.

ncclCommShrink would not do, since it fails once a rank has died in a collective.
"""

import functools
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from .. import timing
from ..cluster import clock
from ..cluster.deadline import Deadline
from ..cluster.rendezvous import framing
from ..cluster.rendezvous.framing import Message
from ..cluster.sharing import shared_gpu_variables
from ..errors import ArgumentError, ClosedError, CollectiveTimeoutError, Error, MismatchError, RankError
from . import bootstrap, compatibility
from .arrays.device import HOST, choose_device, make_current, open_gpu, spell_device
from .core import Core
from .lifecycle import FORKED
from .membership.member import Member
from .membership.newcomer import Newcomer
from .membership.protocol import Request
from .ops.blocking import require_eager
from .options import Options


def recover(old: Core, seconds: float, replace: bool, quorum: bool) -> Core:
    with _changing(old, "recover", takes_newcomers=replace) as member:
        # If it has not failed yet, this fails it on the other ranks too.
        old.faults.fail_quietly(Error("it called recover(), and has no new communicator yet"))
        old.faults.lifecycle.note_failure_delivered()
        request = Request(replace, quorum, 0, seconds, old.backend.rank, old.generation)
        # Before the new one starts, which may need its memory.
        free_old = functools.partial(old.shutdown.end, seconds=timing.RECOVERY_TEARDOWN_WAIT)
        try:
            return _start_next(old, member, request, free_old)
        except Error:
            if member.is_left_out():
                free_old()
                member.close()
            raise


def grow(old: Core, count: int, seconds: float, agree: Callable[[], None]) -> Core:
    """The old communicator lasts until the new one has started, so the job loses nothing if no newcomer comes."""
    with _changing(old, "grow", takes_newcomers=True) as member:
        old.dispatcher.require_enabled("grow")
        with old.dispatcher.claim("grow"):
            agree()
        new = _start_next(old, member, Request(False, False, count, seconds, old.backend.rank, old.generation))
    old.shutdown.end(seconds=timing.RECOVERY_TEARDOWN_WAIT)
    return new


@contextmanager
def _changing(old: Core, op_name: str, takes_newcomers: bool) -> Iterator[Member]:
    """Refuse what cannot be done. If the block ends well, the old communicator has handed on its place in the job."""
    member, lifecycle = old.member, old.faults.lifecycle
    if lifecycle.state is FORKED or (lifecycle.is_closed() and (member is None or member.is_closed())):
        hint = ". The end of a `with` block closes it, so recover inside that." if lifecycle.failure and member else ""
        raise ClosedError(f"{op_name}: {lifecycle.why_closed()}{hint}")
    if member is None:
        reason = "this communicator was made from a bare id" if old.faults.options.watch else "watch=False closed it"
        raise ArgumentError(f"{op_name}: the ranks find each other over the rendezvous, and {reason}")
    if takes_newcomers and member.about_job is None:
        raise ArgumentError(f"{op_name}: newcomers need a token, but the job started without {framing.TOKEN_VARIABLE}")
    if not lifecycle.is_closed():
        require_eager(old.dispatcher, op_name, "it waits for the other ranks")
    if not member.in_use.acquire(blocking=False):
        raise ArgumentError(f"{op_name}: another thread is in recover() or grow() on this communicator")
    try:
        with clock.running():
            yield member
        old.member = None
    finally:
        member.in_use.release()


def _start_next(old: Core, member: Member, request: Request, free_old: Callable[[], None] | None = None) -> Core:
    """A start that fails through another rank is followed by another, which has the whole timeout again."""
    lifecycle, was_late = old.faults.lifecycle, False
    while True:
        view = member.next_view(
            request, Deadline(request.seconds, lifecycle.has_stopped if request.extra_ranks else None)
        )
        if view is None:
            old.faults.require_open(request.op_name)
        assert view
        try:
            new = bootstrap.from_view(member, view, old.backend.device, old.faults.options, request.seconds, free_old)
        except RankError as error:
            through_newcomers = isinstance(error, MismatchError) and None in view.previous_ranks
            if through_newcomers or _is_anothers_fault(error, view.addresses.index(member.router.address)):
                continue
            if was_late or not (isinstance(error, CollectiveTimeoutError) and error.ranks):
                raise
            was_late = True  # it asks once more, if only to learn that it was left out
            continue
        if member.is_closed():
            new.shutdown.abort()
            raise ClosedError(f"{request.op_name}: another thread has closed the communicator")
        return new


def _is_anothers_fault(error: RankError, rank: int) -> bool:
    return bool(error.ranks) and rank not in error.ranks and not isinstance(error, MismatchError)


def join(addresses: list[str], job: str, device: object, options: Options, rank: int | None = None) -> Core:
    """Of the options, all but `on_failure` give way to the job's. `rank` is the one it would like."""
    token = framing.job_token()
    if not token:
        raise ArgumentError(f"join: {framing.TOKEN_VARIABLE} is not set, expected the token that the job has")
    with clock.running():
        deadline = Deadline(options.timeout)
        while True:
            # Each try opens a new control port. Closing the last one tells the ranks at once not to wait for it.
            newcomer = Newcomer(addresses, job, token)
            with ExitStack() as on_error:
                on_error.callback(newcomer.close)
                about_job = newcomer.about_job(deadline)
                if newcomer.router.address in newcomer.addresses:  # by chance, it has a dead rank's port
                    continue
                options, device = _adopt(about_job, options, device)
                view = newcomer.view(rank, deadline)
                number = view.addresses.index(newcomer.router.address)
                member = Member(newcomer.router, job, view, about_job, started=False)
                try:
                    core = bootstrap.from_view(member, view, _take_device(device, number), options, deadline.seconds)
                except RankError as error:
                    if not _is_anothers_fault(error, number):
                        raise
                    addresses = [address for address in view.addresses if address != newcomer.router.address]
                    continue
                on_error.pop_all()
                return core


def _adopt(about_job: Message, own: Options, device: object) -> tuple[Options, object]:
    """Take on the job's options. Raises a MismatchError if this process does not fit, before the job relies on it."""
    try:
        options, share_gpu, its_info = bootstrap.read_about_job(about_job, own)
    except framing.MALFORMED:
        raise Error("join: what the job says of itself makes no sense") from None
    if spell_device(device) is None and its_info.get("engine") == "host":
        device = "cpu"
    on_host = choose_device(device, preferred=0, keep_current=False) == HOST
    compatibility.require_newcomer_fits(its_info, bootstrap.describe_process(options, on_host))
    if share_gpu:
        os.environ.update(shared_gpu_variables(share_gpu, os.getpid()))
        device = f"cuda:{choose_device(device, preferred=0, keep_current=True)}"
    return options, device


def _take_device(device: object, rank: int) -> int:
    index = choose_device(device, preferred=rank, keep_current=True)
    if index != HOST:
        make_current(open_gpu(index))
    return index
