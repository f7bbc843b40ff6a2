"""What a row of the table holds."""

import re
from typing import NamedTuple


class Sign(NamedTuple):
    """A wording. Logs are searched for `phrase`, which needs 11 characters or more, and `tail` is matched after it."""

    phrase: str
    tail: str = ""  # a regular expression. Bound each repeat, or an endless line takes quadratic time.
    given: tuple["Sign", ...] = ()  # it counts only if the logs hold one of these too
    unless: tuple["Sign", ...] = ()  # and none of these
    info: bool = False  # it counts on an INFO line too. NCCL logs there the failures that it gets around.
    echo: bool = False  # any failure may end like this, so it counts only if no cause is found but a peer's death
    weak: bool = False  # it has other causes too, and makes only a suspicion
    below: int = 0  # how many lines after it belong to it

    @property
    def pattern(self) -> str:
        return f"{re.escape(self.phrase)}(?:{self.tail})"


class Rule(NamedTuple):
    cause: str
    summary: str
    fix: str
    signs: tuple[Sign, ...]
    context: tuple[Sign, ...] = ()  # worth showing, but no proof


# From 2.30.7 on, the function's name may follow the place in the source.
WARNS = r"\d{1,6} (\(\w{1,80}\) )?NCCL WARN "
BANNER = Sign("NCCL version ", r"\d\.\d{1,3}\.\d{1,3}(?=\D)", info=True)
RAISED = (
    Sign("NCCL error in: "),
    Sign("NCCL error: "),
    Sign("NcclError: "),
    Sign("ncclInternalError"),
    Sign("ncclSystemError"),
    Sign("ncclUnhandledCudaError"),
    Sign("DistNetworkError: "),
    Sign("Test NCCL failure"),
)
WARNING = Sign(" NCCL WARN ", r"(?!NET/IB : (\S{1,40} )?G(ot|ID) (async|non-fatal|table)|Call to bind|lib wrapper)")


def completion(status: int) -> Sign:
    """An InfiniBand work request that ended with this ibv_wc_status."""
    spellings = r"error |status=(\w{1,40}\()?|error \(devIndex=\d{1,3}, wc->status=\(\w{1,40}\)"
    return Sign("Got completion ", rf"(from peer \S{{0,120}} )?with ({spellings}){status}\b")
