"""A trained run predicts on the hardware that is asked for, in a way that suits it."""

import json
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import tpuexp as library
from tpuexp.deploy.serving import server
from tpuexp.network.saved import in_float32

from commands import QUICK, model_of, rows_of, tpuexp
from made_tables import save_table, table


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Trained in bfloat16."""
    folder = tmp_path_factory.mktemp("placing")
    points = np.random.default_rng(0).normal(size=(60, 2)).round(4)
    data = save_table(folder / "t.csv", [{"a": a, "b": b, "y": a - 2 * b} for a, b in points])
    model = ("model=mlp", "model.width=8", "hparams.epochs=1", "trainer.precision=bfloat16")
    tpuexp(*table(data, "y"), *model, f"out={folder}/run").succeeded()
    return folder / "run"


@pytest.fixture
def served(monkeypatch):
    """The model that `serve` loads, which then listens on no port."""
    loaded = []
    monkeypatch.setattr(server, "serve", lambda load, *others: loaded.append(load()))
    return loaded


def test_the_trainer_can_be_chosen_anywhere_among_the_arguments(run):
    data = run.with_name("t.csv")
    assert "Device: CPU" in tpuexp("evaluate", run, "trainer=cpu").succeeded().out
    tpuexp("predict", "trainer=cpu", run, data, "trainer.devices=1", "-o", "p.csv").succeeded()
    assert len(rows_of("p.csv")) == 60
    assert library.load(run).evaluate(trainer="cpu")
    with pytest.raises(library.UserError, match="needs a GPU"):
        library.load(run).predict(data, trainer="gpu")


@pytest.mark.parametrize(
    ("argument", "words"),
    [
        ("trainer=gpu", "needs a GPU"),
        ("trainer=tpu", "needs a TPU"),
        ("trainer=cpo", "Did you mean cpu"),
        ("trainer=multi_worker", "only trains"),
        ("trainer.accumulate=2", "only applies to training"),
        ("trainer.devices=1,2", "one value"),
        ("trainer.device=1", "trainer.devices"),
    ],
)
def test_a_trainer_that_cannot_predict_is_refused(run, argument, words):
    tpuexp("evaluate", run, argument).refused(words)


def test_predictions_are_not_written_to_a_folder_named_like_a_url(run):
    tpuexp("predict", run, "--split=train", "-o", "gs://b/p.csv").refused("Give -o a path")
    assert not list(Path().iterdir())


def test_on_a_cpu_a_bfloat16_run_predicts_in_float32_as_it_is_served(run, served):
    assert "mixed_bfloat16" in {layer.dtype_policy.name for layer in model_of(run).layers}
    rows = rows_of(data := run.with_name("t.csv"))
    tpuexp("predict", run, data, "-o", "p.csv").succeeded()
    tpuexp("serve", run).succeeded()
    examples = [{name: float(row[name]) for name in "ab"} for row in rows]
    answers = served[0].predict(served[0].parse(examples, [""] * len(rows)))
    predicted = [float(row["y"]) for row in rows_of("p.csv")]
    assert predicted == pytest.approx([float(answer["y"]) for answer in answers], abs=1e-4)


def test_float32_reaches_casts_and_the_constants_of_layers():
    def model(policy, dtype):
        inputs = keras.Input((1,))
        scaled = keras.layers.Normalization(mean=0.123456, variance=0.7654, dtype=policy)(inputs)
        return keras.Model(inputs, keras.ops.cast(inputs, dtype) + scaled)

    model("mixed_bfloat16", "bfloat16").save("half.keras")
    with in_float32(Path("half.keras")) as file:
        widened = keras.saving.load_model(file)
    values = np.array([[1.2345]], "float32")
    assert np.array_equal(widened(values), model("float32", "float32")(values))


def test_serve_opens_one_gpu_and_takes_its_memory_as_needed(run, served, monkeypatch):
    gpus, calls = [tf.config.PhysicalDevice(f"/physical_device:GPU:{n}", "GPU") for n in (0, 1)], []
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda kind: gpus)
    monkeypatch.setattr(tf.config, "set_visible_devices", lambda *given: calls.append(given))
    monkeypatch.setattr(tf.config.experimental, "set_memory_growth", lambda *g: calls.append(g))
    monkeypatch.setattr(tf.config.experimental, "get_device_details", lambda gpu: {})
    tpuexp("serve", run).succeeded()
    assert calls == [(gpus[:1], "GPU"), (gpus[0], True)]
    tpuexp("serve", run, "trainer=cpu").succeeded()
    assert calls[2:] == [([], "GPU")]
    tpuexp("serve", run, "trainer=tpu").refused("auto, cpu or gpu")


@pytest.mark.slow
def test_a_recurrent_encoder_takes_no_cudnn_op_where_keras_sees_a_gpu(monkeypatch):
    monkeypatch.setattr("keras.src.backend.tensorflow.rnn._is_gpu_available", lambda: True)
    rows = [{"words": f"a b {'cd'[n % 2]}", "y": "yn"[n % 2]} for n in range(20)]
    keys = ("type=sequence", "encoder=rnn", "width=4", "depth=1")
    encoder = [f"problem.features.words.{key}" for key in keys]
    tpuexp(*table(save_table("t.csv", rows), "y"), *encoder, *QUICK, "out=run").succeeded()
    assert json.loads(tpuexp("evaluate", "run", "--json").succeeded().out)["metrics"]
