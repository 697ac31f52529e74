"""SQLite, and what all databases share: caching, order, forecasts and predictions."""

import datetime
import random
import sqlite3
from contextlib import closing
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

from commands import QUICK, prepared, rows_of, tpuexp, write
from databases import files_with, sqlite_table
from made_tables import save_table, stored_numbers, table
from samples import ids_of

pytestmark = [pytest.mark.extras, pytest.mark.usefixtures("own_cache")]

ALL = "problem.query=SELECT * FROM t"
COLUMNS = "order_id TEXT, size REAL, colour TEXT, day DATE, sold TEXT"


def sales(count=120, first=0):
    start = datetime.date(2024, 1, 1)
    return [
        (f"{n:04d}", n % 17 / 2, "rgb"[n % 3], str(start + datetime.timedelta(n)), "ny"[n % 3 > 0])
        for n in range(first, first + count)
    ]


def shuffled(rows):
    return random.Random(0).sample(rows, len(rows))


def snapshot_in(cache):
    (file,) = cache.glob("queries-*/*/query.parquet")
    return pq.read_table(file)


def test_each_column_gets_the_type_that_holds_all_its_values(own_cache):
    columns = 'n INTEGER, late, "a ""b"" c" NUMERIC, flag BOOLEAN, at DATETIME, odd, zip TEXT, y'
    rows = [(n, None, n, n % 2, "2024-02-03 04:05:06", n, "007", n % 2) for n in range(5000)]
    rows.append((5000, "word", 0.1 + 0.2, "", "2024-02-04", "n/a", "010", 0))
    ended = tpuexp(
        "prepare", *table(sqlite_table("x.db", columns, rows), "y"), ALL, "problem.ignore=odd"
    )
    assert "odd holds both numbers and text such as 'n/a'" in ended.succeeded().out + ended.err
    found = snapshot_in(own_cache)
    assert found.slice(4999).to_pydict() == {
        "n": [4999, 5000],
        "late": [None, "word"],
        'a "b" c': [4999.0, 0.1 + 0.2],
        "flag": [True, None],
        "at": [datetime.datetime(2024, 2, 3, 4, 5, 6), datetime.datetime(2024, 2, 4)],
        "odd": ["4999", "n/a"],
        "zip": ["007", "010"],
        "y": [1, 0],
    }
    assert found.schema.field("flag").type == pa.bool_()


@pytest.mark.parametrize("split", [[], ["problem.split=time"]])
def test_splits_do_not_depend_on_the_order_of_the_rows(split):
    rows = sales() + sales(30)
    first = prepared(
        *table(sqlite_table("a.db", COLUMNS, rows), "sold"), ALL, "problem.id=order_id", *split
    )
    url = sqlite_table("b.db", COLUMNS, shuffled(rows))
    by_size = f"{ALL} ORDER BY size; -- by size"
    second = prepared(*table(url, "sold"), by_size, "problem.id=order_id", *split)
    assert first.digest == second.digest
    assert sum(first.examples.values()) == 150
    if split:
        assert max(ids_of(first.splits["train"])) < min(ids_of(first.splits["validation"]))


def test_a_serial_key_is_an_id_and_gives_the_splits_of_an_exported_file():
    rows = [(n + 1, n % 7 / 2, "ny"[n % 2]) for n in range(60)]
    url = sqlite_table("x.db", "instant, x, y", shuffled(rows))
    file = save_table("x.csv", [dict(zip(("instant", "x", "y"), row, strict=True)) for row in rows])
    fetched, read = prepared(*table(url, "y"), ALL), prepared(*table(file, "y"))
    assert fetched.features.id_columns == ("instant",)
    assert ids_of(fetched.splits["validation"]) == ids_of(read.splits["validation"])


def test_rows_are_cached_until_they_are_refreshed():
    command = ["prepare", *table(sqlite_table("x.db", COLUMNS, sales()), "sold"), ALL]
    assert "Fetching" in tpuexp(*command).succeeded().out
    sqlite_table("x.db", COLUMNS, sales(150))
    again = tpuexp(*command).succeeded()
    said = " ".join((again.out + again.err).split())
    for words in ("120 rows", "from the cache", "has changed since", "problem.snapshot"):
        assert words in said
    assert "Fetching" not in said
    assert "query.parquet" not in said
    assert "150 rows" in tpuexp(*command, "problem.snapshot=2").succeeded().out
    assert "120 rows" in tpuexp(*command).succeeded().out
    assert "SELECT * FROM t" in " ".join(tpuexp("cache", "queries").out.split())
    tpuexp("cache", "queries", "--clear").succeeded()
    assert "150 rows" in tpuexp(*command).succeeded().out


@pytest.mark.parametrize(
    ("sql", "words"),
    [
        ("DELETE FROM t", "read-only"),
        ("SELECT * FROM t; DROP TABLE t", "one SELECT"),
        ("VACUUM INTO 'data/copy.db'", "read-only"),
        ("SELECT nope FROM t", "no such column: nope"),
        ("SELECT * FROM t WHERE 0", "no rows"),
    ],
)
def test_a_bad_statement_is_refused_and_changes_nothing(sql, words):
    Path("data").mkdir()
    url = sqlite_table("data/x.db", COLUMNS, sales())
    before = Path("data/x.db").read_bytes()
    tpuexp("prepare", *table(url, "sold"), f"problem.query={sql}").refused(words)
    assert [file.name for file in Path("data").iterdir()] == ["x.db"]
    assert Path("data/x.db").read_bytes() == before


def test_a_plain_path_to_a_database_is_refused_with_its_url():
    sqlite_table("x.db", COLUMNS, sales())
    tpuexp("prepare", *table("x.db", "sold")).refused(f"sqlite:///{Path.cwd()}/x.db")


def test_nothing_is_made_beside_a_database_or_in_place_of_one():
    Path("data").mkdir()
    tpuexp("prepare", *table("sqlite:///data/a?#.db", "sold"), ALL).refused("no file", "a?#.db")
    url = sqlite_table("data/a?#.db", COLUMNS, sales())
    with closing(sqlite3.connect("data/a?#.db")) as connection:
        connection.execute("PRAGMA journal_mode = WAL")
    assert sum(prepared(*table(url, "sold"), ALL).examples.values()) == 120
    assert [file.name for file in Path("data").iterdir()] == ["a?#.db"]
    with closing(sqlite3.connect("data/a?#.db")) as writer:
        writer.execute("DELETE FROM t WHERE order_id >= '0100'")
        writer.commit()
        assert (
            sum(prepared(*table(url, "sold"), ALL, "problem.snapshot=2").examples.values()) == 100
        )


def test_init_prints_an_experiment_that_reads_the_same_queries():
    url = sqlite_table("x.db", COLUMNS, sales())
    queries = [
        f"{ALL} WHERE order_id < '0080'",
        "problem.validation_query=SELECT * FROM t WHERE order_id BETWEEN '0080' AND '0109'",
        "problem.test_query=SELECT order_id, size, colour, day FROM t ORDER BY 1 DESC LIMIT 10",
    ]
    printed = tpuexp("init", url, *queries).succeeded().out
    assert yaml.safe_load(printed)["problem"]["target"] == "sold"
    assert "parquet" not in printed
    data = prepared(f"experiment={write('my.yaml', printed)}")
    assert data.examples == {"train": 80, "validation": 30, "test": 10}
    assert ids_of(data.splits["test"]) == [f"{n:04d}" for n in range(119, 109, -1)]


def test_a_forecast_takes_its_order_from_the_time_or_from_the_query():
    rows = [(shop, day, size + len(shop)) for shop in ("a", "bb") for _, size, _, day, _ in sales()]
    urls = [sqlite_table(f, "shop, day, y", r) for f, r in [("a.db", rows), ("b.db", rows[::-1])]]
    forecast = ["problem=forecast", "problem.target=y", "problem.window=2"]
    by_day = [*forecast, "problem.group=shop", f"{ALL} ORDER BY day"]
    assert len({prepared(*by_day, f"problem.path={url}").digest for url in urls}) == 1

    undated = [*forecast, f"problem.path={urls[1]}"]
    query = "problem.query=SELECT y FROM t WHERE shop = 'a'"
    tpuexp("prepare", *undated, query).refused("ORDER BY", "problem.time")
    stamped = "problem.query=SELECT y, '2024-01-01' AS loaded FROM t ORDER BY day"
    tpuexp("prepare", *undated, stamped).refused("selects no date")
    train = prepared(*undated, f"{query} ORDER BY day").splits["train"]
    assert list(stored_numbers(train, "y")[:4, 0]) == [1.5, 2.0, 2.5, 3.0]


def test_a_run_keeps_its_rows_and_predict_reads_the_current_ones(own_cache):
    url = sqlite_table("x.db", COLUMNS, sales())
    command = [*table(url, "sold"), f"{ALL} WHERE size < 99", *QUICK, "out=run"]
    tpuexp(*command).succeeded()
    newest = "problem.query=SELECT order_id, size, colour, day FROM t ORDER BY day DESC LIMIT 3"
    for first, ids in ((200, ["0204", "0203", "0202"]), (300, ["0304", "0303", "0302"])):
        sqlite_table("x.db", COLUMNS, sales(5, first))
        tpuexp("predict", "run", url, newest, "-o", "p.csv").succeeded()
        assert [row["order_id"] for row in rows_of("p.csv")] == ids
    assert len(list(own_cache.glob("queries-*/*/query.parquet"))) == 1

    tpuexp("predict", "run", ALL, "-o", "p.csv").succeeded()
    assert [row["order_id"] for row in rows_of("p.csv")] == [f"030{n}" for n in range(5)]

    without_ids = "problem.query=SELECT size, colour, day FROM t"
    ended = tpuexp("predict", "run", without_ids, "-o", "p.csv").succeeded()
    assert "no ORDER BY" in " ".join((ended.out + ended.err).split())
    save_table("new.csv", [{"order_id": "9", "size": 1, "colour": "r", "day": "2024-01-01"}])
    tpuexp("predict", "run", "new.csv", "-o", "p.csv").succeeded()
    assert len(rows_of("p.csv")) == 1
    tpuexp("predict", "run", "new.csv", newest, "-o", "p.csv").refused("needs a database")

    tpuexp("cache", "shards", "--clear").succeeded()
    assert '"examples": 24' in tpuexp("evaluate", "run", "--json").succeeded().out
    assert "has ended already" in tpuexp(*command).succeeded().out
    tpuexp("export", "run", "--format", "savedmodel", "-o", "exported").succeeded()
    assert not files_with("size < 99", "exported")
