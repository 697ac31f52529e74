"""A clean table, saved in any way, gives the same values or names the key that decides it."""

import bz2
import csv
import gzip
import json
import lzma
import re
from datetime import UTC, date, datetime

import pyarrow as pa
from hypothesis import example, given, settings
from hypothesis import strategies as st
from table_files import as_csv, as_json_lines, as_parquet, as_workbook, opened, read, refusal, saved

from tpuexp import UserError

HEADER = ["name", "price", "day", "count"]
# All in Windows-1252. A letter at each end keeps a word from being missing, a number or padding.
WORDS = st.text("abnAN ü€,;|\t\"'\n#-.1", max_size=8).map(lambda middle: f"x{middle}é")
PRICES = st.builds(
    lambda n, places: n / 10**places, st.integers(-(10**7), 10**7), st.integers(0, 4)
)
DAYS = st.dates(date(1969, 1, 1), date(2068, 12, 31))
ROWS = st.lists(
    st.tuples(st.none() | WORDS, st.none() | PRICES, st.none() | DAYS, st.integers(0, 999)),
    min_size=1,
    max_size=12,
)
DATE_FORMATS = {
    "%Y-%m-%d": "auto",
    "%Y/%m/%d": "auto",
    "%Y-%m-%dT00:00:00Z": "auto",
    "%d %b %Y": "auto",
    "%B %d, %Y": "auto",
    "%d-%b-%y": "auto",
    "%d.%m.%Y": "day_first",
    "%d/%m/%Y": "day_first",
    "%d/%m/%y": "day_first",
    "%m/%d/%Y": "month_first",
    "%m-%d-%Y 12:00 AM": "month_first",
}
COMPRESSORS = [
    bytes,
    gzip.compress,
    bz2.compress,
    lambda content: lzma.compress(content, preset=0),
    lambda content: pa.compress(content, "zstd", asbytes=True),
]
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
STYLES = st.fixed_dictionaries(
    {
        "separator": st.sampled_from(",;\t|"),
        "decimal": st.sampled_from(["point", "comma"]),
        "grouped": st.booleans(),
        "dates": st.sampled_from(list(DATE_FORMATS)),
        "missing": st.sampled_from(["", "NA", "n/a", "NULL", "?", "#N/A", "\\N"]),
        "padding": st.sampled_from(["", " ", "  ", "\xa0"]),
        "quoting": st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
        "newline": st.sampled_from(["\n", "\r\n"]),
        "titles": st.sampled_from(
            [[], [["Sales"]], [["Sales", "", "", ""], []], [["# a"], ["# b"]]]
        ),
        "empty_rows": st.lists(st.tuples(st.integers(1, 12), st.sampled_from([0, 4])), max_size=2),
        "last_newline": st.booleans(),
        "encoding": st.sampled_from(ENCODINGS),
        "compress": st.sampled_from(COMPRESSORS),
    }
)


def format_row(row, style):
    name, price, day, count = row
    if price is not None:
        price = f"{price:,}" if style["grouped"] else repr(price)
        price = price.removesuffix(".0")
        if style["decimal"] == "comma":
            price = price.translate(str.maketrans(".,", ",."))
    texts = [name, price, day and day.strftime(style["dates"]), str(count)]
    return [style["missing"] if text is None else text for text in texts]


def as_text(rows, style):
    pad = style["padding"]
    lines = [
        [pad + cell + pad for cell in row]
        for row in [HEADER, *(format_row(r, style) for r in rows)]
    ]
    for position, width in style["empty_rows"]:
        lines.insert(position, [""] * width)
    text = as_csv(
        style["titles"] + lines, style["separator"], style["newline"], quoting=style["quoting"]
    )
    text = text if style["last_newline"] else text.removesuffix(style["newline"])
    return style["compress"](text.encode(style["encoding"]))


def values_of(table):
    days = [s if s is None else datetime.fromtimestamp(s, UTC).date() for s in table.dates("day")]
    columns = table.texts("name"), table.numbers("price"), days, table.numbers("count")
    return list(zip(*columns, strict=True))


def read_with_answers(location, expected, answers):
    """Return the values, after setting each key that an error message asks for."""
    keys = {}
    while True:
        try:
            return values_of(opened(location, expected, **keys))
        except UserError as error:
            asked = set(re.findall(r"problem\.(\w+)=", str(error))) & answers.keys() - keys.keys()
            assert len(asked) == 1, error
            keys |= {key: answers[key] for key in asked}


def is_like_a_decimal(rows, style):
    """With 1.234 as its only mark, a file is a program's, unless semicolons say otherwise."""
    prices = [format_row(row, style)[1] for row in rows if row[1] is not None]
    marked = [price for price in prices if set(price) & set(".,")]
    return bool(marked) and all(re.fullmatch(r"-?\d+\.\d{3}", price) for price in marked)


@given(ROWS, STYLES, st.sampled_from([[], ["count"]]))
def test_text_in_any_style(rows, style, expected):
    if style["decimal"] == "comma" and is_like_a_decimal(rows, style):
        style["separator"] = ";"
    answers = {"decimal": style["decimal"], "date_order": DATE_FORMATS[style["dates"]]}
    assert (
        read_with_answers(saved(as_text(rows, style)), expected, answers | {"quoting": "standard"})
        == rows
    )


def typed_file(rows, kind):
    records = [dict(zip(HEADER, row, strict=True)) for row in rows]
    if kind == "parquet":
        return as_parquet({name: [record[name] for record in records] for name in HEADER})
    if kind == "xlsx":
        return as_workbook(data=[HEADER, *rows])
    return as_json_lines(records) if kind == "jsonl" else json.dumps(records, default=str, indent=1)


KINDS = st.sampled_from(["parquet", "xlsx", "jsonl", "json"])


@settings(max_examples=20)
@given(ROWS, KINDS, st.sampled_from(COMPRESSORS))
@example([("x", 1.234, date(2024, 2, 1), 1)], "parquet", bytes)
def test_a_typed_format_is_never_ambiguous(rows, kind, compress):
    content = typed_file(rows, kind)
    content = compress(content.encode() if isinstance(content, str) else content)
    assert values_of(read(content)) == rows


@settings(max_examples=10)
@given(st.lists(st.tuples(ROWS, KINDS | st.permutations(range(4))), min_size=2, max_size=4))
def test_many_files_in_any_format_and_order_of_columns_are_one_table(parts):
    first = [("x", 0.5, date(2024, 1, 31), 0)]
    folder = saved(as_csv([HEADER, *first]), "part-0").parent
    for number, (rows, way) in enumerate(parts, 8):
        if isinstance(way, str):
            content = typed_file(rows, way)
        else:
            content = as_csv([row[i] for i in way] for row in [[n.upper() for n in HEADER], *rows])
        saved(content, f"part-{number}", folder)
    assert values_of(opened(folder)) == first + [row for rows, _ in parts for row in rows]


@given(st.binary(max_size=60) | st.text('ab1,;\t"\r\n {}[]:#\ufeff', max_size=40).map(str.encode))
def test_any_bytes_are_read_alike_twice_or_refused_in_a_few_lines(content):
    try:
        table = read(content)
    except UserError:
        assert "data.csv" in refusal(read, content)
    else:
        assert table.columns() == table.profile.sample.table.to_pydict()
