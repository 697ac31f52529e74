import os
from pathlib import Path

import pytest
import yaml
from hydra.experimental.callback import Callback

from tpuexp import UserError
from tpuexp.config.composition import compose
from tpuexp.config.hydra_app import create_hydra
from tpuexp.config.keys import flatten
from tpuexp.config.overrides import Overrides
from tpuexp.config.sources import built_in_folder
from tpuexp.data.sources import resolve_auto

from commands import composed, in_a_process, planned, tpuexp, write
from made_tables import table

GOLDEN = Path(__file__).with_name("golden")
# Those that name a data set are run on it, the quicker ones in test_examples.py.
SHIPPED = [f for f in sorted(built_in_folder().glob("*/*.yaml")) if " path: " not in f.read_text()]


@pytest.mark.parametrize(
    "name", [file.stem for file in SHIPPED if file.parent.name == "experiment"]
)
def test_golden_config(name):
    """After a deliberate change: UPDATE_GOLDEN=1 pytest -k golden."""
    (plan,) = planned(f"experiment={name}")
    text = "".join(f"{key}: {value}\n" for key, value in flatten(plan.to_config()).items())
    if os.environ.get("UPDATE_GOLDEN"):
        (GOLDEN / f"{name}.txt").write_text(text)
    assert text == (GOLDEN / f"{name}.txt").read_text()


@pytest.mark.parametrize("file", SHIPPED, ids=lambda file: f"{file.parent.name}={file.stem}")
def test_every_shipped_file_composes_with_a_space(file):
    write("t.csv", "x,y\n" + "".join(f"{n / 7},{n % 2}\n" for n in range(20)))
    on_a_table = {"boosted_trees": ["model=boosted_trees"], "portfolio": []}
    others = [*table("t.csv", "y"), *on_a_table[file.stem]] if file.stem in on_a_table else []
    (plan,) = planned(f"{file.parent.name}={file.stem}", *others)
    assert plan.composition.choices[file.parent.name] == file.stem
    assert plan.space.keys or plan.portfolio


@pytest.mark.parametrize(
    ("arguments", "model", "hparams"),
    [
        ("", "cnn", "from_scratch"),
        ("problem=flowers", "efficientnet", "transfer"),
        ("problem=flowers problem.image_size=32", "cnn", "from_scratch"),
        ("problem=flowers model.weights=none", "efficientnet", "from_scratch"),
        ("model=mlp", "mlp", "default"),
        ("model.name=mlp hparams=linear", "mlp", "linear"),
        ("model=efficientnet_v2", "efficientnet", "transfer"),
    ],
)
def test_the_model_follows_the_data_and_hparams_follow_the_model(arguments, model, hparams):
    composition = composed(*arguments.split())
    assert (composition.experiment.model.name, composition.choices["hparams"]) == (model, hparams)


def test_a_set_inherits_and_the_command_line_wins():
    write("conf/hparams/mine.yaml", "defaults: [fine_tune]\nepochs: 9\naugment: {color: 0.4}\n")
    hparams = composed("hparams=mine", "hparams.dropout=0.45").experiment.hparams
    assert (hparams.unfreeze, hparams.epochs, hparams.dropout) == (4, 9, 0.45)
    assert (hparams.augment.flip, hparams.augment.color) == ("horizontal", 0.4)


def test_the_working_directorys_conf_wins_and_may_build_on_what_it_hides():
    write("conf/hparams/from_scratch.yaml", "epochs: 99\n")
    write("conf/hparams/linear_probe.yml", "defaults: [linear_probe]\nepochs: 7\n")
    write("conf/model/cnn.yaml", "width: 5\n")
    experiment = composed().experiment
    assert (experiment.model.width, experiment.hparams.epochs) == (5, 99)
    assert experiment.hparams.label_smoothing == 0  # the built-in from_scratch has 0.1
    probe = composed("hparams=linear_probe").experiment.hparams
    assert (probe.epochs, probe.unfreeze) == (7, 0)
    assert "from conf/model/cnn.yaml" in tpuexp("list", "model").out


def test_a_users_config_yaml_holds_only_what_it_changes():
    write("conf/config.yaml", "defaults:\n  - model: mlp\nseed: 5\nhparams:\n  epochs: 3\n")
    experiment = composed().experiment
    assert (experiment.model.name, experiment.seed, experiment.hparams.epochs) == ("mlp", 5, 3)
    assert composed("model=linear").experiment.model.name == "linear"


def test_a_copy_of_the_built_in_config_yaml_changes_nothing():
    before = composed().experiment
    write("conf/config.yaml", (built_in_folder() / "config.yaml").read_text())
    assert composed().experiment == before


@pytest.mark.parametrize("place", ["conf/experiment/mine.yaml", "données (1)/mine.yaml"])
@pytest.mark.parametrize(
    "text",
    [
        "model: {name: mlp, width: 7}\nhparams: linear\n",
        "defaults:\n  - model: mlp\n  - hparams: linear\nmodel: {width: 7}\n",
        "# @package _global_\ndefaults:\n  - override /model: mlp\n"
        "  - override /hparams: linear\n  - _self_\nmodel:\n  width: 7\ntrainer:\n",
    ],
)
def test_an_experiment_may_be_plain_yaml_or_in_hydras_form(place, text):
    write(place, text)
    choice = "experiment=mine" if place.startswith("conf") else f"experiment={place}"
    experiment = composed(choice).experiment
    assert (experiment.model.name, experiment.model.width) == ("mlp", 7)
    assert experiment.hparams.dropout == 0
    assert composed(choice, "model.width=9").experiment.model.width == 9


def test_an_experiment_inherits_from_a_neighbour_and_a_built_in_one():
    write("mine/base.yaml", "defaults: [flowers_probe]\nseed: 3\nhparams: {epochs: 4}\n")
    write("mine/child.yaml", "defaults: [base]\nmodel: mobilenet\nseed: 4\n")
    experiment = composed("experiment=mine/child.yaml").experiment
    assert (experiment.problem.name, experiment.model.name) == ("flowers", "mobilenet")
    assert (experiment.seed, experiment.hparams.epochs) == (4, 4)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_yaml_as_editors_save_it(encoding):
    text = "# é\r\nproblem:\r\n  name: images\r\n  path: /données\r\nhparams: {learning_rate: 1e-3}"
    Path("mine.yaml").write_bytes(text.encode(encoding))
    experiment = composed("experiment=mine.yaml").experiment
    assert (experiment.problem.path, experiment.hparams.learning_rate) == ("/données", 0.001)


def test_composing_reads_no_data():
    arguments = ["problem=table", "problem.path=absent.csv", "problem.target=y"]
    composition = compose(create_hydra().config_loader, Overrides.parse(arguments))
    assert composition.choices["model"] == "auto"
    with pytest.raises(UserError, match=r"absent\.csv"):
        resolve_auto(composition)


def test_a_search_path_holds_only_for_the_composition_that_names_it():
    write("elsewhere/hparams/mine.yaml", "epochs: 3\n")
    loader = create_hydra().config_loader
    search_path = f"hydra.searchpath=['file://{Path('elsewhere').absolute()}']"
    composition = compose(loader, Overrides.parse([search_path, "hparams=mine"]))
    assert composition.config["hparams"]["epochs"] == 3
    with pytest.raises(UserError, match="Unknown hparams 'mine'"):
        compose(loader, Overrides.parse(["hparams=mine"]))


class MarksTheStart(Callback):
    def on_multirun_start(self, config, **arguments):
        Path("started").touch()


def test_hydras_callbacks_are_called_for_a_sweep():
    callback = f"+hydra.callbacks.mine._target_={__name__}.MarksTheStart"
    tpuexp(callback, "search.metric=nothing", "-m").refused("nothing")  # as the study starts
    assert Path("started").exists()


def test_a_number_may_come_as_text_or_with_an_exponent(monkeypatch):
    monkeypatch.setenv("RATE", "0.5")
    hparams = composed(
        "hparams.learning_rate=${oc.env:RATE}", "hparams.epochs=1e2"
    ).experiment.hparams
    assert (hparams.learning_rate, repr(hparams.epochs)) == (0.5, "100")


def test_class_names_in_yaml_stay_as_they_are_written():
    write("mine.yaml", "hparams: {class_weights: {007: 2, no: 3, 花: 4}}")
    weights = composed("experiment=mine.yaml").experiment.hparams.class_weights
    assert weights == {"007": 2, "no": 3, "花": 4}


def test_a_set_that_the_experiment_file_overrides_draws_a_warning(notices):
    write("mine.yaml", "hparams: {epochs: 3}")
    composed("experiment=mine.yaml", "hparams=linear").announce()
    assert "hparams.epochs win over hparams=linear" in notices[-1]


def test_an_interpolation_follows_a_trials_value():
    composition = composed("hparams.weight_decay=${hparams.learning_rate}")
    assert composition.variant({"hparams.learning_rate": 0.25}).hparams.weight_decay == 0.25


def test_cfg_shows_what_would_run_with_flags_anywhere():
    write("elsewhere/hparams/mine.yaml", "epochs: 3\n")
    ended = tpuexp("seed=4", "--cfg", "job", "hparams=mine", "-m", "--config-dir", "elsewhere")
    config = yaml.safe_load(ended.succeeded().out)
    assert (config["model"]["name"], config["seed"], config["hparams"]["epochs"]) == ("cnn", 4, 3)
    assert tpuexp("--cfg", "job", "-p", "model.width").out == "16\n"


@pytest.mark.slow
def test_hydras_own_flags_work():
    assert "tpuexp_sweeper.OptunaSweeper" in in_a_process("--cfg", "hydra").succeeded().out
    assert "hparams/from_scratch" in in_a_process("--info", "defaults").succeeded().out
    environment = {**os.environ, "COMP_LINE": "tpuexp model=eff"}
    assert "model=efficientnet" in in_a_process("-sc", "query=bash", env=environment).out.split()
