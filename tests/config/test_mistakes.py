import sys
from pathlib import Path

import pytest

from commands import in_a_process, tpuexp, write


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("hparams.learning_rte=1", "Did you mean hparams.learning_rate?"),
        ("+model.widht=1", "Did you mean model.width?"),
        ("hparams.mixup=0.2", "Did you mean hparams.augment.mixup?"),
        ("epochs=3", "Did you mean hparams.epochs?"),
        ("trainr=cpu", "Did you mean trainer?"),
        ("problem.path=photos", "these have it: audio, flowers"),
        ("problem=images problem.path=a,b -m", "no file or folder"),
        ("check search.metric=acuracy", "Did you mean accuracy?"),
        ("search.space.hparams.dropuot=null -m", "Did you mean hparams.dropout?"),
        ("model.zzz=1", "The keys of model are depth, width"),
        ("model=efficentnet", "Did you mean efficientnet?"),
        ("hparams=linear_prob", "Did you mean linear_probe?"),
        ("experiment=flowers_prob", "Did you mean flowers_probe?"),
        ("experiment=nowhere.yaml", "no experiment file nowhere.yaml"),
        ("hparams.optimizer=adamww", "Did you mean adamw?"),
        ("model=efficientnet model.variant=B0", "Did you mean b0?"),
        ("hparams.learning_rate=-1", "a number that is above 0"),
        ("hparams.learning_rate=nan", "a number that is above 0"),
        ("hparams.dropout=1", "at least 0 and below 1"),
        ("hparams.epochs=2.5", "a whole number"),
        ("hparams.epochs=true", "a whole number"),
        ("hparams.epochs=many", "a whole number"),
        ("hparams.unfreeze=-1", "at least 0, top or all"),
        ("hparams.augment=true", "must be a section"),
        ("seed=-1", "at least 0"),
        ("problem=images", "problem.path is required"),
        ("problem=images problem.path=", "problem.path cannot be ''"),
        ("problem.validation_fraction=0.6 problem.test_fraction=0.5", "nothing to train on"),
        ("problem.metric=acuracy", "Did you mean accuracy?"),
        ("hparams.epochs=1,2", "Add -m"),
        ("hparams.epochs", "KEY=VALUE"),
        ("hparams.epochs=${nothing}", "nothing"),
        ("hydra.nothing=1", "hydra.nothing"),
        ("hydra/sweeper=basic -m", "search.sampler"),
        ("--multirn", "Did you mean --multirun?"),
        ("predcit", "Did you mean predict?"),
        ("list modle", "Did you mean model?"),
        ("search.trails=3 -m", "Did you mean search.trials?"),
        ("search.metric=test/accuracy -m", "Unknown metric"),
        ("hparams.learning_rte=interval(0,1) -m", "Did you mean hparams.learning_rate?"),
        ("problem.train_on_validation=true -m", "nothing to compare trials on"),
        ("model=resnet model.weights=nothing.h5", "does not exist"),
        ("hparams.class_weights={eleven:2}", "Unknown class 'eleven'"),
    ],
)
def test_a_mistake_gets_a_few_lines_that_say_how_to_fix_it(arguments, words):
    tpuexp(*arguments.split()).refused(words)
    assert not Path("outputs").exists()


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("trainr:\n  xla: true\n", "Did you mean trainer?"),
        ("hparams:\n  learning_rate: -1\n", "above 0"),
        ("hparams:\n  learning_rte: 1\n", "Did you mean hparams.learning_rate?"),
        ("hparams.epochs: 3\n", "nested keys"),
        ("hparams:\n\tepochs: 3\n", "not tabs"),
        ("seed: 1\nseed: 2\n", "line 2"),
        ("\n", "is empty"),
        ("experiment: digits_mlp\n", "defaults: [NAME]"),
        ("problem: {name: images, path: 2024}\n", "Put it in quotes"),
        ("- a\n- b\n", "key: value"),
        ("model: [cnn, mlp]\n", "a name or a section"),
        ("a: &a [*a, *a]\n", "aliases"),
        ("defaults: [mine]\n", "inherits from itself"),
        ("seed: !!python/object/apply:os.getpid []\n", "not valid YAML"),
        ("search:\n  space:\n    hparams:\n      dropout: interval(0, 2)\n", "below 1"),
    ],
)
def test_a_mistake_in_a_file_names_the_file(text, words):
    write("mine.yaml", text)
    tpuexp("experiment=mine.yaml", "-m").refused(words, "mine.yaml")


def test_the_traceback_is_there_on_request(monkeypatch):
    monkeypatch.setenv("HYDRA_FULL_ERROR", "1")
    assert "Traceback" in tpuexp("model=nothing").err


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        ("--help", 0),
        ("list", 0),
        ("problem=flowers --cfg job", 0),
        ("hparams.learning_rte=1", 2),
        ("search.metric=nothing -m", 2),
        ("trainer=tpu", 2),
        ("hparams.class_weights={eleven:2}", 2),
        pytest.param("model=linear hparams.epochs=1 search.trials=1 -m", 0, marks=pytest.mark.slow),
    ],
)
def test_tensorflow_is_not_loaded_for_help_mistakes_or_a_sweeps_parent(arguments, code):
    ended = in_a_process(*arguments.split(), command=[sys.executable, "-Ximporttime", "-mtpuexp"])
    imported = {line.rpartition("|")[2].strip() for line in ended.err.splitlines()}
    assert ended.code == code
    assert "hydra" in imported
    assert not {"tensorflow", "keras"} & imported
