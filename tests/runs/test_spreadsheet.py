import csv
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from tpuexp.runs.spreadsheet import write_csv


def written(*cells, **options):
    write_csv(Path("file.csv"), [[*cells, "end"]], **options)
    with Path("file.csv").open(encoding="utf-8", newline="") as file:
        (row,) = csv.reader(file)
    return row[:-1]


@given(st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\0"))))
@example(["a\rb", 'c"\n,'])
def test_any_text_reads_back(cells):
    assert written(*cells, verbatim=True) == cells


@pytest.mark.parametrize("cell", ["=1+1", "+a", "-1+2", "@SUM(A1)", "\t=1", " =1"])
def test_a_formula_is_escaped(cell):
    assert written(cell) == [f"'{cell}"]


def test_a_number_is_not_escaped():
    assert written("-1", "+1.5e-3", -2, "a=b") == ["-1", "+1.5e-3", "-2", "a=b"]


def test_a_failure_halfway_leaves_the_old_file():
    def rows():
        yield ["new"]
        raise RuntimeError

    written("old")
    with pytest.raises(RuntimeError):
        write_csv(Path("file.csv"), rows())
    assert [path.read_text() for path in Path().glob("*.csv")] == ["old,end\n"]
