"""A run that trained on the validation split is marked wherever its scores are shown."""

import json
import re
import shutil
from pathlib import Path

import pytest

import tpuexp as library

from commands import QUICK, tpuexp


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compared")
    tpuexp(*QUICK, f"out={folder}/honest").succeeded()
    tpuexp(*QUICK, "problem.train_on_validation=true", f"out={folder}/final").succeeded()
    return folder


@pytest.fixture(autouse=True)
def runs(trained):
    shutil.copytree(trained, ".", dirs_exist_ok=True)


def test_a_comparison_marks_it_and_does_not_rank_it():
    tpuexp("report", "honest", "final").succeeded()
    page = Path("report.html").read_text()
    sortable = re.findall(r'<table class="sortable".*?</table>', page, re.DOTALL)
    assert len(sortable) == 1 and "honest" in sortable[0] and "final" not in sortable[0]
    assert "<td>final (trained on validation)</td>" in page
    figures = map(json.loads, re.findall(r'<script type="application/json">(.*?)</script>', page))
    names = [[trace["name"] for trace in figure["data"]] for figure in figures]
    assert names == [["honest"], ["honest"], ["honest", "final"]]  # the last is the training loss


@pytest.mark.parametrize("name", ["honest", "final"])
def test_a_notebook_and_watch_mark_it(name):
    assert ("trained on" in library.load(name)._repr_html_()) == (name == "final")
    assert ("trained on" in tpuexp("watch", name, "--once").succeeded().out) == (name == "final")
    assert ("trained on" in repr(library.load(name))) == (name == "final")
