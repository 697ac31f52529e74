"""docs/api.md, which docs/make_api.py writes from the docstrings."""

import runpy
from types import SimpleNamespace

import pytest

import tpuexp

from commands import ROOT


@pytest.fixture(scope="module")
def make_api():
    return SimpleNamespace(**runpy.run_path(str(ROOT / "docs/make_api.py")))


def test_the_page_is_up_to_date(make_api):
    is_current = make_api.PAGE.read_text(encoding="utf-8") == make_api.page()
    assert is_current, "docs/api.md is stale. Run `python docs/make_api.py`."


def test_every_public_name_is_described(make_api):
    definitions = [each for section in make_api.sections().values() for each in section]
    assert set(tpuexp.__all__) <= {each.name for each in definitions}
    assert [each.name for each in definitions if not each.docstring] == []


def test_examples_become_code_blocks_and_arguments_become_lists(make_api):
    docstring = "Add.\n\n    x = 1\n\n    add(x)\n\nArgs:\n    x: A number,\n        not text."
    assert make_api.markdown(docstring) == (
        "Add.\n\n```python\nx = 1\n\nadd(x)\n```\n\nArgs:\n\n- `x`: A number,\n    not text."
    )
