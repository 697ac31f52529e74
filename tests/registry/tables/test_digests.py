"""Pins the prepared data of each file format. If a digest moves, stored runs refuse to resume."""

import json
import math
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import pyarrow as pa
import pytest
from table_files import as_csv, as_json_lines, as_parquet, as_workbook, saved

from commands import prepared

ROWS = range(60)
START = datetime(2024, 1, 1, 9, 30)


def with_gaps(values, gap=None):
    return [gap if row % 11 == 5 else value for row, value in enumerate(values)]


def cycle(*values):
    return [values[row % len(values)] for row in ROWS]


# What CSV, JSON and a workbook can all hold.
SCALARS = {
    "order_id": [2**40 + row for row in ROWS],
    "count": with_gaps([row * row % 37 - 9 for row in ROWS]),
    "size": with_gaps([row * 7 % 31 / 8 - 1.001 for row in ROWS]),
    "rate": cycle(1e-5, 2.5e-7, 1.0, 1.234, -0.0, 12345678901.5, 0.1),
    "member": with_gaps(cycle(True, False, False)),
    "colour": cycle("red", " grün ", "NA", "", "blue"),
    "code": cycle("007", "010", "123"),
    "day": with_gaps([str(date(2024, 1, 1) + timedelta(row * 5)) for row in ROWS]),
    "stamp": cycle("2024-01-31T09:30:00", "2024-02-01T00:00:00", "2024-03-01T10:00:00"),
    "review": [f"the {row % 7} plot was w{row * 13} and the cast was fine" for row in ROWS],
    "tags": cycle("a|b", "b", "a|c|d", "", "d|b", "c", "a|d", "b|c"),
    "level": cycle(1, 2, 3, 3),
    "price": [row * 11 % 17 + 0.25 for row in ROWS],
}
NESTED = {
    "point": [[row % 5, row / 4, -1.5] for row in ROWS],
    "history": [[step / 2 + row for step in range(2 + row % 4)] for row in ROWS],
    "labels": with_gaps(cycle(["a", "b"], [], ["c"])),
    "home": with_gaps([{"city": "AB"[row % 2], "floor": row % 9} for row in ROWS]),
    "big": [2**62 + row * row % 7 for row in ROWS],
}
TYPED = {
    "int8": pa.array(with_gaps([row % 7 - 3 for row in ROWS]), pa.int8()),
    "uint64": pa.array([2**63 + 1025 * (row * row % 13) for row in ROWS], pa.uint64()),
    "float32": pa.array(with_gaps([row % 13 / 10 for row in ROWS], math.nan), pa.float32()),
    "float64": cycle(math.nan, math.inf, None, 1 / 3, -999.0, 1e300, 2.0**63, 5e-324),
    "decimal": with_gaps([Decimal(row % 19 * 617) / 1000 for row in ROWS]),
    "date": with_gaps([date(1960, 1, 1) + timedelta(row * 500) for row in ROWS]),
    "naive": [START + timedelta(hours=row * 7.25, microseconds=row % 3) for row in ROWS],
    "zoned": with_gaps([START.replace(tzinfo=UTC) + timedelta(row) for row in ROWS]),
    "clock": cycle(time(9, 30), time(12), time(23, 59, 1)),
    "duration": [timedelta(seconds=row % 9 * 1.5) for row in ROWS],
    "nothing": pa.nulls(len(ROWS)),
}
# What pandas gives to Arrow.
FRAME = {
    "nanoseconds": pa.array([1_700_000_000_123_456_789 + row**9 for row in ROWS], "timestamp[ns]"),
    "tokyo": pa.array([row * 10**15 for row in ROWS], pa.timestamp("ns", "Asia/Tokyo")),
    "categorical": pa.array(with_gaps(cycle(10, 20, 30))).dictionary_encode(),
    "string": pa.array(with_gaps(cycle("x", "y ", "z")), pa.large_string()),
    "__index_level_0__": list(reversed(ROWS)),
}
SERIES = {
    "day": [date(2024, 1, 1) + timedelta(row // 2) for row in ROWS],
    "shop": cycle(1, 2),
    "price": SCALARS["price"],
    "float32": TYPED["float32"],
}


def records(columns):
    return [{name: values[row] for name, values in columns.items()} for row in ROWS]


def grid(columns):
    return [list(columns), *zip(*columns.values(), strict=True)]


def as_types(**types):
    return [f"problem.features.{name}.type={type_name}" for name, type_name in types.items()]


FILES = {
    "csv": lambda: as_csv(grid(SCALARS)),
    "flat_jsonl": lambda: as_json_lines(records(SCALARS)),
    "nested_jsonl": lambda: as_json_lines(records(SCALARS | NESTED)),
    "json": lambda: json.dumps(records(SCALARS | NESTED), indent=1),
    "xlsx": lambda: as_workbook(data=grid(SCALARS | {"naive": TYPED["naive"]})),
    "parquet": lambda: as_parquet(SCALARS | NESTED | TYPED),
    "frame": lambda: as_parquet(SCALARS | FRAME),
    "series": lambda: as_parquet(SERIES),
}
CATEGORIES = as_types(rate="category", stamp="category", count="category")
TYPED_CATEGORIES = as_types(**dict.fromkeys(TYPED, "category"))
BY_TIME = ["problem.split=time", "problem.split_column=naive"]
BY_GROUP = ["problem.split=group", "problem.split_column=count"]
FORECAST = ["problem=forecast", "problem.target=price", "problem.group=shop"]


@pytest.mark.parametrize(
    ("file", "overrides", "digest"),
    [
        ("csv", [], "ed80773a71db3b0694d25425"),
        ("flat_jsonl", [], "02e3b5266815a2a032ce7d72"),
        ("flat_jsonl", CATEGORIES, "d41c9c46369417273d89c42f"),
        ("nested_jsonl", as_types(big="category"), "67ce6cd87cb89c10ac6d04b1"),
        ("json", [], "d743da65192f282b40b75544"),
        ("xlsx", BY_TIME, "d4886df9649f632f0548e366"),
        ("parquet", [], "a0c1fcf782e14bf05ea7b89d"),
        ("parquet", [*CATEGORIES, *TYPED_CATEGORIES], "3928d4b68e96a799906d0751"),
        ("parquet", ["problem.blanks=[-999,2]", *BY_TIME], "02a5294a025f995f84c595cc"),
        ("frame", BY_GROUP, "7e4cb56ca56b7bccf32e2f1d"),
        ("series", FORECAST, "c7e307223755bc27390a832f"),
    ],
)
def test_the_data_digest_is_that_of_earlier_releases(file, overrides, digest):
    problem = [] if file == "series" else ["problem=table", "problem.target=[level,price]"]
    path = f"problem.path={saved(FILES[file]())}"
    assert prepared(*problem, path, *overrides, "problem.data_rules=1").digest == digest
