"""The file that `tpuexp init` prints, and what a wide table and an unknown key print."""

import random
from dataclasses import fields

import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from tpuexp.config.commented import experiment_file
from tpuexp.config.hparams import HParams
from tpuexp.config.yaml_files import read_yaml, to_dict

from commands import prepared, tpuexp, write
from made_tables import save_table, table


def wide_table():
    """Of its 80 inputs, every fourth is a category."""
    draw = random.Random(0)

    def cell(column):
        return draw.choice(["red", "green", "blue"]) if column % 4 == 0 else draw.randrange(999) / 8

    rows = [{f"c{n}": cell(n) for n in range(80)} | {"y": "pq"[row % 2]} for row in range(30)]
    return save_table("t.csv", rows)


def test_a_wide_table_gets_a_line_a_column_from_init_and_a_line_a_type_from_a_run(notices):
    printed = tpuexp("init", wide_table(), "--target", "y").succeeded().out
    lines = printed.splitlines()
    assert lines[0] == "# yaml-language-server: $schema=tpuexp.schema.json" and len(lines) < 100
    types = [own["type"] for own in yaml.safe_load(printed)["problem"]["features"].values()]
    assert types == ["category"] * 20 + ["number"] * 60 + ["binary"]
    glimpse = next(line for line in lines if "c4:" in line).partition("# ")[2]
    assert set(glimpse.split(", ")) == {"red", "green", "blue"}

    from_file = prepared(f"experiment={write('my.yaml', printed)}")
    direct = prepared(*table("t.csv", "y"))
    assert from_file.digest == direct.digest and from_file.features == direct.features
    assert list(from_file.features.inputs) == list(direct.features.inputs)
    summary = next(text for text in notices if text.startswith("Examples")).splitlines()
    assert len(summary) == 4 and "60 columns  number    c1, c2, c3, c5 and 56 more" in summary[2]


AWKWARD = st.sampled_from(
    ["no", "007", "1e3", "a: b", "#", "${x}", "a\nb", "\x85\u2028", "x" * 200]
)
NAMES = AWKWARD | st.text(min_size=1, max_size=6).filter(lambda name: name != "???")


@settings(max_examples=25)
@given(st.dictionaries(NAMES, st.lists(AWKWARD | st.text(max_size=6), max_size=3), min_size=1))
def test_any_names_and_values_leave_the_file_as_it_was_meant(samples):
    features = {name: {"type": "set", "separator": name} for name in samples}
    problem = {"target": next(iter(samples)), "ignore": list(samples), "features": features}
    file = write("my.yaml", experiment_file(problem, "mlp", samples))
    assert to_dict(read_yaml(file), resolve=True) == {"problem": problem, "model": "mlp"}


def test_an_unknown_key_lists_every_valid_one():
    listing = tpuexp("hparams.learning_rte=1").refused("Did you mean hparams.learning_rate?").err
    names = listing.strip(".\n").rpartition(" are ")[2].split(", ")
    assert names == sorted(field.name for field in fields(HParams))
    tpuexp("hparam.zzz=1,2", "-m").refused("The top-level keys are hparams, model, problem, seed")


def test_a_list_too_long_for_a_screen_is_given_on_request(monkeypatch):
    rows = [{f"a_long_column_{n:02}": row + n for n in range(40)} for row in (0.5, 1.5, 2.5)]
    command = *table(save_table("t.csv", rows), "a_long_column_00"), "problem.features.z.type=text"
    assert "column_39" not in tpuexp(*command).refused("HYDRA_FULL_ERROR=1 lists").err
    monkeypatch.setenv("HYDRA_FULL_ERROR", "1")
    assert "a_long_column_39." in tpuexp(*command).err
