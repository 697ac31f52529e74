from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from tpuexp.config.interpolation import escape_interpolation, unescape_interpolation
from tpuexp.config.overrides import Overrides, format_value, parse_value, swept_values
from tpuexp.config.yaml_files import read_yaml, to_dict, to_yaml

from commands import composed, write

names = st.text(st.characters(codec="utf-8", exclude_categories=["Cc"], exclude_characters=","))
values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | names.filter(lambda text: "${" not in text),
    st.lists,
    max_leaves=4,
)


@given(values)
@example("007")
@example("true")
@example("a\\")
def test_a_formatted_value_parses_back_unchanged(value):
    assert repr(parse_value("key", format_value(value)).value()) == repr(value)


@given(names.filter(lambda text: "${" not in text))
def test_any_path_is_quoted_into_one_value(name):
    override = Overrides.parse([f"problem.path=/{name}"]).fixed["problem.path"]
    assert parse_value(*override.split("=", 1)).value() == f"/{name}"


@pytest.mark.parametrize("name", ["données/花", "train (1).csv", 'a=b [x] {y}\'s "z"\\', "${HOME}"])
def test_a_path_reaches_the_problem_as_typed(name):
    problem = composed("problem=images", f"problem.path=/x/{name}").experiment.problem
    assert problem.path == f"/x/{name}"


@pytest.mark.parametrize("name", ["2024", "1e3", "true", "roses, red", "range(1)"])
def test_a_folder_whose_name_looks_like_a_value_stays_a_folder(name):
    Path(name).mkdir()
    problem = composed("problem=images", f"problem.path={name}").experiment.problem
    assert problem.path == str(Path(name).absolute())


def test_a_tilde_is_expanded_and_a_url_is_left_alone():
    url = "postgresql://me@host/db?sslmode=require&a=b,c"
    composition = composed("problem=images", "problem.path=~/x", f"search.storage={url}")
    assert composition.experiment.problem.path == str(Path.home() / "x")
    assert composition.search.storage == url


def test_hydras_form_of_the_overrides_parses_to_the_same():
    typed = ["model=cnn,mlp", "out=花 (1)", "+seed=1,2", "hparams.dropout=interval(0, 0.5)"]
    first = Overrides.parse(typed)
    again = Overrides.parse(first.for_hydra())
    assert (again.choices, again.fixed, again.sweeps) == (first.choices, first.fixed, first.sweeps)


pieces = st.sampled_from(["\\", "$", "{", "${", "}", "seed", "oc.env:HOME", "'", '"', " ", "\x1b"])
awkward = st.lists(pieces, max_size=7).map("".join)


@given(awkward)
def test_any_text_comes_back_from_a_file_and_from_an_override(text):
    file = write("config.yaml", to_yaml({"key": [text]}))
    assert to_dict(read_yaml(file), resolve=True) == {"key": [text]}
    assert to_dict({"key": parse_value("key", format_value(text)).value()}, resolve=True) == {
        "key": text
    }
    assert unescape_interpolation(escape_interpolation(text)) == text


columns = st.sampled_from(["x", "a b", "größe", "w [kg]", "[kg] w", "it's", "f(x)", "007", "${x}"])


@given(st.lists(st.lists(columns, max_size=3), min_size=2, max_size=3))
def test_lists_of_names_need_no_quotes(lists):
    text = ",".join(f"[{','.join(names)}]" for names in lists)
    overrides = Overrides.parse([f"problem.inputs={text}"])
    assert swept_values(parse_value("key", overrides.sweeps["problem.inputs"])) == lists
    assert Overrides.parse(overrides.for_hydra()).sweeps == overrides.sweeps


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("a,b", "a,b"),
        ("[(0-9],(9-20]]", ["(0-9]", "(9-20]"]),
        ("[kg] or [lb]", "[kg] or [lb]"),
        ("['a],[b',c d]", ["a],[b", "c d"]),
    ],
)
def test_brackets_and_commas_in_names_make_no_sweep(text, value):
    override = Overrides.parse([f"problem.inputs={text}"]).fixed["problem.inputs"]
    assert parse_value(*override.split("=", 1)).value() == value
