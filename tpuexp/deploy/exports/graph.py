"""What the formats share: the network as a function of named tensors, and reading its outputs."""

from collections.abc import Mapping
from importlib import import_module
from typing import Any

import tensorflow as tf

from tpuexp.catalog.feature import Features
from tpuexp.core.errors import UserError
from tpuexp.deploy.exports.metadata import Description
from tpuexp.deploy.runtimes import Arrays, RunRuntime, Runtime
from tpuexp.typing import Tensor


class ExportRuntime(Runtime):
    def __init__(self, description: Description, features: Features) -> None:
        super().__init__(features)
        self.description = description

    def by_tensor(self, inputs: Arrays) -> Arrays:
        return {self.description.inputs[name]["tensor"]: values for name, values in inputs.items()}

    def scores_in(self, tensors: Mapping[str, Any]) -> Arrays:
        return {
            name: tensors[told["tensor"]]
            if told["holds"] == "scores"
            else self.features.outputs[name].scores_of(tensors[told["tensor"]])
            for name, told in self.description.outputs.items()
        }


def output_tensors(
    scores: Mapping[str, Tensor], description: Description, features: Features
) -> dict[str, Tensor]:
    return {
        told["tensor"]: scores[name]
        if told["holds"] == "scores"
        else features.outputs[name].activate(scores[name])
        for name, told in description.outputs.items()
    }


def network_function(source: RunRuntime, description: Description, batch: int | None) -> Any:
    """From parsed values, with the described signature. `batch` is the size that Keras sees."""

    def network(*parsed: Tensor) -> dict[str, Tensor]:
        scores = source.scoring(dict(zip(description.inputs, parsed, strict=True)))
        return output_tensors(scores, description, source.features)

    inputs = description.inputs.values()
    specs = [tf.TensorSpec(told["shape"], told["dtype"], told["tensor"]) for told in inputs]
    inner = [tf.TensorSpec([batch, *spec.shape[1:]], spec.dtype) for spec in specs]
    traced = tf.function(network, inner, autograph=False)
    return tf.function(lambda *parsed: traced(*parsed), specs, autograph=False)


def holding_weights(source: RunRuntime) -> Any:
    """Something for `tf.saved_model.save`, without the Keras layers that it would trace too."""
    module = tf.Module()
    module.weights = [variable.value for variable in source.full_model.variables]
    return module


def needed(module: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        raise UserError(
            f"LiteRT and ONNX need the export extra: {module.partition('.')[0]} does not load.",
            "In a clone of tpuexp: pip install '.[export]'",
        ) from error
