import keras
import numpy as np
import pytest

from tpuexp import StepHParams
from tpuexp.config.hparams import HParams
from tpuexp.training.schedules import learning_rates
from tpuexp.training.state import TrainState, UpdateRule
from tpuexp.training.step import train_step

RANDOM = np.random.default_rng(0)
START = [RANDOM.normal(size=shape).astype("float32") for shape in ((3, 4), (4,))]
GRADIENTS = [[RANDOM.normal(size=w.shape).astype("float32") for w in START] for _ in range(6)]


def weights_after(name, all_gradients, *hparams):
    """`hparams` are the learning rate, momentum, weight decay and clipping norm."""
    optimizer, as_tensors = HParams(optimizer=name).create_optimizer(), keras.ops.convert_to_tensor
    state = TrainState(START, [], optimizer.init(START), 1.0, False)
    for step, gradients in enumerate(all_gradients, start=1):
        state, _ = train_step(
            keras.tree.map_structure(as_tensors, state),
            list(map(as_tensors, gradients)),  # in place of a batch
            StepHParams(*map(as_tensors, (*hparams, float(step)))),
            compute_gradients=lambda state, batch, hparams: (state, as_tensors(0.0), batch),
            rule=UpdateRule(optimizer),
            is_float16=False,
            is_pruned=[False, False],
            depths=[None, None],
        )
    return state.weights


@pytest.mark.parametrize("clip_norm", [None, 0.5, 100.0])
@pytest.mark.parametrize("name", ["adamw", "adam", "sgd", "rmsprop"])
def test_updates_equal_those_of_keras(name, clip_norm):
    options = {"beta_1" if "adam" in name else "momentum": 0.8, "global_clipnorm": clip_norm}
    decay = 0.1 if name == "adamw" else 0.0
    theirs = keras.optimizers.get(
        {"class_name": name, "config": {"learning_rate": 0.05, "weight_decay": decay, **options}}
    )
    variables = [keras.Variable(weight) for weight in START]
    theirs.exclude_from_weight_decay(variables[1:])
    for gradients in GRADIENTS:
        theirs.apply(list(map(keras.ops.convert_to_tensor, gradients)), variables)
    ours = weights_after(name, GRADIENTS, 0.05, 0.8, decay, clip_norm or 0.0)
    for weight, variable in zip(ours, variables, strict=True):
        np.testing.assert_allclose(weight, variable.numpy(), atol=2e-5)


def test_other_optimizers_add_the_decay_to_the_gradient_of_kernels_alone():
    kernel, bias = weights_after("sgd", [[0 * w for w in START]], 0.5, 0.0, 0.1, 0.0)
    np.testing.assert_allclose(kernel, 0.95 * START[0], rtol=1e-6)
    np.testing.assert_array_equal(bias, START[1])


def test_a_gradient_that_is_not_finite_leaves_the_weights_for_good():
    broken = [np.full_like(weight, np.nan) for weight in START]
    for weight, start in zip(
        weights_after("sgd", [broken, *GRADIENTS], 0.5, 0.0, 0.0, 0.0), START, strict=True
    ):
        np.testing.assert_array_equal(weight, start)


def test_cycles_fall_to_zero_four_times_and_each_is_twice_as_long():
    rates = learning_rates(HParams(schedule="cycles", epochs=15, warmup=0), 100, 0, 1500) / 0.003
    assert rates[[99, 299, 699, 1499]].max() < 1e-3
    assert min(cycle.max() for cycle in np.split(rates, [100, 300, 700])) > 0.999


@pytest.mark.parametrize(
    ("schedule", "at_60", "at_99"),
    [("constant", 2, 2), ("cosine", 1, 0.00077), ("ramp_decay", 2 * 0.5**4, 2 * 0.5**7.9)],
)
def test_schedules_warm_up_and_then_follow_their_shape(schedule, at_60, at_99):
    hparams = HParams(learning_rate=2.0, schedule=schedule, epochs=10, warmup=0.2, decay=0.5)
    rates = learning_rates(hparams, 10, 0, 100)
    np.testing.assert_allclose(rates[:21], np.arange(1, 22) * 2 / 21)
    np.testing.assert_allclose(rates[[60, 99]], [at_60, at_99], atol=1e-5)
    np.testing.assert_array_equal(learning_rates(hparams, 10, 37, 5), rates[37:42])
