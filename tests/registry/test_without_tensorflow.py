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

import numpy as np
import tpuexp.evaluation.error_analysis
import tpuexp.evaluation.scoring
import tpuexp.network.saved
from tpuexp import Features, declare_feature
from tpuexp.catalog.feature import features_from_config
from tpuexp.catalog.lookup import find
from tpuexp.network.network import Network, NetworkSpec
from tpuexp.network.step_inputs import transform_inputs

table = features_from_config(json.loads(sys.argv[1]))
media = Features(
    {name: declare_feature("input", name, {"type": name, **keys})
     for name, keys in [("image", {"size": 32}), ("audio", {"seconds": 0.1, "depth": 1})]},
    {"liked": table.outputs["liked"]},
)
small = {"width": 8, "depth": 1}
for name, settings, features in [
    ("wide_deep", small, table),
    ("transformer", small, table),
    ("ft_transformer", small, media),
    ("cnn", small, media),
]:
    Network(NetworkSpec(find("model", name)(**settings), features, "all", False), seed=0)

images = {"values": np.zeros((2, 32, 32, 3), np.uint8), "drawn": {}}
assert transform_inputs({"image": images}, media)["image"].dtype == "float32"
assert table.outputs["liked"].loss(np.eye(2), np.eye(2), 0.0).shape == (2,)
"""


@pytest.mark.extras
@pytest.mark.forks(False)
def test_models_and_feature_types_build_where_tensorflow_cannot_be_imported(monkeypatch):
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    path = save_table("t.csv", mixed_rows(60))
    features = prepared(*table(path, "[price,liked,labels,review]")).features
    command = [sys.executable, "-c", SCRIPT, json.dumps(features.to_config())]
    in_a_process(command=command, env=os.environ | {"KERAS_BACKEND": "jax"}).succeeded()
