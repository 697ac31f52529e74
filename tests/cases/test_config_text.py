"""The user's text stays text, and a config that is too deep or too large is refused for that."""

import sys
from pathlib import Path

import pytest
import yaml

from commands import QUICK, composed, finish, start, tpuexp, write
from made_tables import save_table, table

NAMES = [r"\${oc.env:HOME}", r"\\${seed}", "${oc.env:HOME}", "a\\\\\\${"]


def rows_with(column):
    return [{column: "pq"[n % 2], "x": n % 7 + 0.5, "other": n % 5 + 0.5} for n in range(40)]


@pytest.mark.parametrize("name", NAMES)
def test_a_column_named_like_a_variable_stays_a_name(name):
    save_table("t.csv", rows_with(name))
    write("mine.yaml", tpuexp("init", "t.csv", "--target", name).succeeded().out)
    assert composed("experiment=mine.yaml").experiment.problem.target == name
    assert composed(*table("t.csv", name)).experiment.problem.target == name


def test_an_override_of_init_is_escaped_once():
    for file in ("t.csv", "x${y}.csv"):
        save_table(file, rows_with("y"))
    ended = tpuexp("init", "t.csv", "--target", "y", "problem.test_path=x${y}.csv").succeeded()
    write("mine.yaml", ended.out)
    assert Path(composed("experiment=mine.yaml").experiment.problem.test_path).name == "x${y}.csv"


def test_the_log_spells_out_an_escape_code():
    rows = [{"x": n % 7 + 0.5, "y": ["\x1b[2Jred", "blue", "green"][n % 3]} for n in range(40)]
    tpuexp(*table(save_table("t.csv", rows), "y"), *QUICK, "out=run").succeeded()
    log = Path("run/train.log").read_text()
    assert "\x1b" not in log and r"\x1b[2Jred" in log


def laughs(value_of, first="ha"):
    """Forty values, each of which refers to the one before it more than once."""
    values = {"k0": first} | {f"k{n + 1}": value_of(f"k{n}") for n in range(40)}
    return yaml.safe_dump(values, sort_keys=False)


EXPANDING = {
    "text": laughs(lambda key: f"${{{key}}}" * 3),
    "lists": laughs(lambda key: [f"${{{key}}}"] * 2),
    "empty text by a resolver": laughs(lambda key: f"${{oc.select:{key},x}}" * 2, first=""),
    "computed keys": laughs(lambda key: f"${{${{names.{key}}}}}" * 2)
    + yaml.safe_dump({"names": {f"k{n}": f"k{n}" for n in range(40)}}),
}


@pytest.mark.parametrize(
    "kind", ["text", *(pytest.param(k, marks=pytest.mark.slow) for k in list(EXPANDING)[1:])]
)
def test_interpolations_that_multiply_are_refused(kind):
    write("mine.yaml", EXPANDING[kind])
    # In a process with a limit, since without the check it would take all memory or never end.
    limited = "import resource; resource.setrlimit(resource.RLIMIT_CPU, (15, 15)); import runpy;"
    command = [sys.executable, "-c", f"{limited} runpy.run_module('tpuexp')"]
    finish(start("experiment=mine.yaml", command=command)).refused("expand to over", "mine.yaml")


def indented(depth):
    return "".join(f"{' ' * level}a:\n" for level in range(depth))


@pytest.mark.parametrize(
    "text",
    [
        pytest.param(indented(150), id="sections"),
        pytest.param(indented(1500)[:900_000], id="more sections than the stack holds"),
        pytest.param("seed: " + "[" * 150 + "]" * 150, id="lists"),
        pytest.param("seed: " + "${a." * 400 + "b" + "}" * 400, id="interpolations"),
    ],
)
def test_a_deeply_nested_file_is_refused_for_that(text):
    write("mine.yaml", text)
    tpuexp("experiment=mine.yaml").refused("mine.yaml", "nested over")


@pytest.mark.parametrize(
    "argument",
    [
        "seed=" + "[" * 400 + "]" * 400,
        "seed='" + "${a." * 400 + "b" + "}" * 400 + "'",
        "a." * 400 + "b=1",
    ],
    ids=["lists", "interpolations", "key"],
)
def test_a_deeply_nested_override_is_refused_for_that(argument):
    tpuexp(argument).refused("nested")


def test_sets_that_inherit_from_each_other_are_named():
    write("conf/hparams/hen.yaml", "defaults: [egg]")
    write("conf/hparams/egg.yaml", "defaults: [hen]")
    tpuexp("hparams=hen").refused("conf/hparams/", "inherits from itself")
