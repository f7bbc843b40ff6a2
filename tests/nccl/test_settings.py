import pytest

from pynccl_lite.nccl.settings import switch


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["1", " 1", "+01", "0x1", "1 # on"], [True, True]),
        (["0", "00", "-0", "0x", "true", " "], [False, False]),
        (["", "2", "10", "-1", "0x1f"], [False, True]),
    ],
)
def test_a_switch_is_read_as_strtoll_reads_it(monkeypatch, texts, expected):
    for text in texts:
        monkeypatch.setenv("NCCL_COMM_BLOCKING", text)
        assert [switch("NCCL_COMM_BLOCKING", default) for default in (False, True)] == expected, text
