"""TabM, RealMLP, and models that give a vector for each of several members."""

import json
from pathlib import Path

import keras
import numpy as np
import pytest
from scipy.special import log_softmax, softmax

from tpuexp.network.network import Network, NetworkSpec
from tpuexp.registry.features.scalar.category import CategoryInput
from tpuexp.registry.models.scaling import LearnedScale
from tpuexp.training.objective import Objective

from commands import composed, prepared, result_of, tpuexp
from made_tables import mixed_rows, save_table, table

MODELS = {
    "tabm": ("model=tabm", "model.members=3", "model.width=8"),
    "tabm_separate": ("model=tabm", "model.members=3", "model.width=8", "model.shared=false"),
    "realmlp": ("model=realmlp", "model.width=8"),
}


def network_of(*arguments):
    spec = NetworkSpec(
        composed(*arguments).experiment.model, prepared(*arguments).features, "all", False
    )
    return Network(spec, seed=0)


def small_table(targets="[price,liked]"):
    return *table(save_table("t.csv", mixed_rows(40)), targets), "problem.inputs=[size,colour]"


def test_members_train_on_their_mean_loss_and_predict_their_mean_probability():
    network = network_of(*small_table(), *MODELS["tabm"])
    random = np.random.default_rng(0)
    for weight in network.full_model.weights:  # so that the members disagree
        weight.assign(random.normal(0, 0.5, weight.shape))
    inputs = {"size": np.float32([[-1, 1], [2, 1]]), "colour": np.int32([1, 2])}
    targets = {"liked": np.float32([[1, 0], [0, 1]]), "price": np.float32([[[1, 1]], [[-2, 1]]])}
    shares = np.float32([0.25, 0.75])
    batch = {"inputs": inputs, "targets": targets, "weights": dict.fromkeys(targets, shares)}
    batch = keras.tree.map_structure(keras.ops.convert_to_tensor, batch)
    objective = Objective(network.parts, network.features)
    given = objective.apply_frozen(batch["inputs"])
    own = {name: np.reshape(rows, (2, 3, -1)) for name, rows in network.train_model(given).items()}

    entropies = -np.sum(targets["liked"][:, None] * log_softmax(own["liked"], -1), -1)
    squares = (own["price"][..., 0] - targets["price"][..., 0]) ** 2
    loss = objective.training_loss(batch, given, smoothing=0.0, shares=1)
    assert float(loss) == pytest.approx((entropies + squares).mean(1) @ shares, rel=1e-5)

    probabilities = softmax(own["liked"], -1).mean(1)
    assert not np.allclose(probabilities, softmax(own["liked"].mean(1), -1), atol=1e-3)
    scores = objective.score(batch)["scores"]
    np.testing.assert_allclose(softmax(scores["liked"], -1), probabilities, rtol=1e-5)
    np.testing.assert_allclose(scores["price"], own["price"].mean(1), rtol=1e-5)
    saved = network.full_model(dict(zip(network.full_model.input, inputs.values(), strict=True)))
    np.testing.assert_allclose(saved["liked"], probabilities, rtol=1e-5)


def test_members_cannot_generate_text():
    data = table(save_table("t.csv", mixed_rows(40)), "review")
    tpuexp("check", *data, "problem.inputs=[size]", "model=tabm").refused("cannot generate")


def test_a_forecast_s_head_reads_the_past_for_each_member():
    rows = [{"day": f"2024-01-{day:02}", "y": day % 7} for day in range(1, 31)]
    data = ("problem=forecast", f"problem.path={save_table('y.csv', rows)}", "problem.target=y")
    model = network_of(*data, "problem.window=3", "problem.horizon=2", *MODELS["tabm"]).full_model
    ones = keras.tree.map_structure(lambda x: np.ones((5, *x.shape[1:]), x.dtype), model.input)
    assert model(ones).shape == (5, 2)


def test_a_scale_s_speed_changes_its_steps_and_not_its_start():
    layer = LearnedScale((2,), speed=10.0)
    np.testing.assert_allclose(layer(np.float32([[3, 4]])), [[3, 4]], rtol=1e-6)
    layer.gamma.assign_add([0.1, 0])
    np.testing.assert_allclose(layer(np.float32([[3, 4]])), [[6, 4]], rtol=1e-6)


@pytest.mark.extras
@pytest.mark.parametrize("name", ["tabm_separate", "realmlp"])
def test_each_learns_a_table_and_its_exports_score_as_it_does(name):
    data = table(save_table("t.csv", mixed_rows(200)), "liked" if name != "realmlp" else "price")
    short = (
        "problem.inputs=[size,colour,review,point]",
        "hparams.epochs=8",
        "hparams.batch_size=16",
    )
    tpuexp(*data, *MODELS[name], *short, "out=run").succeeded()
    reported = result_of("run")["metrics"]["validation"]
    assert reported.get("auc", reported.get("r2")) > 0.8
    for kind in ("onnx", "litert"):
        tpuexp("export", "run", "--format", kind, "-o", kind).succeeded()
        scores = json.loads(Path(f"{kind}.json").read_text())["validation"]["export"]
        assert scores == pytest.approx(reported, rel=1e-3)


@pytest.mark.parametrize("rules", [1, 2])
def test_an_embedding_keeps_rare_values_and_is_penalized_unless_the_run_is_older(rules):
    counts = {f"common {n}": 3 for n in range(64)} | {f"rare {n}": 1 for n in range(8)}
    feature = CategoryInput(data_rules=rules).fit(counts)
    ids = keras.Input((), dtype="int32")
    model = keras.Model(ids, feature.encode(ids, None))
    penalty = 30 / 200 * np.sum(model.get_weights()[0] ** 2)
    assert len(feature.values) == (64 if rules == 1 else 72)
    assert list(map(float, model.losses)) == pytest.approx([] if rules == 1 else [penalty])
    assert CategoryInput(data_rules=rules).extend(feature, counts).count == 0
