"""Whatever changes a result changes the key that it is kept under."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tpuexp.config.keys import flatten

from commands import composed, prepared

# Each choice of a small network, with its options.
CHOICES = {
    "seed": [0, 1],
    "activation": ["relu", "tanh"],
    "precision": ["float32", "mixed_bfloat16"],
    "halves": [(0, 1), (1, 0), (0, 0), (1, 1)],
    "merge": ["subtract", "add", "maximum"],
    "middle_of_constant": [1.0, 2.0],
    "scale": [1.0, 1.0001],
    "output": [0, 1],
}
PLAIN = {name: options[0] for name, options in CHOICES.items()}
networks = st.fixed_dictionaries({name: st.sampled_from(o) for name, o in CHOICES.items()})
changes = st.sampled_from([{name: o} for name, options in CHOICES.items() for o in options])


def build(seed, activation, precision, halves, merge, middle_of_constant, scale, output):
    import keras

    values = keras.Input((3,))
    initializer = keras.initializers.GlorotUniform(seed)
    dense = keras.layers.Dense(2400, activation, kernel_initializer=initializer, dtype=precision)
    parts = keras.ops.split(keras.ops.cast(dense(values), "float32"), 2, axis=-1)
    merged = getattr(keras.ops, merge)(*(parts[half] for half in halves))
    constant = np.ones(1200, np.float32)  # too long for NumPy to print in full
    constant[500:700] = middle_of_constant
    scaled = keras.layers.Rescaling(scale)(keras.ops.multiply(merged, constant))
    return keras.Model(values, keras.ops.split(scaled, 2, axis=-1)[output])


@settings(max_examples=25)
@given(networks, changes)
@example(PLAIN, {"halves": (1, 0)})
@example(PLAIN, {"output": 1})
@example(PLAIN, {"middle_of_constant": 2.0})
@example(PLAIN, {"precision": "mixed_bfloat16"})
@example(PLAIN, {})
def test_networks_have_one_digest_only_if_they_compute_the_same(choices, change):
    from tpuexp.network.digests import network_digest

    one, other = build(**choices), build(**choices | change)
    values = np.random.default_rng(0).normal(size=(4, 3)).astype(np.float32)
    if network_digest(one) == network_digest(other):
        assert np.array_equal(one(values), other(values))
    else:
        assert choices != choices | change  # a second build must find the cache


# Another value for the keys that hold no number.
NOT_A_NUMBER = {
    "problem.metric": "loss",
    "model.activation": "tanh",
    "hparams.optimizer": "sgd",
    "hparams.optimizer_options": {"beta_2": 0.9},
    "hparams.max_backbone_rate": 0.1,
    "hparams.batch_scaling": "sqrt",
    "hparams.schedule": "constant",
    "hparams.class_weights": "balanced",
    "hparams.augment.flip": "both",
    "hparams.augment.views": 2,
    "hparams.test_flips": "both",
    "hparams.unfreeze": 0,
    "hparams.clip_norm": 1.0,
    "hparams.patience": 1,
    "hparams.goal": 0.5,
    "hparams.initial_weights": "model.keras",
    "hparams.conv_widths": [4],
    "trainer.devices": 2,
    "trainer.callbacks": ["mine"],
}
SAME_RESULT = (
    "hparams.prune.",
    "trainer.checkpoint_seconds",
    "trainer.cache_gb",
    "trainer.profile",
)


def another(value):
    if isinstance(value, bool):
        return not value
    return value + (1 if isinstance(value, int) else 0.01)


@pytest.fixture(scope="module")
def staged():
    arguments = ("model=mlp", "hparams.stages={first:{}}")
    return composed(*arguments), prepared(*arguments)


def stage_key(experiment, data, **hardware):
    from tpuexp.training.shared_stages import SharedStages

    hardware = {"description": "CPU", "precision": "float32", "xla": False} | hardware
    return SharedStages(None, experiment, data, SimpleNamespace(**hardware))._key(
        experiment.stages[0]
    )


def test_every_number_and_switch_is_in_the_key_of_a_shared_stage(staged):
    composition, data = staged
    experiment = composition.experiment
    values = flatten(experiment.to_config())
    changed = {key: another(v) for key, v in values.items() if isinstance(v, int | float)}
    changed |= NOT_A_NUMBER | {"problem.data_rules": 1, "hparams.layer_decay": 0.5}
    key = stage_key(experiment, data)
    same = [n for n, v in changed.items() if stage_key(composition.variant({n: v}), data) == key]
    assert same == [name for name in changed if name.startswith(SAME_RESULT)]
    assert "trainer.accumulate" in changed
    assert stage_key(experiment, replace(data, digest="other")) != key
    for hardware in ({"description": "GPU"}, {"precision": "bfloat16"}, {"xla": True}):
        assert stage_key(experiment, data, **hardware) != key
