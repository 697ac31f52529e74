"""Google's own clients, against a stand-in on loopback."""

import datetime
from decimal import Decimal

import pyarrow as pa
import pytest

from tpuexp import load

from commands import QUICK, prepared, rows_of, tpuexp
from made_tables import stored_numbers, table

pytestmark = [pytest.mark.extras, pytest.mark.usefixtures("own_cache")]

NAME, COUNT = "my-project.shop.sales", 300
TABLE = table(f"bq://{NAME}", "sold")
SQL = "SELECT * FROM `shop.sales` WHERE region IN ('NA', 'EU')"
QUERY = (*table("bq://my-project", "sold"), f"problem.query={SQL}")


def sales():
    start = datetime.datetime(2024, 1, 1, tzinfo=datetime.UTC)
    rows = [
        {
            "order_id": f"{n:04d}",
            "price": Decimal(n % 41) / 8,
            "region": ["NA", "EU", "AS"][n % 3],
            "tags": ["new", "cheap", "rare"][n % 2 : 1 + n % 3],
            "buyer": {"age": 20 + n % 37, "member": n % 5 == 0},
            "at": start + datetime.timedelta(hours=n),
            "sold": n * n % 7 < 2,
        }
        for n in range(COUNT)
    ]
    found = pa.Table.from_pylist(rows)
    waits = pa.array([(0, n % 29, 0) for n in range(COUNT)], pa.month_day_nano_interval())
    found = found.set_column(1, "price", found["price"].cast(pa.decimal128(38, 9)))
    return found.append_column("wait", waits)


@pytest.fixture
def server(monkeypatch):
    from bigquery_server import bigquery_stand_in

    with bigquery_stand_in() as server:
        for name, value in server.variables.items():
            monkeypatch.setenv(name, value)
        server.tables[NAME] = server.queries[SQL] = sales()
        yield server


def selected(server):
    return list(server.sessions[-1].read_session.read_options.selected_fields)


def test_a_table_keeps_its_types_and_splits_however_the_streams_share_it(server):
    data = prepared(*TABLE)
    assert {name: feature.name for name, feature in data.features.inputs.items()} == {
        "price": "number",
        "region": "category",
        "tags": "set",
        "buyer.age": "number",
        "buyer.member": "binary",
        "at": "date",
        "wait": "number",
    }
    assert sorted(server.reads) == [(0, 0), (1, 0), (2, 0)]
    assert stored_numbers(data.splits["train"], "price").max() == 5
    server.seed = 1
    assert prepared(*TABLE, "problem.snapshot=again").digest == data.digest
    assert (len(server.sessions), server.jobs) == (2, {})


def test_only_the_columns_that_are_used_are_read(server):
    prepared(*TABLE, "problem.inputs=[price,buyer.age]")
    data = prepared(*TABLE, "problem.inputs=[price,buyer.age]", "problem.features.tags.type=set")
    assert selected(server) == ["order_id", "price", "buyer", "sold"]
    assert data.features.id_columns == ("order_id",)
    prepared(*TABLE, "problem.ignore=[tags,at,buyer.age,order_id]")
    assert selected(server) == ["price", "region", "buyer", "sold", "wait"]
    tpuexp("prepare", *TABLE, "problem.inputs=prise").refused("Did you mean price?")
    assert len(server.sessions) == 2
    tpuexp(*TABLE, "problem.inputs=choice([price],[region])", "-m").refused("cannot be swept")


def test_a_query_says_its_bytes_before_it_runs_and_runs_once(server, notices):
    said_before = []
    server.on_job = lambda: said_before.extend(notices)
    for _ in range(2):
        assert sum(prepared(*QUERY).examples.values()) == COUNT
    assert any(f"will process {sales().nbytes:,} bytes" in text for text in said_before)
    assert len(server.jobs) == 1


def test_even_printing_the_config_says_what_its_query_costs(server):
    ended = tpuexp(*QUERY, "--cfg", "job").succeeded()
    assert "will process" in ended.err
    assert "will process" not in ended.out


def test_a_view_is_queried_for_the_columns_that_are_used(server):
    server.views.add(NAME)
    prepared(*TABLE, "problem.inputs=at")
    (job,) = server.jobs.values()
    sql = f"SELECT `order_id`, `at`, `sold` FROM `{NAME}`"
    assert job["configuration"]["query"]["query"] == sql


def test_mistakes_are_named_and_no_job_runs(server):
    project = table("bq://my-project", "sold")
    tpuexp("prepare", *project, "problem.query=DELETE FROM t WHERE true").refused("one SELECT")
    tpuexp("prepare", *project, "problem.query=SELECT nope").refused("Unrecognized name: nope")
    tpuexp("prepare", *table("bq://my-project.shop.nope", "sold")).refused("Not found: Table")
    assert not server.jobs


def test_credentials_that_cannot_be_found_are_named(monkeypatch):
    monkeypatch.delenv("BIGQUERY_EMULATOR_HOST", raising=False)
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", "absent.json")  # it looks no further
    tpuexp("prepare", *TABLE).refused("absent.json", "gcloud auth")


def test_a_broken_stream_resumes_at_its_offset(server):
    from grpc import StatusCode

    whole = prepared(*TABLE)
    faults = {(1, 50): StatusCode.UNAVAILABLE}
    server.fault = lambda *place: faults.pop(place, None)
    assert prepared(*TABLE, "problem.snapshot=again").digest == whole.digest
    assert (1, 50) in server.reads


@pytest.mark.parametrize(
    ("status", "words"),
    [("UNAVAILABLE", "was lost"), ("INTERNAL", "the stream broke"), ("OK", "250 of its 300 rows")],
)
def test_a_stream_that_stays_broken_never_gives_a_short_table(
    server, own_cache, monkeypatch, status, words
):
    from grpc import StatusCode

    monkeypatch.setattr("tpuexp.registry.databases.bigquery.RETRY_SECONDS", 0.01)
    server.fault = lambda *place: StatusCode[status] if place == (1, 50) else None
    tpuexp("prepare", *QUERY).refused(words)
    assert len(server.jobs) == 1
    assert not list(own_cache.glob("queries-*/*/*"))


def test_init_and_predict_take_a_table_or_a_sorted_query(server, capsys):
    assert f"path: bq://{NAME}" in tpuexp("init", f"bq://{NAME}", "--target=sold").succeeded().out
    tpuexp(*TABLE, "problem.inputs=price", *QUICK, "out=run").succeeded()
    tpuexp("predict", "run", f"bq://{NAME}", "-o", "p.csv").succeeded()
    ids = sales()["order_id"].to_pylist()
    assert sorted(row["order_id"] for row in rows_of("p.csv")) == ids

    server.queries[sql := f"{SQL} ORDER BY order_id"] = sales()
    predictions = load("run").predict("bq://my-project", query=sql, frame=True)
    assert list(predictions["order_id"]) == ids
    assert predictions["sold"].dtype == bool
    assert "will process" in capsys.readouterr().err
