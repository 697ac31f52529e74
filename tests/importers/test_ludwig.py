import copy
import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from commands import composed, planned, result_of, tpuexp, write
from samples import photo, save

CURRENT = """
model_type: ecd
input_features:
  - {name: age, type: number, encoder: {type: periodic, sigma: 0.5}}
  - name: town
    column: home.town
    type: category
    encoder: {type: dense, embedding_size: 8}
    preprocessing: {missing_value_strategy: fill_with_mode}
  - {name: note, type: text, encoder: {type: rnn, state_size: 16, cell_type: lstm}}
  - {name: day, type: date, active: false}
  - {name: cell, type: h3}
output_features:
  - {name: bought, type: binary}
  - {name: spent, type: number, loss: {type: huber, weight: 0.5}}
defaults:
  text:
    preprocessing: {most_common: 500, tokenizer: characters}
combiner: {type: concat, num_fc_layers: 1, output_size: 32, dropout: 0.2}
trainer:
  epochs: 12
  batch_size: 16
  learning_rate: 1e-2
  optimizer: {type: adamw, weight_decay: 0.01}
  learning_rate_scheduler: {decay: cosine, warmup_fraction: 0.1}
  validation_field: bought
  validation_metric: roc_auc
preprocessing:
  split: {type: stratify, column: bought, probabilities: [0.6, 0.3, 0.1]}
hyperopt:
  goal: minimize
  output_feature: spent
  metric: mean_absolute_error
  search_alg: {type: hyperopt}
  executor: {type: ray, num_samples: 7, scheduler: {type: async_hyperband}}
  parameters:
    trainer.learning_rate: {space: loguniform, lower: 0.0001, upper: 0.1}
    combiner.num_fc_layers: {space: randint, lower: 0, upper: 4}
    town.encoder.embedding_size: {space: qrandint, lower: 4, upper: 12, q: 4}
    defaults.text.encoder.type: {space: choice, categories: [embed, parallel_cnn, bert]}
"""
OLD = """
input_features:
  - {name: age, type: numerical}
  - name: note
    type: text
    level: char
    encoder: rnn
    state_size: 16
    preprocessing: {char_sequence_length_limit: 40, word_sequence_length_limit: 9}
output_features:
  - {name: spent, type: numerical, num_fc_layers: 2, loss: {type: mean_absolute_error}}
combiner: {type: concat, num_fc_layers: 3, fc_size: 64}
training: {epochs: 4, early_stop: 2, optimizer: {type: sgd}, learning_rate: 0.01}
preprocessing:
  force_split: true
  split_probabilities: [0.7, 0.1, 0.2]
  text: {char_most_common: 50}
hyperopt:
  metric: r2
  goal: maximize
  sampler: {type: random, num_samples: 5}
  executor: {type: parallel, num_workers: 2}
  parameters:
    training.learning_rate: {type: float, low: 0.001, high: 0.1, space: log}
    combiner.num_fc_layers: {type: int, low: 1, high: 3}
    note.encoder: {type: category, values: [rnn, stacked_cnn]}
"""
MINIMAL = {
    "input_features": [{"name": "age", "type": "number"}],
    "output_features": [{"name": "bought", "type": "binary"}],
}
EXPERIMENT = "experiment=imported.yaml"


@pytest.fixture(autouse=True)
def data():
    random = np.random.default_rng(0)
    lines = ["age,home.town,note,day,split,photo,bought,spent"]
    for row in range(200):
        age, town = random.integers(18, 80), random.choice(["Oslo", "Rome", "Bern"])
        facts = f"{age},{town},from {town},2024-01-{row % 28 + 1:02},{row % 3},{row % 2}.jpg"
        lines.append(f"{facts},{'yes' if age > 45 else 'no'},{age + random.normal():.2f}")
    for number in range(2):
        save(f"{number}.jpg", photo("red", number))
    write("data.csv", "\n".join(lines))


def run(config, *arguments):
    write("config.yaml", config if isinstance(config, str) else json.dumps(config))
    return tpuexp("import", "config.yaml", *arguments)


def imported(config, *arguments):
    text = run(config, "problem.path=data.csv", *arguments).succeeded().out
    write("imported.yaml", text)
    return text


def validated(config):
    """The values, which compose to an experiment on the data, and the keys that are listed."""
    text = imported(config)
    composed(EXPERIMENT)
    return yaml.safe_load(text), listed(text)


def listed(text, title="Not carried over"):
    block = text.partition(f"# {title}:\n")[2].partition("#\n")[0]
    return re.findall(r"^#   (.*?): ", block, re.MULTILINE)


def space():
    (plan,) = planned(EXPERIMENT)
    return plan.space_config()


def test_a_current_config():
    values, left_out = validated(CURRENT)
    assert values["problem"] == {
        "name": "table",
        "path": "data.csv",
        "target": ["bought", "spent"],
        "inputs": ["age", "home.town", "note"],
        "features": {
            "bought": {"type": "binary"},
            "spent": {"type": "number", "objective": "huber", "weight": 0.5},
            "age": {"type": "number", "encoder": "periodic", "frequency": 0.5},
            "home.town": {"type": "category", "encoder": "embedding", "width": 8},
            "note": {"type": "text", "encoder": "rnn", "width": 16}
            | {"tokens": "characters", "max_tokens": 500},
        },
        "metric": "bought/auc",
        "split": "stratified",
        "split_column": "bought",
        "validation_fraction": 0.3,
        "test_fraction": 0.1,
    }
    assert values["model"] == {"name": "mlp", "depth": 1, "width": 32}
    assert values["hparams"] == {
        "optimizer": "adamw",
        "learning_rate": 0.01,
        "weight_decay": 0.01,
    } | {"schedule": "cosine", "warmup": 0.1, "epochs": 12, "batch_size": 16, "dropout": 0.2}
    assert space() == {
        "hparams.learning_rate": "tag(log, interval(0.0001, 0.1))",
        "model.depth": "int(interval(1, 3))",
        "problem.features.home-u2e-town.width": "range(4, 16, 4)",
        "problem.features.note.encoder": "choice(bag, cnn)",
    }
    del values["search"]["space"]
    assert values["search"] == {
        "metric": "spent/mae",
        "trials": 7,
        "sampler": "tpe",
        "pruner": "successive_halving",
    }
    assert left_out == [
        "input_features[town].preprocessing.missing_value_strategy",
        "input_features[note].encoder.cell_type",
        "input_features[cell].name",
        "input_features[cell].type",
    ]
    assert "(cnn for parallel_cnn, without bert)" in Path("imported.yaml").read_text()


def test_a_config_of_ludwig_0_4():
    values, left_out = validated(OLD)
    assert values["problem"]["features"] == {
        "spent": {"type": "number", "objective": "absolute"},
        "age": {"type": "number"},
        "note": {"type": "text", "encoder": "rnn", "width": 16}
        | {"tokens": "characters", "length": 40, "max_tokens": 50},
    }
    assert [values["problem"][f"{split}_fraction"] for split in ("validation", "test")] == [
        0.1,
        0.2,
    ]
    assert values["model"] == {"name": "mlp", "depth": 3, "width": 64}
    assert values["hparams"] == {
        "optimizer": "sgd",
        "momentum": 0,
        "learning_rate": 0.01,
        "epochs": 4,
        "patience": 2,
    }
    assert space() == {
        "hparams.learning_rate": "tag(log, interval(0.001, 0.1))",
        "model.depth": "int(interval(1, 3))",
        "problem.features.note.encoder": "choice(rnn, cnn)",
    }
    assert [values["search"][key] for key in ("metric", "trials", "workers")] == ["r2", 5, 2]
    assert left_out == [
        "input_features[note].preprocessing.word_sequence_length_limit",
        "output_features[spent].num_fc_layers",
    ]


@pytest.mark.slow
def test_an_imported_config_trains():
    imported(CURRENT)
    tpuexp(EXPERIMENT, "out=run").succeeded()
    result = result_of("run")
    assert result["examples"] == {"train": 120, "validation": 60, "test": 20}
    assert result["metric"] == "bought/auc"
    assert result["value"] > 0.9


def test_an_output_keeps_its_threshold_calibration_and_log_scale():
    bought = {"name": "bought", "type": "binary", "threshold": 0.3, "calibration": True}
    spent = {"name": "spent", "type": "number", "preprocessing": {"normalization": "log1p"}}
    inputs = [{"name": "age", "type": "number"}]
    values, left_out = validated({"input_features": inputs, "output_features": [bought, spent]})
    features = values["problem"]["features"]
    assert features["bought"] == {"type": "binary", "threshold": 0.3, "calibration": True}
    assert features["spent"]["transform"] == "log1p"
    assert not left_out


def test_json_gives_what_yaml_does():
    as_json = json.dumps(yaml.safe_load(OLD), indent="\t")
    assert imported(as_json) == imported(OLD)


@pytest.mark.parametrize(
    ("combiner", "model"),
    [
        ({"type": "concat", "num_fc_layers": 0}, {"name": "linear"}),
        (
            {"fc_layers": [{"output_size": 8}, {"output_size": 4}]},
            {"name": "mlp", "width": 8, "depth": 2},
        ),
        (
            {"type": "transformer", "num_heads": 32},
            {"name": "ft_transformer", "width": 256, "heads": 32},
        ),
        ({"type": "tabnet"}, None),
    ],
)
def test_the_combiner_gives_the_model(combiner, model):
    values, left_out = validated(MINIMAL | {"combiner": combiner})
    assert values.get("model") == model
    assert left_out == ([] if model else ["combiner.type"])


def test_an_image_encoder_gives_the_model():
    encoder = {"type": "efficientnet", "model_variant": "v2_s", "use_pretrained": False}
    image = {"name": "photo", "type": "image", "preprocessing": {"height": 64, "width": 48}}
    values, left_out = validated(MINIMAL | {"input_features": [image | {"encoder": encoder}]})
    assert values["model"] == {"name": "efficientnet", "variant": "v2s", "weights": "none"}
    assert values["problem"]["features"]["photo"]["size"] == 64
    assert left_out == ["input_features[photo].preprocessing.width"]


def test_sequence_to_sequence_gives_a_transformer():
    source = {"name": "note", "type": "sequence", "encoder": "rnn", "state_size": 64}
    target = {"name": "home.town", "type": "text", "decoder": "generator", "beam_width": 2}
    values, left_out = validated({"input_features": [source], "output_features": [target]})
    assert (values["model"], left_out) == ({"name": "transformer", "width": 64}, [])
    assert values["problem"]["features"]["home.town"] == {"type": "text", "beam_size": 2}
    assert listed(Path("imported.yaml").read_text(), "Carried over with a change") == [
        "input_features[note].encoder",
        "output_features[home.town].decoder",
    ]


@pytest.mark.parametrize(
    ("split", "kind", "column"),
    [
        ({"type": "fixed"}, "column", "split"),
        ({"type": "datetime", "column": "day"}, "time", "day"),
        ({"type": "hash", "column": "home.town"}, "group", "home.town"),
        ({"type": "random", "probabilities": [0.9, 0, 0.1]}, "random", None),
    ],
)
def test_splits(split, kind, column):
    values, left_out = validated(MINIMAL | {"preprocessing": {"split": split}})
    assert (values["problem"]["split"], values["problem"].get("split_column")) == (kind, column)
    assert not left_out
    assert composed(EXPERIMENT).experiment.problem.open().parts()["train"]


def test_a_grid_keeps_its_points():
    rates = {"type": "float", "low": 0.001, "high": 0.1, "steps": 3, "scale": "log"}
    parameters = {
        "training.learning_rate": rates,
        "training.epochs": {"type": "int", "low": 1, "high": 2},
    }
    imported(MINIMAL | {"hyperopt": {"sampler": {"type": "grid"}, "parameters": parameters}})
    assert space() == {
        "hparams.learning_rate": "choice(0.001, 0.01, 0.1)",
        "hparams.epochs": "range(1, 3, 1)",
    }


def test_an_unsupported_value_is_listed_with_the_reason():
    parameters = {"trainer.learning_rate": {"space": "randn"}}
    hyperopt = {"goal": "minimize", "metric": "accuracy", "parameters": parameters}
    text = imported(MINIMAL | {"trainer": {"learning_rate": "auto"}, "hyperopt": hyperopt})
    assert "trainer.learning_rate: 'auto' (hparams.learning_rate takes a number" in text
    assert "tpuexp can only maximize accuracy" in text
    assert "there is no space like randn" in text
    assert yaml.safe_load(text).keys() == {"problem", "model"}


def places(value, keys=()):
    """The keys of each section and value in a config."""
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield (*keys, key), item
            yield from places(item, (*keys, key))


def replaced(config, keys, value):
    section = config = copy.deepcopy(config)
    for key in keys[:-1]:
        section = section[key]
    section[keys[-1]] = value
    return config


CONFIGS = [yaml.safe_load(text.replace("1e-2", "0.01")) for text in (CURRENT, OLD)]


@pytest.mark.parametrize("config", CONFIGS, ids=["current", "0.4"])
def test_an_unknown_key_is_listed_wherever_it_is(config):
    for keys, section in [((), config), *places(config)]:
        if isinstance(section, dict) and section.get("active", True):
            assert "mystery" in imported(replaced(config, (*keys, "mystery"), 1)), keys


ODD = st.sampled_from(
    [None, True, -1, 0, 0.5, 1e400, "", "auto", "${x}", [], [[]], [{}], {}, {"type": []}]
)


@given(st.sampled_from([(c, keys) for c in CONFIGS for keys, _ in places(c)]), ODD)
def test_any_value_anywhere_gives_yaml_or_a_short_error(place, value):
    ended = run(replaced(*place, value))
    if ended.code:
        ended.refused("_features")
    else:
        assert yaml.safe_load(ended.out)["problem"]["name"] == "table"


@pytest.mark.parametrize("end", ["\n", "\r", "\x85", "\u2028", "\0", "\x1b[2J"])
def test_text_cannot_break_out_of_a_comment(end):
    attempt = f"x{end}seed: 7{end}"
    text = imported(MINIMAL | {attempt: attempt, "combiner": {"type": attempt}})
    assert yaml.safe_load(text).keys() == {"problem"}
    assert text.replace("\n", "").isprintable()
    assert len(listed(text)) == 2


def test_credentials_are_not_copied():
    text = imported(MINIMAL | {"backend": {"credentials": {"s3": {"key": "hunter2"}}}})
    assert listed(text) == ["backend.credentials.s3.key"]
    assert "hunter2" not in text


def test_a_name_is_never_interpolated():
    write("data.csv", "${seed},no\n" + "1,a\n2,b\n" * 20)
    features = [{"name": "${seed}", "type": "number"}], [{"name": "no", "type": "category"}]
    imported(dict(zip(MINIMAL, features, strict=True)))
    problem = composed(EXPERIMENT).experiment.problem
    assert (problem.inputs, problem.target) == (["${seed}"], ["no"])


def test_arguments_win_and_are_checked():
    text = imported(CURRENT, "problem.test_fraction=0", "problem.features.home.town.width=3")
    problem = yaml.safe_load(text)["problem"]
    assert (problem["test_fraction"], problem["features"]["home.town"]["width"]) == (0, 3)
    run(MINIMAL, "problem.pth=x").refused("problem.path")
    run(MINIMAL, "hparams.epochs=2").refused("problem.KEY=VALUE")


def test_without_a_path_the_command_at_the_top_asks_for_one():
    ended = run(OLD).succeeded()
    assert "problem.path=DATA -m" in ended.out.splitlines()[1]
    assert "Not carried over: 2 of" in ended.err


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ("model: cnn", "A Ludwig config has input_features and output_features"),
        ("input_features: [", "not valid YAML"),
        ('{"input_features": [], "input_features": []}', "duplicate key"),
        (MINIMAL | {"output_features": []}, "output_features must be a list"),
        (MINIMAL | {"output_features": [{"name": "x"}]}, "output_features[0] needs a type"),
        (MINIMAL | {"output_features": [{"name": "x", "type": "image"}]}, "no output type image"),
    ],
)
def test_what_cannot_be_imported_is_refused(config, words):
    run(config).refused(words)


def test_a_missing_file_is_named():
    tpuexp("import", "none.yaml").refused("Cannot read none.yaml")


def test_tensorflow_is_not_loaded():
    write("config.yaml", CURRENT)
    script = "from tpuexp.cli.main import main; import sys; main(['import', 'config.yaml']);"
    script += "print({'tensorflow', 'keras'} & sys.modules.keys())"
    lines = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()
    assert "problem:" in lines
    assert lines[-1] == "set()"
