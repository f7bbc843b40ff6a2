"""Reading any number of files, and ranking what they show."""

import io
import itertools
import os
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from ...advice import RULES
from ...advice.rule import BANNER, Sign
from . import silence, trace
from .finding import Finding, Line, printable
from .reading import BadInput, Block, blocks, chunks
from .records import Records, is_record, read_records
from .search import TIMED_OUT, TROUBLE, Search
from .sieve import Sieve

_EVIDENCE = 8  # lines in a finding
_DEATH, _TIMEOUT = "peer-died", "collective-timeout"


class Explanation(NamedTuple):
    findings: list[Finding]
    unexplained: list[str]  # if there are no findings, the first lines that show trouble all the same
    problems: list[str]  # one for each file that could not be read, or not to its end


def explain_files(paths: Iterable[str | os.PathLike[str]]) -> Explanation:
    """Explain the files together, as those of one job. "-" is standard input."""
    inquiry, problems = _Inquiry(), []
    for path in dict.fromkeys(os.fspath(path) for path in paths):
        name = "<stdin>" if path == "-" else path
        try:
            with open(0 if path == "-" else path, "rb", closefd=path != "-") as stream:
                inquiry.read(name, stream)
        except IsADirectoryError:
            problems.append(f"{name} is a directory, expected files, such as {os.path.join(name, '*')}")
        except OSError as error:
            problems.append(f"{name} cannot be read: {error.strerror or error}")
        except BadInput as error:
            problems.append(f"{name} {error}")
    findings = inquiry.findings()
    return Explanation(findings, [] if findings else _spelt(inquiry.trouble()), list(map(printable, problems)))


def explain_text(text: str) -> list[Finding]:
    """Explain a log that is at hand. Its evidence has line numbers, and no file's name."""
    inquiry = _Inquiry()
    with suppress(BadInput):
        inquiry.read("", io.BufferedReader(io.BytesIO(text.encode(errors="replace"))))
    return inquiry.findings()


class _Case(NamedTuple):
    lines: list[Line]
    suspicion: bool = False


class _Inquiry:
    def __init__(self) -> None:
        self._search, self._silence = Search(*silence.SIGNS), silence.Silence()
        self._trace, self._records = trace.Trace(), Records()
        self._sieve = Sieve([*self._search.signs, *trace.PHRASES])
        self._failures: list[Line] = []  # of call records

    def read(self, file: str, stream: io.BufferedReader) -> None:
        rest = chunks(stream)
        start = next(rest)
        pieces = itertools.chain([start], rest)
        if not is_record(file, start):
            for block in blocks(file, pieces):
                phrases = self._sieve.sift(block.text)
                self._search.read(block, phrases)
                self._trace.read(block, phrases)
                self._silence.read(block, self._search)
            return
        for saved in read_records(file, pieces):
            self._records.add(saved)
            if saved.error:
                text = f"{saved.error}: {saved.message}".encode(errors="replace")
                self._search.read(Block(file, 0, text), self._sieve.sift(text))
                self._failures.append(Line.of(file, 0, text[:800]))

    def trouble(self) -> list[Line]:
        return _in_turn([self._search.lines(sign) for sign in TROUBLE] + [self._failures])

    def findings(self) -> list[Finding]:
        cases = self._cases()
        order = [cause for cause in RULES if cause in cases]
        if _DEATH in cases and _TIMEOUT in cases and _precedes(cases[_TIMEOUT].lines, cases[_DEATH].lines):
            order.append(order.pop(order.index(_DEATH)))  # a rank that times out takes itself down
        findings = []
        for cause in order:
            rule, (lines, suspicion) = RULES[cause], cases[cause]
            context = [line for sign in rule.context for line in self._search.lines(sign)[:1]]
            evidence = _spelt([*_once(lines)[: _EVIDENCE - len(context)], *context])
            findings.append(Finding(cause, evidence, rule.fix, rule.summary, suspicion))
        return findings

    def _cases(self) -> dict[str, _Case]:
        search = self._search
        signs = {cause: list(filter(search.counts, rule.signs)) for cause, rule in RULES.items()}
        cases = self._from({cause: [sign for sign in each if not sign.echo] for cause, each in signs.items()})
        differing = self._trace.finish() + list(itertools.islice(self._records.differences(), _EVIDENCE))
        absent = list(itertools.islice(self._records.absences(), _EVIDENCE // 2))
        _add(cases, "collective-mismatch", _Case(differing))
        _add(cases, _TIMEOUT, _Case(absent))
        went_on = self._trace.worked or bool(cases or self.trouble())
        hang = self._silence.evidence(search, went_on) if set(cases) <= {_TIMEOUT} else []
        if set(cases) <= {_DEATH}:
            cases = self._from(signs)
        _add(cases, "p2p-hang", _Case(hang, suspicion=True))
        # Without a failure, two versions are two jobs, or two libraries that never talk to each other.
        if len(versions := search.distinct[BANNER]) > 1 and (cases or self.trouble()):
            _add(cases, "version-mismatch", _Case(list(versions.values()), suspicion=True))
        # torch's message does not name the process group, and two groups may be at one sequence number.
        _add(cases, "collective-mismatch", _Case(_at_odds(search.distinct[TIMED_OUT]), suspicion=True))
        return cases

    def _from(self, signs: dict[str, list[Sign]]) -> dict[str, _Case]:
        lines = self._search.lines
        return {
            cause: _Case(
                _in_turn([lines(sign) for sign in each] + [lines(*sign.given)[:1] for sign in each]),
                all(sign.weak for sign in each),
            )
            for cause, each in signs.items()
            if each
        }


def _add(cases: dict[str, _Case], cause: str, case: _Case) -> None:
    if case.lines:
        known = cases.get(cause, _Case([], suspicion=True))
        cases[cause] = _Case(case.lines + known.lines, case.suspicion and known.suspicion)


def _at_odds(timeouts: dict[bytes, Line]) -> list[Line]:
    """Those that have one sequence number, and different calls."""
    numbers = [text.partition(b",")[0] for text in timeouts]
    return [line for number, line in zip(numbers, timeouts.values(), strict=True) if numbers.count(number) > 1]


def _in_turn(lists: list[list[Line]]) -> list[Line]:
    """One line of each wording before a second of any, since the evidence is cut short."""
    return [line for lines in itertools.zip_longest(*lists) for line in lines if line]


def _precedes(one: list[Line], other: list[Line]) -> bool:
    """Whether `one` starts first in every file that has both, and there is such a file."""
    ours, theirs = ({line.file: line.number for line in sorted(lines, reverse=True)} for lines in (one, other))
    shared = ours.keys() & theirs.keys()
    return bool(shared) and all(ours[file] < theirs[file] for file in shared)


def _once(lines: list[Line]) -> list[Line]:
    """A line may be quoted twice, around different places, and the records of all ranks hold one message."""
    first: dict[object, Line] = {}
    for line in lines:
        first.setdefault(line[:2] if line.number else line.text, line)
    return list(first.values())


def _spelt(lines: list[Line]) -> list[str]:
    return [str(line) for line in sorted(_once(lines)[:_EVIDENCE], key=lambda line: line[:2])]
