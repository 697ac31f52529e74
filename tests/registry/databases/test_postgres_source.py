import datetime
import json
import signal
from urllib.parse import urlsplit

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from commands import QUICK, composed, finish, prepared, rows_of, start, tpuexp, wait_until, write
from databases import cutting_proxy, files_with, new_database, run_sql
from made_tables import table

pytestmark = [pytest.mark.extras, pytest.mark.usefixtures("own_cache")]

ALL = "problem.query=SELECT * FROM t"


@pytest.fixture(scope="module")
def url():
    url = new_database()
    run_sql(
        url,
        "CREATE TABLE t AS SELECT n AS id, sin(n) AS x, sin(n) + cos(7 * n) > 0 AS y "
        "FROM generate_series(1, 100) n",
        "CREATE SEQUENCE counter",
        "CREATE TYPE grade AS ENUM ('1', '2')",
    )
    return url


def test_columns_keep_their_types(url, own_cache):
    columns = {
        "(n / 4.0)::numeric(6, 2)": 0.25,
        "NULLIF(n, 1) + 'NaN'::numeric": None,
        "(9007199254740992 + n)::numeric": 9007199254740993,
        "1e20::numeric + n": "100000000000000000001",
        "(n * 1.5)::money": 1.5,
        "'00000000-0000-0000-0000-00000000000a'::uuid": "00000000-0000-0000-0000-00000000000a",
        "jsonb_build_object('a', n)": '{"a": 1}',
        "(n % 2 + 1)::text::grade": "2",
        "ARRAY[n, 0.5]": [1.0, 0.5],
        "ARRAY['1'::grade]": ["1"],
        "'2024-01-01 09:00+09'::timestamptz": datetime.datetime(2024, 1, 1, tzinfo=datetime.UTC),
        "'infinity'::date": None,
        "n * interval '1 minute'": 60.0,
        "'10.0.0.1'::inet": "10.0.0.1/32",
        "'NA'::char(4)": "NA",
    }
    selected = ", ".join(f'{value} AS "same ""name"""' for value in columns)
    sql = f"SELECT id, x, y, {selected} FROM t, LATERAL (SELECT id AS n) AS own"
    prepared(*table(url, "y"), f"problem.query={sql}", "problem.inputs=x")
    found = pq.read_table(next(own_cache.glob("queries-*/*/query.parquet")))
    assert [column[0].as_py() for column in found.columns[3:]] == list(columns.values())
    assert pa.types.is_dictionary(found.schema.types[10])


@pytest.mark.parametrize(
    ("sql", "words"),
    [
        ("DELETE FROM t RETURNING *", "read-only"),
        ("WITH gone AS (DELETE FROM t RETURNING *) SELECT * FROM gone", "read-only"),
        ("SELECT *, nextval('counter') FROM t", "in a read-only transaction"),
        ("SELECT nope FROM t", 'column "nope" does not exist'),
        ("SELECT n, 1 / (90000 - n) AS y FROM generate_series(1, 90000) n", "division by zero"),
    ],
)
def test_a_bad_statement_is_refused_and_changes_nothing(url, own_cache, sql, words):
    ended = tpuexp("prepare", *table(url, "y"), f"problem.query={sql}").refused(words)
    assert "Trying again" not in ended.out + ended.err
    assert run_sql(url, "SELECT count(*), (SELECT is_called FROM counter) FROM t") == [(100, False)]
    assert not list(own_cache.glob("queries-*/*/*"))


def test_a_dropped_connection_is_retried_and_then_named(url, own_cache, monkeypatch, notices):
    monkeypatch.setattr("tpuexp.registry.databases.snapshots.RETRY_SECONDS", (0, 0))
    monkeypatch.setattr("tpuexp.registry.databases.postgres._BATCH_BYTES", 10_000)
    columns = "n % 9 AS x, n % 2 AS y, repeat('a', 500)"
    query = f"problem.query=SELECT {columns} FROM generate_series(1, 4000) n"
    with cutting_proxy(url, after=1_000_000, times=5) as cut:
        tpuexp("prepare", *table(cut, "y"), query).refused("was lost", "No rows were kept")
        assert not list(own_cache.glob("queries-*/*/*"))
        assert sum(prepared(*table(cut, "y"), query).examples.values()) == 4000
    assert sum("Trying again" in text for text in notices) == 4


@pytest.mark.parametrize(
    "wrong", [":hunter2%zz@{place}", "@{place}?password=hunter2", ":hunter2@[::1/x"]
)
def test_a_refused_connection_shows_no_password(url, monkeypatch, wrong):
    monkeypatch.setenv("HYDRA_FULL_ERROR", "1")
    path = f"postgresql://{urlsplit(url).username}" + wrong.format(place=url.rpartition("@")[2])
    ended = tpuexp("prepare", *table(path, "y"), ALL)
    assert ended.code == 2
    assert "Cannot read the query" in ended.err
    assert "hunter2" not in ended.out + ended.err


def test_ctrl_c_cancels_the_query(url):
    sleeping = (
        "SELECT count(*) FROM pg_stat_activity "
        "WHERE wait_event = 'PgSleep' AND datname = current_database()"
    )
    process = start("prepare", *table(url, "y"), "problem.query=SELECT pg_sleep(600)::text AS y")
    wait_until(lambda: run_sql(url, sleeping) == [(1,)], process)
    process.send_signal(signal.SIGINT)
    assert finish(process).code == 130
    wait_until(lambda: run_sql(url, sleeping) == [(0,)])


def test_printed_configs_have_no_password(url):
    password, arguments = urlsplit(url).password, [*table(url, "y"), ALL]
    section = {"name": "table", "path": url, "target": "y", "query": "SELECT * FROM t"}
    in_file = f"experiment={write('my.yaml', json.dumps({'problem': section}))}"
    for command in (
        [*arguments, "--cfg", "all"],
        [*arguments, "--cfg", "job"],
        [in_file, "--cfg", "all"],
        [in_file, "--info", "config"],
        ["init", url, ALL],
        ["submit", "tony", in_file, "--dry-run"],
    ):
        ended = tpuexp(*command).succeeded()
        assert "127.0.0.1" in ended.out
        assert password not in ended.out + ended.err
    assert password not in str(composed(*arguments).detached().unresolved)


@pytest.mark.reports
def test_a_sweep_runs_its_query_once_and_saves_no_password(
    url, worker_thread, monkeypatch, notices
):
    password = urlsplit(url).password
    command = [*table(url, "y"), ALL, *QUICK, "hparams.learning_rate=0.1,0.01", "out=sweep", "-m"]
    ended = tpuexp(*command).succeeded()
    assert sum(text.startswith("Fetching") for text in notices) == 1
    assert "To repeat the best trial" in ended.out

    predict = ["predict", "sweep", f"{ALL} ORDER BY id DESC", "--average=2", "-o", "p.csv"]
    monkeypatch.delenv("PGPASSWORD", raising=False)
    tpuexp(*predict).refused("PGPASSWORD")
    monkeypatch.setenv("PGPASSWORD", password)
    assert tpuexp(*predict).succeeded().out.count("Fetching the rows") == 1
    assert [row["id"] for row in rows_of("p.csv")] == [str(n) for n in range(100, 0, -1)]
    monkeypatch.delenv("PGPASSWORD")
    later = [*table(url, "y"), f"{ALL} WHERE id > 20", *QUICK, "hparams.initial_weights=sweep/best"]
    assert sum(prepared(*later).examples.values()) == 80
    assert password not in ended.out + ended.err
    assert not files_with(password, ".")
