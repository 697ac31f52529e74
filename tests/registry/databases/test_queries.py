"""What needs no driver: the command line, URLs, and the choice of columns."""

import sys
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tpuexp import install_command
from tpuexp.config.composition import compose
from tpuexp.config.experiment import entry_from_config
from tpuexp.config.hydra_app import create_hydra
from tpuexp.config.overrides import Overrides
from tpuexp.registry.databases.queries import Query, Selection

from commands import tpuexp
from made_tables import table


def problem_of(*arguments):
    composition = compose(create_hydra().config_loader, Overrides.parse(arguments))
    return entry_from_config("problem", composition.config["problem"])


@settings(max_examples=6)
@given(st.text("ab ,'\"`*()=[]{}\\$%;:\n花", max_size=20))
@example("""a, count(*) AS "n (all)", b = 'x,y' FROM t\nWHERE c LIKE '\\_%' OR d = '${HOME}'""")
def test_sql_needs_no_quoting_for_hydra(text):
    sql = f"SELECT {text}"
    assert problem_of(*table("bq://p", "y"), f"problem.query={sql}").query == sql


@pytest.mark.parametrize(
    ("sql", "is_sorted"),
    [
        ("SELECT * FROM t order\n by (a)", True),
        ("SELECT ')' FROM t ORDER BY a LIMIT 5", True),
        ("SELECT rank() OVER (ORDER BY a) FROM t", False),
        ("SELECT 'order by' FROM t -- ORDER BY a", False),
    ],
)
def test_only_an_outer_order_by_sorts_the_result(sql, is_sorted):
    assert Query("bq://p", sql).has_order_by is is_sorted


def test_a_selection_matches_names_as_a_table_does():
    columns = ["Age", "address", "a,b", "notes", "y"]
    selection = Selection(("age", "address.city", "a,b"), required=("y",))
    assert selection.among(columns) == ["Age", "address", "a,b", "y"]
    assert Selection(required=("y",), ignored=("notes", "age")).among(columns) == [
        "address",
        "a,b",
        "y",
    ]


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://me:hunter2@host/db",
        "postgresql://me@host/db?password=hunter2",
        "postgresql://me:hunter2@host/db?password=hunter2",
    ],
)
def test_a_password_is_in_no_copy_of_the_config(url):
    arguments = [*table(url, "y"), f"problem.test_path={url}", "problem.query=SELECT 1"]
    problem = problem_of(*arguments)
    assert problem.path == problem.test_path == "postgresql://me@host/db"
    assert "hunter2" not in f"{problem} {problem.to_config()} {Overrides.parse(arguments).typed}"


def test_an_sqlite_file_is_saved_with_its_absolute_path():
    assert problem_of(*table("sqlite:///a b.db", "y")).path == f"sqlite:///{Path.cwd()}/a b.db"


@pytest.mark.parametrize(
    ("path", "query", "words"),
    [
        ("sqlite:///x.db", [], ["needs problem.query", "SELECT"]),
        ("x.db", ["problem.query=SELECT 1"], ["needs a database", "sqlite:///FILE"]),
        ("bq://p.d.t", ["problem.query=SELECT 1"], ["bq://PROJECT."]),
        ("mysql+pymysql://me:pw@host/db", [], ["and not mysql."]),
        ("bq://p.d", [], ["bq://PROJECT.DATASET.TABLE"]),
    ],
)
def test_a_path_and_a_query_that_do_not_go_together_are_refused(path, query, words):
    tpuexp("prepare", *table(path, "y"), *query).refused(*words)


@pytest.mark.parametrize(
    ("url", "extra", "package"),
    [
        ("sqlite:///x.db", "sqlite", "adbc_driver_sqlite.dbapi"),
        ("postgresql://127.0.0.1:9/x", "postgres", "adbc_driver_postgresql.dbapi"),
        ("bq://p", "bigquery", "google.auth"),
    ],
)
def test_a_missing_extra_is_named(monkeypatch, url, extra, package):
    monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.delitem(sys.modules, f"tpuexp.registry.databases.{extra}", raising=False)
    ended = tpuexp("prepare", *table(url, "y"), "problem.query=SELECT 1")
    ended.refused(install_command(extra))
