"""Finding the wordings of the rules in a log."""

import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Iterator

from ...advice import RULES
from ...advice.rule import BANNER, RAISED, WARNING, Sign
from .finding import Line
from .reading import Block

_KEPT = 3  # matches of one wording in one file
_DISTINCT = 32
# It stops at a warning or a backslash, since a log's line ends may have been lost or escaped.
_INFO = re.compile(rb"NCCL INFO [^\r\nN\\]{0,999}(?:N(?!CCL WARN)[^\r\nN\\]{0,999}){0,30}")
# Worth showing when no rule matches.
TROUBLE = (WARNING, *RAISED, Sign("CUDA error: "), Sign("pynccl_lite: communicator ", below=1))
# The sizes of the other operations may differ between ranks, and sends have sequence numbers of their own.
TIMED_OUT = Sign(
    "operation timeout: WorkNCCL(SeqNum=",
    r"\d{1,12}, OpType=(?:(?:ALLREDUCE|BROADCAST), NumelIn=\d{1,20},|(?!SEND|RECV|COALESCED|BARRIER)\w{1,40},)",
)


def _with_conditions(signs: tuple[Sign, ...]) -> Iterator[Sign]:
    for sign in signs:
        yield sign
        yield from _with_conditions(sign.given + sign.unless)


@functools.cache
def _compiled(sign: Sign) -> re.Pattern[bytes]:
    return re.compile(sign.pattern.encode())


def _places(sign: Sign, block: Block) -> Iterator[int]:
    """Where a wording is, once for each line."""
    text, at = block.text, 0
    while (match := _compiled(sign).search(text, at)) and match.start() < len(text) - block.spare:
        yield match.start()
        at = text.find(b"\n", match.start()) + 1 or len(text)


def _with_info(text: bytes, at: int) -> int:
    """Where a place is in the whole text, given where it is once the INFO messages are cut out."""
    for message in _INFO.finditer(text):
        if message.start() > at:
            break
        at += len(message[0])
    return at


class Search:
    """The first few lines of each file that hold each wording. It stops looking for one that it has enough of."""

    def __init__(self, *more: Sign) -> None:
        signs = sum((rule.signs + rule.context for rule in RULES.values()), (*TROUBLE, TIMED_OUT, *more))
        self.signs: dict[str, set[Sign]] = defaultdict(set)  # by phrase
        for sign in _with_conditions(signs):
            self.signs[sign.phrase].add(sign)
        # Of these, each text that matches is kept, with its first line.
        self.distinct: dict[Sign, dict[bytes, Line]] = {BANNER: {}, TIMED_OUT: {}}
        self._lines: dict[Sign, dict[str, list[Line]]] = defaultdict(lambda: defaultdict(list))

    def read(self, block: Block, phrases: set[str]) -> None:
        without_info = functools.cache(lambda: block._replace(text=_INFO.sub(b"", block.text)))
        for sign in (sign for phrase in phrases for sign in self.signs.get(phrase, ())):
            kept = self._lines[sign][block.file]
            if len(kept) < _KEPT and sign.phrase.encode() in block.text:
                source = block if sign.info else without_info()
                for at in itertools.islice(_places(sign, source), _KEPT - len(kept)):
                    kept += block.quote(at if sign.info else _with_info(block.text, at), sign.below)
        for sign, seen in self.distinct.items():
            if sign.phrase in phrases and len(seen) < _DISTINCT:
                found = dict.fromkeys(_compiled(sign).findall(block.text))
                for text in [text for text in found if text not in seen][:_DISTINCT]:
                    seen[text] = block.quote(block.text.index(text))[0]

    def lines(self, *signs: Sign) -> list[Line]:
        return [line for sign in signs for lines in self._lines[sign].values() for line in lines]

    def counts(self, sign: Sign) -> bool:
        return bool(self.lines(sign) and (not sign.given or self.lines(*sign.given)) and not self.lines(*sign.unless))
