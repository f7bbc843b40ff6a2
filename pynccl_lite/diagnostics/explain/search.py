"""Finding the wordings of the rules in a log."""

import functools
import re
from collections import defaultdict
from collections.abc import Iterator

from ...advice import RULES
from ...advice.rule import BANNER, RAISED, WARNING, Sign
from .finding import Line
from .reading import Block

_KEPT = 3  # matches of one wording in one file
_VERSIONS = 8
# Worth showing when no rule matches.
TROUBLE = (WARNING, *RAISED, Sign("pynccl_lite: communicator ", below=1))


def _with_conditions(signs: tuple[Sign, ...]) -> Iterator[Sign]:
    for sign in signs:
        yield sign
        yield from _with_conditions(sign.given + sign.unless)


@functools.cache
def _compiled(sign: Sign) -> re.Pattern[bytes]:
    return re.compile(sign.pattern.encode())


def places(sign: Sign, block: Block) -> Iterator[int]:
    """Where a wording is, once for each line."""
    text, search, at = block.text, _compiled(sign).search, 0
    while match := search(text, at):
        start = match.start()
        if sign.info or text.find(b"NCCL INFO", block.start_of_line(start), start + 9) < 0:
            yield start
            at = text.find(b"\n", start) + 1 or len(text)
        else:
            at = match.end()


class Search:
    """The first few lines of each file that hold each wording. It stops looking for one that it has enough of."""

    def __init__(self, *more: Sign) -> None:
        signs = sum((rule.signs + rule.context for rule in RULES.values()), TROUBLE + more)
        self.signs: dict[str, set[Sign]] = defaultdict(set)  # by phrase
        for sign in _with_conditions(signs):
            self.signs[sign.phrase].add(sign)
        self.versions: dict[bytes, Line] = {}  # of NCCL, each with the first line that names it
        self._lines: dict[Sign, dict[str, list[Line]]] = defaultdict(lambda: defaultdict(list))

    def read(self, block: Block, phrases: set[str]) -> None:
        for phrase in phrases:
            for sign in self.signs.get(phrase, ()):
                kept, found = self._lines[sign][block.file], places(sign, block)
                while len(kept) < _KEPT and (at := next(found, None)) is not None:
                    kept += block.quote(at, sign.below)
        if BANNER.phrase in phrases and len(self.versions) < _VERSIONS:
            new = [name for name in dict.fromkeys(_compiled(BANNER).findall(block.text)) if name not in self.versions]
            for name in new[:_VERSIONS]:
                self.versions[name] = block.quote(block.text.index(name))[0]

    def lines(self, *signs: Sign) -> list[Line]:
        return [line for sign in signs for lines in self._lines[sign].values() for line in lines]

    def counts(self, sign: Sign) -> bool:
        return bool(self.lines(sign) and (not sign.given or self.lines(*sign.given)) and not self.lines(*sign.unless))
