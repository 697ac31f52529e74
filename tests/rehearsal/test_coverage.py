"""Every feature type and family of models has a TPU kernel for each of its ops, in bfloat16."""

import json
from pathlib import Path

import numpy as np
import pytest
import soundfile

from tpuexp.catalog.lookup import INPUT, OUTPUT, entries

from commands import result_of, write
from made_tables import as_conll, mixed_rows, save_table, shop_forecast, table, tagged_sentences
from samples import class_folders, images

pytestmark = [pytest.mark.rehearsal, pytest.mark.forks]

ONE_STEP = "trainer=tpu", "hparams.epochs=1", "hparams.batch_size=32"
ON_A_TABLE = {
    "linear": "problem.target=[price,liked,colour] problem.features.review.encoder=bag "
    "hparams.optimizer=rmsprop hparams.prune.sparsity=0.5",
    "mlp": "problem.target=[labels,mirror] problem.features.review.encoder=rnn "
    "problem.features.review.depth=1 problem.features.size.encoder=periodic",
    "wide_deep": "problem.target=history problem.inputs=[colour,member] "
    "problem.features.member.type=category trainer.accumulate=2",
    "ft_transformer": "problem.inputs=[size,colour] model.depth=1 hparams.class_weights=balanced",
    "tabm": "problem.target=[price,liked] problem.inputs=[size,colour] model.depth=1",
    "realmlp": "problem.inputs=[size,colour] model.depth=1",
    "transformer": "problem.target=[review,tags] problem.inputs=[history,day,labels] "
    "problem.features.tags.type=sequence problem.features.labels.type=sequence model.depth=1",
}
BACKBONES = sorted(n for n, model in entries("model").items() if hasattr(model, "weights"))
NEED_THE_HUB_EXTRA = {"hub", "dinov2", "pretrained_text", "pretrained_tokens"}


def recordings():
    for pitch in (300, 1500):
        Path(f"sounds/{pitch}").mkdir(parents=True)
        for number in range(5):
            samples = np.sin(np.arange(800 + number) * pitch / 1273)
            soundfile.write(f"sounds/{pitch}/{number}.wav", samples, 8000)
    return "problem=audio", "problem.path=sounds", "problem.features.audio.width=8"


def types_in(runs, group):
    manifests = (json.loads(Path(run, "manifest.json").read_text()) for run in runs)
    return {f["name"] for own in manifests for f in own["data"]["features"][group].values()}


def test_no_model_is_left_out():
    covered = {
        *ON_A_TABLE,
        *BACKBONES,
        "cnn",
        "forecaster",
        "tagger",
        "auto",
        "boosted_trees",
        *NEED_THE_HUB_EXTRA,
    }
    assert entries("model").keys() <= covered


def test_every_feature_type(tpu):
    rows = table(save_table("t.csv", mixed_rows(40)), "liked")
    runs = {name: (*rows, f"model={name}", *own.split()) for name, own in ON_A_TABLE.items()}
    runs["audio"], runs["forecast"] = recordings(), shop_forecast(30)
    sentences = write("train.conll", as_conll(tagged_sentences(40)))
    runs["tags"] = *table(sentences, "tags"), "problem.features.tokens.length=12"
    smaller_first = "hparams.stages={small:{image_size:8,epochs:1,augment:{rotation:0}}}"
    photos = *images(class_folders("photos", 4)), "model=cnn", "model.depth=1"
    runs["image"] = *photos, "hparams=augmented", smaller_first, "hparams.test_flips=both"
    tpu.run(*((*arguments, *ONE_STEP, f"out={name}") for name, arguments in runs.items()))
    assert all(step["writes"] and step["sums"] for step in tpu.computations("train step"))
    assert len(tpu.computations("train step")) == len(tpu.computations("eval step")) == 12
    assert types_in(runs, "inputs") == entries(INPUT).keys() - NEED_THE_HUB_EXTRA
    assert types_in(runs, "outputs") == entries(OUTPUT).keys()


@pytest.mark.parametrize("half", [0, 1])
def test_every_family_of_backbones(tpu, half):
    """A backbone's blocks repeat, so the top two stand for all in the backward pass."""
    names = [name for name in BACKBONES if name not in NEED_THE_HUB_EXTRA][half::2]
    photos = images(class_folders("photos", 2), 32)
    top = "model.weights=none", "hparams=linear_probe", "hparams.unfreeze=2"
    tpu.run(*((*photos, f"model={name}", *top, *ONE_STEP, f"out={name}") for name in names))
    assert [result_of(name)["status"] for name in names] == ["complete"] * len(names)
    for step in ("frozen backbone", "train step", "eval step"):
        assert len(tpu.computations(step)) == len(names) > 1
