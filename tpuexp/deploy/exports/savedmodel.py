"""The SavedModel format, for TensorFlow Serving. It takes raw values and returns labels."""

from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from tpuexp.catalog.feature import Features, InputFeature
from tpuexp.core.events import notify
from tpuexp.deploy.exports.graph import ExportRuntime, input_specs, output_tensors, weights_module
from tpuexp.deploy.exports.metadata import ExportMetadata, tensor_names
from tpuexp.deploy.runtimes import Arrays, Columns, RunRuntime
from tpuexp.typing import Array, Tensor

_SIGNATURE = "serving_default"
_RAW_SHAPES: dict[str | None, tuple[str, list[None]]] = {
    **dict.fromkeys(("file", "text", "items"), ("string", [None])),
    "number": ("float64", [None]),
    "numbers": ("float64", [None, None]),
}


def write(source: RunRuntime, metadata: ExportMetadata, path: Path, samples: object) -> None:
    """Write the model, and update `metadata` with its raw inputs and its tensor names."""
    problem, features = metadata.problem_and_features()
    for name, feature in features.inputs.items():
        if _takes_raw(feature):
            dtype, shape = _RAW_SHAPES[feature.raw_type]
            metadata.inputs[name] |= {"dtype": dtype, "shape": shape, "preprocessing": None}
        else:
            notify(f"The graph cannot preprocess {name}, so it takes parsed values.", warning=True)
    for name, entry in metadata.outputs.items():
        is_decoded = entry["holds"] != "values"
        entry["tensor"] = features.metric_name(name, entry["holds"]) if is_decoded else name
        while is_decoded and entry["tensor"] in features.outputs:
            entry["tensor"] += "_"

    def serve(*given: Tensor) -> dict[str, Tensor]:
        parsed = dict(zip(features.inputs, given, strict=True))
        for name, feature in features.inputs.items():
            if metadata.inputs[name]["preprocessing"] is None:
                values = feature.parse_raw(problem.cleaned_in_graph(features, name, parsed[name]))
                parsed[name] = tf.ensure_shape(values, [None, *feature.shape])
        scores = source.scoring(parsed)
        labels = {name: f.decode_in_graph(scores[name]) for name, f in features.outputs.items()}
        decoded = {name: values for name, values in labels.items() if values is not None}
        return decoded | output_tensors(scores, metadata, features)

    signatures = {_SIGNATURE: tf.function(serve, input_specs(metadata), autograph=False)}
    tf.saved_model.save(weights_module(source), str(path), signatures)
    _name_inputs_as_columns(path, features)
    for name, entry in metadata.inputs.items():
        entry["tensor"] = name


class LoadedModel(ExportRuntime):
    """Runs the serving signature in a session, as TensorFlow Serving does."""

    def __init__(self, path: Path, metadata: ExportMetadata, features: Features) -> None:
        super().__init__(metadata, features)
        self._session = tf.compat.v1.Session(graph=tf.Graph())
        with self._session.graph.as_default():
            graph = tf.compat.v1.saved_model.load(self._session, ["serve"], str(path))
        signature = graph.signature_def[_SIGNATURE]
        self._feeds = {key: tensor.name for key, tensor in signature.inputs.items()}
        self._fetches = {key: tensor.name for key, tensor in signature.outputs.items()}

    def inputs(self, stored: Columns) -> Arrays:
        raw = {
            name: _as_batch([feature.raw_of(value) for value in stored[name]], feature)
            for name, feature in self.features.inputs.items()
            if self.metadata.inputs[name]["preprocessing"] is None
        }
        return raw if len(raw) == len(stored) else super().inputs(stored) | raw

    def run(self, inputs: Arrays) -> Arrays:
        feeds = {self._feeds[key]: values for key, values in self.by_tensor_name(inputs).items()}
        return self.read_scores(self._session.run(self._fetches, feeds))


def _takes_raw(feature: InputFeature) -> bool:
    return bool(feature.raw_type) and type(feature).parse_raw is not InputFeature.parse_raw


def _as_batch(values: list[Any], feature: InputFeature) -> Array:
    if feature.raw_type != "numbers":
        return np.array(values, float if feature.raw_type == "number" else object)
    longest = max(map(len, values))
    return np.array([np.pad(v, (longest - len(v), 0), constant_values=np.nan) for v in values])


def _name_inputs_as_columns(path: Path, features: Features) -> None:
    """Rename the signature's inputs from Python identifiers to the data's column names."""
    file, saved = path / "saved_model.pb", SavedModel()
    saved.ParseFromString(file.read_bytes())
    inputs = saved.meta_graphs[0].signature_def[_SIGNATURE].inputs
    plain = tensor_names(features.all)
    copies = {name: inputs[plain[name]].SerializeToString() for name in features.inputs}
    inputs.clear()
    for name, content in copies.items():
        inputs[name].ParseFromString(content)
    file.write_bytes(saved.SerializeToString())
    (path / "fingerprint.pb").unlink(missing_ok=True)  # it is optional, and now out of date
