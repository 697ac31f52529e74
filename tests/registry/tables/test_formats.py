import gzip
import json
from datetime import UTC, date, datetime
from decimal import Decimal

import pyarrow as pa
import pytest
from table_files import as_json_lines, as_parquet, as_workbook, read, refusal

from tpuexp.registry.tables.parse.columns import Column
from tpuexp.registry.tables.read import json_rows, text

ROWS = [["city", "price"], ["Oslo", 1], ["Rome", 2.5]]
CLEAN = {"city": ["Oslo", "Rome"], "price": ["1", "2.5"]}


def test_parquet_values_are_formatted_unambiguously():
    columns = {
        "id": [2**62 + 1],
        "flag": [True],
        "exact": [Decimal("12.00")],
        "day": [date(2024, 1, 31)],
        "moment": [datetime(2024, 1, 31, 9, 30, tzinfo=UTC)],
        "kind": pa.array(["a"]).dictionary_encode(),
        "vector": [[1.5, 2.0]],
        "home": [{"city": "Oslo"}],
        "photo": [{"bytes": b"\xff\xd8", "path": "1.jpg"}],
        "gap": [float("nan")],
        "__index_level_0__": [7],
    }
    assert {name: cell for name, (cell,) in read(as_parquet(columns)).columns().items()} == {
        "id": str(2**62 + 1),
        "flag": "true",
        "exact": "12",
        "day": "2024-01-31",
        "moment": "2024-01-31 09:30:00Z",
        "kind": "a",
        "vector": "[1.5, 2.0]",
        "home.city": "Oslo",
        "photo": b"\xff\xd8",
        "gap": None,
    }


@pytest.mark.parametrize("kind", ["parquet", "jsonl"])
def test_typed_numbers_and_dates_are_not_parsed(kind, monkeypatch):
    monkeypatch.delattr(Column, "_parse_numbers")
    columns = {"n": [1, None, 3], "x": [0.5, -0.0, float("nan")], "day": [date(1970, 1, 2)] * 3}
    if kind == "parquet":
        monkeypatch.delattr(Column, "_parse_dates")
        table = read(as_parquet(columns))
    else:
        table = read(as_json_lines(pa.table(columns).to_pylist()).replace("NaN", "null"))
    assert (table.numbers("n"), repr(table.numbers("x"))) == ([1, None, 3], "[0.5, 0.0, None]")
    assert table.dates("day") == [86400] * 3


@pytest.mark.parametrize(
    "odd",
    [1e-5, 12345678901.5, 2**53 + 1, 10**30, " 2024-01-31T09:30:00", True, [1], {"c": 1}, "\ud83d"],
    ids=ascii,
)
def test_json_lines_read_the_same_with_arrow_as_without(odd, monkeypatch):
    monkeypatch.setattr(text, "CHUNK_LENGTH", 60)
    values = [1, 2.5, None, 1.234, 3, 4, 5, odd, odd, odd, odd, odd, odd, 6, 7, 8, 9]
    content = as_json_lines({"a": value, " b": "x"} for value in values).replace("3,", "3\n,")
    with_arrow = read(content)
    cells, last = with_arrow.columns(), with_arrow.blocks()[0].locate(16)
    monkeypatch.setattr(json_rows, "_read_with_arrow", lambda chunk: None)
    assert cells == read(content).columns()
    assert last == f"line {content.count(chr(10))} of data.csv"


def test_json_rows_may_lack_keys_and_nest():
    records = [{"id": "007", "home": None}, {"home": {"city": "Oslo"}, "tags": ["a", "b"]}, {}]
    assert read(as_json_lines(records)).columns() == {
        "id": ["007", None, None],
        "home.city": [None, "Oslo", None],
        "tags": [None, '["a", "b"]', None],
    }


@pytest.mark.parametrize(
    "document",
    [
        {"count": 2, "data": [{"a": 1}, {"a": 2}]},
        {"a": {"0": 1, "1": 2}, "b": {"0": 3, "1": 4}},
        {"columns": ["a"], "index": [0, 1], "data": [[1], [2]]},
    ],
)
def test_a_table_inside_one_json_object_is_not_read_as_a_row(document):
    assert "JSON Lines" in refusal(read, json.dumps(document))


def test_one_json_object_can_be_a_row():
    assert read('{"a": [1, 2], "b": {"c": 3}}').columns() == {"a": ["[1, 2]"], "b.c": ["3"]}


def test_the_sheet_with_the_table_is_found_or_named():
    book = as_workbook(
        cover=[["Prices"]], old=[["a", "b"], [1, 2], [3, 4]], new=[["May"], [], *ROWS]
    )
    assert read(book).profile.columns == ["a", "b"]
    assert "problem.sheet=" in read(book).notices
    for table in (read(book, ["price"]), read(book, sheet="NEW"), read(book, sheet=3)):
        assert table.columns() == CLEAN
    assert read(book, sheet=3).blocks()[0].locate(0) == "row 4 of data.csv"
    assert "Did you mean new" in refusal(read, book, sheet="neww")


def test_a_formula_with_no_value_is_not_read_as_missing():
    book = as_workbook(data=[["a", "b"], [1, "=A2*2"], [2, "=A3*2"]])
    assert "never computed" in refusal(read, book)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "is empty"),
        (b"a,b\n", "no rows"),
        (gzip.compress(b"a,b\n" + b"1,2\n" * 99, mtime=0)[:-9], "cut short"),
        (as_parquet(CLEAN)[:-9], "cut short"),
        (as_workbook(data=ROWS)[:-40], "cut short"),
        (b'{"a": 1}\n{"a": ', "cut short"),
        (b'{"a": 1}\n{a: 2}\n', "Line 2 of data.csv is not valid JSON"),
        (b"[[1, 2]]", "Item 1 of data.csv is not an object"),
        (b"a,b\n1,2\n3,\0\n", "line 3 holds binary data"),
        (b"\xd0\xcf\x11\xe0\xa1\xb1", "old Excel file"),
        (b"<!DOCTYPE html><html>", "web page"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_not_a_table_is_refused_with_the_reason(content, words):
    assert words in refusal(read, content)
