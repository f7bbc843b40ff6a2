"""Logs and call records."""

import gzip
import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pynccl_lite.advice import RULES
from pynccl_lite.diagnostics.explain import explain_files

from ..diagnostics.test_explain_calls import STORED, TRACES, call, init
from ..diagnostics.test_explain_rules import FULL, MESSAGES
from .tools import altered, bounded, edited, fewer

LOGS = [*(log for logs in MESSAGES.values() for log in logs), *("".join(lines) for lines, _ in TRACES.values())]
PIECES = st.binary(max_size=3) | st.sampled_from([b"\n", b"\r", b"\x1b[", b"0", b"-1", b"9" * 99, b"9" * 5000, b"]"])
DAMAGED = edited(st.lists(st.sampled_from(LOGS), min_size=1, max_size=3).map("".join).map(str.encode), PIECES)
RECORDS = [json.loads(path.read_text()) for path in STORED]


@pytest.fixture(scope="module")
def explain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("logs")

    def run(*contents):
        paths = [folder / f"{number}.log" for number in range(len(contents))]
        for path, content in zip(paths, contents, strict=True):
            path.write_bytes(content)
        findings, unexplained, problems = explain_files(paths)
        assert all(each.cause in RULES and 0 < len(each.evidence) <= 8 for each in findings)
        for line in (*unexplained, *problems, *(line for each in findings for line in each.evidence)):
            assert line.startswith(str(folder)) and line.isprintable() and len(line) < 10_000
        return findings, problems

    return run


@fewer(8)
@given(DAMAGED, st.sampled_from([bytes, gzip.compress, lambda raw: raw.decode("latin-1").encode("utf-16")]), st.data())
def test_any_file_is_read_or_named_and_does_not_hide_the_next(explain, log, encode, data):
    content = data.draw(edited(st.just(encode(log)), PIECES))
    findings, problems = explain(content, FULL.encode())
    assert "shm-too-small" in [each.cause for each in findings]
    assert len(problems) <= 1 and all("0.log is " in problem for problem in problems)


@fewer(8)
@given(DAMAGED.map(lambda log: re.sub(rb"[^ -~\n]", b"?", log)))
def test_evidence_is_on_the_line_that_it_names(explain, log):
    lines = log.decode().split("\n")
    for finding in explain(log)[0]:
        for evidence in finding.evidence:
            number, text = re.search(r"0\.log:(\d+): ?(.*)", evidence).groups()
            assert text in lines[int(number) - 1]


@fewer(30)
@given(st.sampled_from(LOGS), st.integers(0, 200), st.integers(1, 100))
def test_any_stretch_of_a_log_repeated_on_one_line_takes_little_time_and_memory(explain, log, start, length):
    piece = (log * 300)[start : start + length].replace("\n", " ")
    content = (log + piece * (1_000_000 // length) + FULL).encode()
    with bounded(seconds=5):
        findings, _ = explain(content)
    assert "shm-too-small" in [each.cause for each in findings]


CALLS = st.lists(st.tuples(st.sampled_from(["AllReduce", "Broadcast"]), st.integers(1, 2)), max_size=4)


@fewer(8)
@given(CALLS, CALLS, CALLS, st.randoms())
def test_trace_is_quoted_where_two_ranks_first_differ_however_their_lines_interleave(explain, both, one, other, random):
    made = both + one, both + other
    order = [rank for rank in (0, 1) for _ in made[rank]]
    random.shuffle(order)
    calls = [iter(each) for each in made]
    log = "".join(init() + [call(rank, *next(calls[rank])) for rank in order])
    turn = next((turn for turn, (a, b) in enumerate(zip(*made, strict=False)) if a != b), None)
    numbers = [[number for number, each in enumerate(order, 3) if each == rank] for rank in (0, 1)]
    expected = [] if turn is None else sorted(each[turn] for each in numbers)
    quoted = [line for finding in explain(log.encode())[0] for line in finding.evidence]
    assert [int(re.search(r"\.log:(\d+): ", line)[1]) for line in quoted] == expected


@fewer(8)
@given(altered(RECORDS[0]))
def test_altered_record_is_read_or_named_and_the_others_are_still_compared(explain, record):
    findings, problems = explain(*(json.dumps(each).encode() for each in (record, *RECORDS[1:])))
    assert "collective-mismatch" in [each.cause for each in findings]
    assert len(problems) <= 1 and all(re.search(r"0\.log is a (damaged )?call record", each) for each in problems)
