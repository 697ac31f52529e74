"""What the export formats share: the network as a graph with named inputs and outputs."""

from collections.abc import Mapping
from importlib import import_module
from types import ModuleType

import tensorflow as tf

from tpuexp.catalog.feature import Features
from tpuexp.core.errors import UserError
from tpuexp.core.extras import install_command
from tpuexp.deploy.exports.metadata import ExportMetadata
from tpuexp.deploy.runtimes import Arrays, RunRuntime, Runtime
from tpuexp.typing import Tensor


class ExportRuntime(Runtime):
    def __init__(self, metadata: ExportMetadata, features: Features) -> None:
        super().__init__(features)
        self.metadata = metadata

    def by_tensor_name(self, inputs: Arrays) -> Arrays:
        return {self.metadata.inputs[name]["tensor"]: values for name, values in inputs.items()}

    def read_scores(self, tensors: Arrays) -> Arrays:
        """Turn the export's output tensors back into raw scores, by feature name."""
        scores = {}
        for name, entry in self.metadata.outputs.items():
            values, feature = tensors[entry["tensor"]], self.features.outputs[name]
            raw = values if entry["holds"] == "scores" else feature.scores_of(values)
            assert raw is not None  # an output that cannot be inverted is exported as scores
            scores[name] = raw
        return scores


def input_specs(metadata: ExportMetadata) -> list[tf.TensorSpec]:
    return [tf.TensorSpec(e["shape"], e["dtype"], e["tensor"]) for e in metadata.inputs.values()]


def output_tensors(
    scores: Mapping[str, Tensor], metadata: ExportMetadata, features: Features
) -> dict[str, Tensor]:
    tensors = {}
    for name, entry in metadata.outputs.items():
        is_raw, feature = entry["holds"] == "scores", features.outputs[name]
        tensors[entry["tensor"]] = scores[name] if is_raw else feature.activate(scores[name])
    return tensors


def network_function(
    source: RunRuntime, metadata: ExportMetadata, batch: int | None
) -> tf.types.experimental.PolymorphicFunction:
    """Return the network with its export signature. `batch` is the size that Keras sees."""

    def network(*parsed: Tensor) -> dict[str, Tensor]:
        scores = source.scoring(dict(zip(metadata.inputs, parsed, strict=True)))
        return output_tensors(scores, metadata, source.features)

    specs = input_specs(metadata)
    inner = [tf.TensorSpec([batch, *spec.shape[1:]], spec.dtype) for spec in specs]
    traced = tf.function(network, inner, autograph=False)
    return tf.function(lambda *parsed: traced(*parsed), specs, autograph=False)


def weights_module(source: RunRuntime) -> tf.Module:
    """Hold only the weights, since `tf.saved_model.save` would trace every Keras layer."""
    module = tf.Module()
    module.weights = source.variables
    return module


def import_extra(module: str) -> ModuleType:
    try:
        return import_module(module)
    except ImportError as error:
        raise UserError(
            f"LiteRT and ONNX need the export extra: cannot import {module.partition('.')[0]}.",
            f"To install it: {install_command('export')}",
        ) from error
