"""Agreeing on all ranks, or raising on all.

A rank that raises alone leaves the others waiting in their next collective. So what can go wrong on one rank is
exchanged before anyone goes on. Each exchange is one `all_gather_json`.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol, TypeVar

from ..cluster.launch.blame import blame_line
from ..errors import ArgumentError, Error, MismatchError

Result = TypeVar("Result")


class Ranks(Protocol):
    """What this needs of a `Communicator`."""

    rank: int

    def all_gather_json(self, value: object) -> list[Any]: ...


class Problem(NamedTuple):
    """The first exception that a step of `run_on_all` raised."""

    text: str
    is_refusal: bool  # whether it was an ArgumentError
    ranks: list[int]  # all that had this very problem


@contextmanager
def local_checks(comm: Ranks | None, op_name: str) -> Iterator[None]:
    """Around a rank's own checks of its arguments, just before `gather` or `require_same`.

    If they raise an ArgumentError, it is sent in the place of that call's value, and then raised under `op_name`.
    With no communicator it is only raised.
    """
    try:
        yield
    except ArgumentError as error:
        refuse(comm, str(error))
        raise ArgumentError(f"{op_name}: {error}") from None


def refuse(comm: Ranks | None, problem: str) -> None:
    """Send a problem in the place of this rank's value, while the others call `gather` or `require_same`."""
    _exchange(comm, None, problem)


def gather(comm: Ranks, value: object) -> tuple[list[Any], dict[int, str]]:
    """Every rank's value; and by rank, the errors of those whose `local_checks` failed. Their value is None."""
    return _exchange(comm, value, None)


def require_same(comm: Ranks, op_name: str, description: str) -> None:
    """Raise a MismatchError unless all ranks passed their `local_checks`, and give the same description."""
    descriptions, refusals = gather(comm, description)
    differing = [rank for rank, other in enumerate(descriptions) if other != description]
    if not differing:
        return
    first = differing[0]
    if first in refusals:
        raise MismatchError(f"{op_name}: rank {first} was refused: {refusals[first]}", differing)
    problem = f"rank {first} has {descriptions[first]}, but rank {comm.rank} has {description}"
    raise MismatchError(f"{op_name}: {problem}", differing)


def gather_problems(comm: Ranks, problem: str) -> dict[int, str]:
    """By rank, the problems of those that have one. A rank that has none passes the empty string."""
    return {rank: text for rank, text in enumerate(comm.all_gather_json(problem)) if text}


def run_on_all(
    comm: Ranks | None,
    step: Callable[[], Result],
    make_error: Callable[[Problem], Error],
    catch: tuple[type[Exception], ...] = (Exception,),
) -> Result:
    """Return this rank's result of `step` once it has gone well on all ranks, or raise `make_error(...)` on all."""
    cause = own_problem = None
    try:
        result = step()
    except catch as error:
        if isinstance(error, Error):
            own_problem = [str(error), isinstance(error, ArgumentError)]
        else:
            own_problem, cause = [f"{type(error).__name__}: {error}", False], error
    _, problems = _exchange(comm, None, own_problem)
    if not problems:
        return result
    first = problems[min(problems)]
    text, is_refusal = first
    ranks = [rank for rank, problem in problems.items() if problem == first]
    raise due_to(ranks, comm, make_error(Problem(text, is_refusal, ranks))) from cause


def due_to(ranks: Collection[int], comm: Ranks | None, error: Error) -> Error:
    """For an error that all ranks raise over the problem of some. On the others it says so, lest they be blamed."""
    if comm and comm.rank not in ranks:
        error.args = (f"{error}\n{blame_line(ranks)}",)
    return error


def _exchange(comm: Ranks | None, value: object, problem: object) -> tuple[list[Any], dict[int, Any]]:
    outcomes = comm.all_gather_json([value, problem]) if comm else [[value, problem]]
    problems = {rank: theirs for rank, (_, theirs) in enumerate(outcomes) if theirs is not None}
    return [theirs for theirs, _ in outcomes], problems
