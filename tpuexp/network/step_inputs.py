"""Runs, in the compiled step, the preprocessing and mixing that the input pipeline left to it."""

from keras import ops

from tpuexp.catalog.feature import Features, StepTransform
from tpuexp.typing import Batch, Inputs, Tensor


def transform_inputs(inputs: Inputs, features: Features) -> Inputs:
    """Apply its `StepTransform` to each input that arrives as a dict of values and draws."""
    return {
        name: _transform(features, name).apply(**given) if isinstance(given, dict) else given
        for name, given in inputs.items()
    }


def transform_batch(batch: Batch, features: Features) -> Batch:
    """Transform the inputs. With mixup or cutmix, blend each example with the one before it."""
    batch = batch | {"inputs": transform_inputs(batch["inputs"], features)}
    if (drawn := batch.pop("mixing", None)) is None:
        return batch

    def blend(values: Tensor) -> Tensor:
        share = ops.reshape(drawn["share"], [-1] + [1] * (len(values.shape) - 1))
        return share * values + (1 - share) * ops.roll(values, 1, axis=0)

    ((name, values),) = batch["inputs"].items()
    mixed = _transform(features, name).mix(values, ops.roll(values, 1, axis=0), drawn)
    weights = dict(batch["weights"])
    for output, class_weights in batch.pop("class_weights", {}).items():
        weights[output] = weights[output] * blend(class_weights)
    targets = {output: blend(target) for output, target in batch["targets"].items()}
    return batch | {"inputs": {name: mixed}, "targets": targets, "weights": weights}


def _transform(features: Features, name: str) -> StepTransform:
    transform = features.inputs[name].step_transform()
    assert transform
    return transform
