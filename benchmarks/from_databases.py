"""Compares Adult from every kind of source, and measures the memory of reading PostgreSQL.

python benchmarks/from_databases.py adult ASSETS POSTGRES_URL
python benchmarks/from_databases.py memory POSTGRES_URL [ROWS ...]

Both create a database on that server, and drop it at the end.
"""

import os
import runpy
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import adbc_driver_postgresql.dbapi
import adbc_driver_sqlite.dbapi
import psycopg
from pyarrow import csv, parquet

import tpuexp
from tpuexp.runs.run_folder import RunFolder

STAND_IN = Path(__file__).parents[1] / "tests" / "support" / "bigquery_server.py"
ADULT = {"problem": "table", "problem.target": "income", "hparams.epochs": 2}
EVENTS = """
    CREATE UNLOGGED TABLE events_{rows} AS
    SELECT sin(n) AS x, 'v' || n::bigint * 7919 % 100 AS kind, sin(n) + random() > 0.5 AS target
    FROM generate_series(1, {rows}) n
"""


@contextmanager
def scratch_database(server: str) -> Iterator[str]:
    name = f"tpuexp_benchmark_{secrets.token_hex(4)}"
    with psycopg.connect(server, autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name}")
        try:
            yield urlsplit(server)._replace(path=f"/{name}").geturl()
        finally:
            connection.execute(f"DROP DATABASE {name} WITH (FORCE)")


def compare_adult(assets: Path, postgres: str, folder: Path) -> None:
    """Train on each source. Two more split seeds on the CSV file show how large the noise is."""
    file = assets / "data" / "adult" / "train.csv"
    missing = csv.ConvertOptions(null_values=["", "?"], strings_can_be_null=True)
    table = csv.read_csv(file, convert_options=missing)
    parquet.write_table(table, folder / "adult.parquet")
    for connection in (
        adbc_driver_sqlite.dbapi.connect(str(folder / "adult.db"), autocommit=True),
        adbc_driver_postgresql.dbapi.connect(postgres, autocommit=True),
    ):
        with connection, connection.cursor() as cursor:
            cursor.adbc_ingest("adult", table)
    query = {"problem.query": "SELECT * FROM adult"}
    sources: dict[str, dict[str, object]] = {
        "CSV": {"problem.path": file},
        "Parquet": {"problem.path": folder / "adult.parquet"},
        "pandas": {"problem.path": table.to_pandas()},
        "SQLite": {"problem.path": f"sqlite:///{folder}/adult.db", **query},
        "PostgreSQL": {"problem.path": postgres, **query},
        "BigQuery stand-in": {"problem.path": "bq://project.census.adult"},
        **{f"CSV, split {n}": {"problem.path": file, "problem.split_seed": n} for n in (1, 2)},
    }
    os.environ["TPUEXP_CACHE"] = str(folder / "cache")
    with runpy.run_path(str(STAND_IN))["bigquery_stand_in"]() as server:
        server.tables["project.census.adult"], server.rows_a_message = table, 1000
        os.environ.update(server.variables)
        runs = {
            name: tpuexp.run({**ADULT, **source, "out": folder / f"run-{number}"})
            for number, (name, source) in enumerate(sources.items())
        }
    for name, run in runs.items():
        verdict = "the same" if feature_types(run) == feature_types(runs["CSV"]) else "DIFFERENT"
        digest = RunFolder(run.folder).manifest["data"]["digest"][:8]
        print(f"{name:<18} features {verdict}, data {digest}, {run.metric} {run.value:.4f}")


def feature_types(run: tpuexp.Run) -> list[tuple[str, str]]:
    features = RunFolder(run.folder).features()
    return [(name, feature.name) for name, feature in features.all.items()]


def measure_memory(postgres: str, rows: int, folder: Path) -> float:
    """Return the peak megabytes of a whole `tpuexp prepare`, from an empty cache."""
    with psycopg.connect(postgres, autocommit=True) as connection:
        connection.execute(EVENTS.format(rows=rows))
    problem = [f"problem.path={postgres}", f"problem.query=SELECT * FROM events_{rows}"]
    command = ["tpuexp", "prepare", "problem=table", "problem.target=target", *problem]
    process = subprocess.Popen(
        [sys.executable, "-m", *command],
        env=os.environ | {"TPUEXP_CACHE": f"{folder}/cache-{rows}"},
        stdout=subprocess.DEVNULL,
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("tpuexp prepare failed")
    seconds, megabytes = usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024
    print(f"{rows:>12,} rows: {seconds:6.1f} CPU seconds, {megabytes:,.0f} MB")
    return megabytes


def main(arguments: list[str], folder: Path) -> None:
    match arguments:
        case ["adult", assets, server]:
            with scratch_database(server) as postgres:
                compare_adult(Path(assets), postgres, folder)
        case ["memory", server, *sizes]:
            with scratch_database(server) as postgres:
                counts = map(int, sizes or (1_000_000, 10_000_000))
                peaks = [measure_memory(postgres, rows, folder) for rows in counts]
            print(f"The last took {peaks[-1] / peaks[0]:.2f} times the memory of the first.")
        case _:
            sys.exit(__doc__)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="tpuexp-benchmark-") as scratch:
        main(sys.argv[1:], Path(scratch))
