"""`tpuexp schema`, judged by a real validator."""

import json
import sys
from pathlib import Path

import pytest
import yaml
from jsonschema import Draft7Validator

import tpuexp as library
from tpuexp.config.sources import built_in_folder

from commands import ROOT, in_a_process, planned, tpuexp, write
from made_tables import mixed_rows, save_table
from pages import PAGES, code_blocks

LUDWIG = """
input_features: [{name: note, type: text, encoder: rnn}, {name: age, type: number}]
output_features: [{name: liked, type: binary, threshold: 0.3}]
trainer: {epochs: 3, optimizer: {type: sgd}, learning_rate: 0.00001}
hyperopt:
  parameters: {trainer.learning_rate: {space: loguniform, lower: 0.0001, upper: 0.1}}
  executor: {num_samples: 4}
"""


def printed_schema():
    return json.loads(tpuexp("schema").succeeded().out)


@pytest.fixture(scope="module")
def validator():
    return Draft7Validator(printed_schema())


def check(validator, text):
    validator.validate(yaml.safe_load(text))


def test_every_shipped_or_documented_config_is_valid(validator):
    files = [*built_in_folder().glob("*/*.yaml"), *ROOT.glob("examples/**/hparams/*.yaml")]
    assert len(files) > 50
    for file in files:
        values, group = yaml.safe_load(file.read_text()) or {}, file.parent.name
        if group != "experiment":
            values = {group: {key: value for key, value in values.items() if key != "defaults"}}
        validator.validate(values)
    blocks = (block for page in PAGES for block in code_blocks(page.relative_to(ROOT)))
    shown = [yaml.safe_load(text) for language, text in blocks if language == "yaml"]
    experiments = [own for own in shown if own.keys() & {"problem", "model", "hparams", "search"}]
    assert len(experiments) >= 4
    for experiment in experiments:
        validator.validate(experiment)


def test_what_tpuexp_writes_is_valid(validator):
    table = save_table("t.csv", mixed_rows(60))
    check(validator, tpuexp("init", table, "--target", "liked").succeeded().out)
    check(validator, tpuexp("import", write("ludwig.yaml", LUDWIG)).succeeded().out)
    validator.validate(planned("problem=flowers", "tags=[a]")[0].to_config())


@pytest.mark.parametrize(
    "text",
    [
        "hparams: {learning_rate: 1e-3, dropout: '${hparams.momentum}', epochs: auto}",
        "hparams: {stages: [{name: probe, unfreeze: 0, augment: null, image_size: 64}]}",
        "hparams: {optimizer: adam, optimizer_options: {beta_2: 0.9}}",
        "problem: {name: table, target: 2020, ignore: [a, 7]}",
        "problem: {features: {y: {loss: {name: huber, delta: 2}, metrics: [mae]}}}",
        "problem: {features: {y: {type: number, loss_level: 0.9, bins: 4}}}",
        "model: {width: 8}\ntrainer: preemptible\ntags: [a, 2024]\ndefaults: [titanic]",
        "search: {space: {hparams.augment.crop: [0, 0.1], seed: '1,2', model: {width: null}}}",
        "search: {space: {hparams.stages.probe.epochs: '1,2', problem: {features: {x: {}}}}}",
    ],
)
def test_other_spellings_are_valid(validator, text):
    check(validator, text)


@pytest.mark.parametrize(
    "text",
    [
        "trainr: cpu",
        "model: mpl",
        "model: {name: mlp, widht: 8}",
        "model: {widht: 8}",
        "model: {name: mlp, variant: b0}",
        "model: {name: resnet, variant: b0}",
        "hparams: fine_tunes",
        "hparams: {learning_rte: 1}",
        "hparams: {learning_rate: -1}",
        "hparams: {learning_rate: fast}",
        "hparams: {epochs: 1.5}",
        "hparams: {dropout: 1}",
        "hparams: {optimizer: adamx}",
        "hparams: {optimizer_options: {beta2: 0.9}}",
        "hparams: {augment: {flip: sideways}}",
        "hparams: {stages: {probe: {epoch: 1}}}",
        "hparams: {stages: {probe: {initial_weights: run}}}",
        "problem: {folds: 1}",
        "problem: {features: {x: {type: nubmer}}}",
        "problem: {features: {x: {type: date, encoder: cnn}}}",
        "problem: {features: {x: {loss: {name: huber, level: 0.5}}}}",
        "problem: {features: {x: {metrics: [acuracy]}}}",
        "search: {constraints: {recall: {minimum: 1}}}",
        "search: {space: {hparams: {dropuot: '0,0.1'}}}",
        "search: {space: {hparams.dropout: {swep: '0,0.1'}}}",
        "trainer: {callbacks: [nothing]}",
        "tags: baseline",
        "seed: -1",
    ],
)
def test_typos_and_wrong_values_are_invalid(validator, text):
    assert not validator.is_valid(yaml.safe_load(text))


def test_every_key_has_a_description(validator):
    def undescribed(schema):
        if isinstance(schema, dict):
            for key, own in schema.get("properties", {}).items():
                if own and "description" not in own:
                    yield key
            schema = [own for word, own in schema.items() if word not in ("if", "default")]
        for own in schema if isinstance(schema, list) else ():
            yield from undescribed(own)

    assert set(undescribed(validator.schema)) == set()


def test_a_plugins_keys_and_the_users_configs_are_in_it(scratch_registry):
    @library.register("gated")
    class Gated(library.Model):
        gates: int = 2
        """How many gates."""
        sizes: tuple[int, int] = (1, 2)  # of each gate

        def build(self, *arguments): ...

    write("conf/hparams/mine.yaml", "epochs: 2")
    schema = printed_schema()
    validator = Draft7Validator(schema)
    check(validator, "model: {name: gated, gates: 3}\nhparams: mine")
    assert not validator.is_valid({"model": {"name": "gated", "gates": "many"}})
    assert all(f'"{text}"' in json.dumps(schema) for text in ("How many gates.", "of each gate"))


@pytest.mark.slow
def test_it_is_a_valid_schema_and_needs_no_tensorflow():
    example = ROOT / "examples/plugin/tpuexp_example"
    for name in ("angle.py", "gated.py", "one_thread.py", "winds.py"):
        write(f"plugins/{name}", (example / name).read_text())
    command = [sys.executable, "-P", "-X", "importtime", "-m", "tpuexp"]
    ended = in_a_process("schema", "--config-dir", example / "conf", command=command).succeeded()
    assert not {"tensorflow", "keras"} & {line.split()[-1] for line in ended.err.splitlines()}
    schema = json.loads(ended.out)
    Draft7Validator.check_schema(schema)
    check(Draft7Validator(schema), Path(example, "conf/experiment/winds.yaml").read_text())
