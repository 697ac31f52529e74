"""Networks are built, scored and evaluated on a machine that has only JAX."""

import json
import os
import sys

import pytest

from commands import in_a_process, prepared
from made_tables import mixed_rows, save_table, table

SCRIPT = """
import json, sys
sys.modules["tensorflow"] = None

from dataclasses import replace

import keras
import numpy as np
import tpuexp.evaluation.error_analysis
import tpuexp.network.saved
from tpuexp import Features, declare_feature
from tpuexp.catalog.feature import features_from_config
from tpuexp.catalog.lookup import find
from tpuexp.config.keys import field_hints, literals_of
from tpuexp.network.network import Network, NetworkSpec
from tpuexp.network.step_inputs import transform_inputs

table = features_from_config(json.loads(sys.argv[1]))
liked = {"liked": table.outputs["liked"]}
forecast = declare_feature("output", "next", {"type": "timeseries", "continues": "history"})
table = replace(table, outputs={**table.outputs, "next": forecast})
media = Features(
    {name: declare_feature("input", name, {"type": name, **keys})
     for name, keys in [("image", {"size": 32}), ("audio", {"seconds": 0.1, "depth": 1})]},
    liked,
)
small = {"width": 8, "depth": 1}
every_encoder = {
    f"{name} {encoder}": replace(feature, encoder=encoder, width=8)
    for name, feature in table.inputs.items()
    for encoder in literals_of(field_hints(type(feature)).get("encoder", int))
}
cases = [
    ("linear", {}, Features(every_encoder, liked)),
    ("mlp", small, media),
    ("wide_deep", small, table),
    ("transformer", small, table),
    ("ft_transformer", small, media),
    ("cnn", small, media),
    *((name, {"weights": "none"}, media) for name in sys.argv[2:]),
]
# JAX compiles a program to draw each shape of weights, which would take most of the time.
keras.initializers.VarianceScaling.__call__ = lambda self, shape, dtype=None: np.zeros(shape)
for name, settings, features in cases:
    Network(NetworkSpec(find("model", name)(**settings), features, "all", False), seed=0)
    print(name, flush=True)
assert len(every_encoder) > 15

images = {"values": np.zeros((2, 32, 32, 3), np.uint8), "drawn": {}}
assert transform_inputs({"image": images}, media)["image"].dtype == "float32"
assert table.outputs["liked"].loss(np.eye(2), np.eye(2), 0.0).shape == (2,)
"""


@pytest.mark.extras
@pytest.mark.forks(False)
def test_models_and_feature_types_build_where_tensorflow_cannot_be_imported(monkeypatch):
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    path = save_table("t.csv", [row | {"reply": row["review"]} for row in mixed_rows(60)])
    features = prepared(*table(path, "[price,liked,labels,mirror,reply]")).features
    command = [sys.executable, "-c", SCRIPT, json.dumps(features.to_config()), "mobilenet"]
    ended = in_a_process(command=command, env=os.environ | {"KERAS_BACKEND": "jax"}).succeeded()
    assert ended.out.split()[-1] == "mobilenet"
