import gzip

import pytest
from table_files import as_json_lines, read, refusal

from tpuexp.registry.tables.blocks import MAX_CELL, MAX_COLUMNS
from tpuexp.registry.tables.read import text


def wide(columns):
    return ",".join(f"c{n}" for n in range(columns)) + "\n" + ",".join(["1"] * columns) + "\n"


@pytest.mark.slow
def test_the_most_columns_are_read():
    assert len(read(wide(MAX_COLUMNS)).columns()) == MAX_COLUMNS


def test_more_columns_are_refused():
    record = dict.fromkeys(range(MAX_COLUMNS + 1), 1)
    for content in (wide(MAX_COLUMNS + 1), as_json_lines([record])):
        assert "20,001 columns, and the limit is 20,000" in refusal(read, content)


def test_a_cell_may_be_as_long_as_the_limit_and_no_longer():
    rows = "a,b\n" + "x,1\n" * 20
    assert len(read(f"{rows}{'y' * MAX_CELL},2\n").columns()["a"][-1]) == MAX_CELL
    message = refusal(read, f"{rows}{'y' * (MAX_CELL + 1)},2\n")
    assert "line 22 of data.csv is longer than the limit of 16,000,000" in message


def test_an_open_quote_is_given_up_at_the_limit():
    content = '"a",b\n"x,1\n' + f"{'y' * 100_000},2\n" * 220
    assert "line 2 of data.csv is still open after" in refusal(read, content)


def test_an_endless_line_is_given_up_at_the_limit(monkeypatch):
    monkeypatch.setattr(text, "MAX_LINE_LENGTH", 2 << 20)
    assert "a line of over 2 MB" in refusal(read, gzip.compress(b"a" * (8 << 20), 1))


def test_json_that_is_nested_without_end_is_refused():
    assert "too deeply nested" in refusal(read, '{"a":' * 100_000 + "1" + "}" * 100_000)
