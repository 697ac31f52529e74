"""The SavedModel format, for TensorFlow Serving. It takes raw values and returns labels."""

from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from tpuexp.catalog.feature import Features, InputFeature
from tpuexp.core.events import notify
from tpuexp.deploy.exports.graph import ExportRuntime, input_specs, output_tensors, weights_module
from tpuexp.deploy.exports.metadata import ExportMetadata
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
        column = features.column_of(name)
        if column != name and _takes_raw(feature) and _takes_raw(features.inputs[column]):
            del metadata.inputs[name]  # the column's one raw value is parsed for each
        elif _takes_raw(feature):
            dtype, shape = _RAW_SHAPES[feature.raw_type]
            metadata.inputs[name] |= {"dtype": dtype, "shape": shape, "preprocessing": None}
        else:
            notify(f"The graph cannot preprocess {name}, so it takes parsed values.", warning=True)
    for name, entry in metadata.outputs.items():
        is_decoded = entry["holds"] != "values"
        entry["tensor"] = features.metric_name(name, entry["holds"]) if is_decoded else name
        while is_decoded and entry["tensor"] in features.outputs:
            entry["tensor"] += "_"

    def serve(*tensors: Tensor) -> dict[str, Tensor]:
        given, parsed = dict(zip(metadata.inputs, tensors, strict=True)), {}
        for name, feature in features.inputs.items():
            column = features.column_of(name)
            tensor = name if name in given else column
            parsed[name] = given[tensor]
            if metadata.inputs[tensor]["preprocessing"] is None:
                values = feature.parse_raw(problem.cleaned_in_graph(features, column, parsed[name]))
                parsed[name] = tf.ensure_shape(values, [None, *feature.shape])
        scores = source.scoring(parsed)
        labels = {name: f.decode_in_graph(scores[name]) for name, f in features.outputs.items()}
        decoded = {name: values for name, values in labels.items() if values is not None}
        return decoded | output_tensors(scores, metadata, features)

    signatures = {_SIGNATURE: tf.function(serve, input_specs(metadata), autograph=False)}
    tf.saved_model.save(weights_module(source), str(path), signatures)
    _name_inputs_as_columns(path, metadata)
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
        entries, features = self.metadata.inputs, self.features.inputs
        raw = {
            name: _as_batch([features[name].raw_of(v) for v in stored[name]], features[name])
            for name, entry in entries.items()
            if entry["preprocessing"] is None
        }
        values = raw if len(raw) == len(entries) else super().inputs(stored) | raw
        return {name: values[name] for name in entries}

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


def _name_inputs_as_columns(path: Path, metadata: ExportMetadata) -> None:
    """Rename the signature's inputs from Python identifiers to the data's column names."""
    file, saved = path / "saved_model.pb", SavedModel()
    saved.ParseFromString(file.read_bytes())
    inputs = saved.meta_graphs[0].signature_def[_SIGNATURE].inputs
    copies = {
        n: inputs[entry["tensor"]].SerializeToString() for n, entry in metadata.inputs.items()
    }
    inputs.clear()
    for name, content in copies.items():
        inputs[name].ParseFromString(content)
    file.write_bytes(saved.SerializeToString())
    (path / "fingerprint.pb").unlink(missing_ok=True)  # it is optional, and now out of date
