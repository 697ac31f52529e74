"""A folder keeps the version of the rules that its data was first read by."""

import pytest

from tpuexp.config.composition import compose
from tpuexp.config.hydra_app import create_hydra
from tpuexp.config.overrides import Overrides
from tpuexp.data.sources import resolve_auto

from commands import composed, planned, write

STORED = "problem: {name: digits}"


def stored(folder, config=STORED):
    write(f"{folder}/manifest.json", '{"format": 1}')
    write(f"{folder}/config.yaml", config)


def rules_of(*arguments):
    return composed(*arguments).experiment.problem.data_rules


def test_a_folder_from_before_the_key_has_rules_1_unless_the_command_says_otherwise():
    stored("old")
    stored("new", "problem: {name: digits, data_rules: 2}")
    assert [rules_of(f"out={out}") for out in ("old", "new", "absent")] == [1, 2, 2]
    assert rules_of("out=old", "problem.data_rules=2") == 2


def test_a_sweep_of_several_studies_keeps_their_rules():
    stored("sweep/studies/mlp")
    plans = planned("model=mlp,cnn", "out=sweep")
    assert [plan.experiment.problem.data_rules for plan in plans] == [1, 1]


@pytest.mark.parametrize(("trains_here", "rules"), [(True, 1), (False, 2)])
def test_a_url_is_opened_only_to_train(trains_here, rules, tmp_path):
    stored("old")
    composition = compose(
        create_hydra().config_loader, Overrides.parse([f"out=file://{tmp_path}/old"])
    )
    resolved = resolve_auto(composition, trains_here=trains_here)
    assert resolved.experiment.problem.data_rules == rules
