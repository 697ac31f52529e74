"""Lays a problem's inputs out as the columns of one matrix, for LightGBM and for its layer alike.

The functions take Keras's symbolic tensors or arrays of examples, so both get the same columns.
"""

from collections.abc import Mapping

from tpuexp import Features, InputFeature
from tpuexp.typing import Tensor

from ...features.scalar.date import Date
from ...features.sequence.timeseries import TimeseriesInput
from ...lazy import ops
from ..inputs import inputs_of_type
from .nodes import LARGEST, MISSING

INPUT_TYPES = ("number", "category", "binary", "date", "vector", "timeseries", "set")
_ROUNDING = 1e-6
_WAVE_STEPS = 2.0**16


def columns_of(features: Features, inputs: Mapping[str, Tensor]) -> Tensor:
    """Return the category inputs' ids, then the number inputs, and then all the rest."""

    def of_type(name: str) -> list[Tensor]:
        return [inputs[key] for key in inputs_of_type(features, name)]

    parts = []
    if categories := of_type("category"):
        parts.append(ops.cast(ops.stack(categories, axis=1), "float32"))
    if numbers := of_type("number"):
        pairs = ops.stack(numbers, axis=1)
        parts.append(_marked(pairs[:, :, 0], pairs[:, :, 1]))
    if binaries := of_type("binary"):
        parts.append(ops.concatenate(binaries, axis=1))
    for name, feature in features.inputs.items():
        if feature.base_type not in ("category", "number", "binary"):
            parts.append(_several_columns(feature, inputs[name]))
    return parts[0] if len(parts) == 1 else ops.concatenate(parts, axis=1)


def _marked(numbers: Tensor, known: Tensor) -> Tensor:
    # The median is 0 only up to rounding, and LightGBM would cut between 0 and that error.
    numbers = ops.where(ops.abs(numbers) > _ROUNDING, numbers, 0.0)
    return ops.where(known > 0.5, ops.clip(numbers, -LARGEST, LARGEST), MISSING)


def _several_columns(feature: InputFeature, value: Tensor) -> Tensor:
    if isinstance(feature, TimeseriesInput):
        numbers = feature.level_and_residuals(value)[1] if feature.relative else value[:, :, 0]
        return _marked(numbers, value[:, :, 1])
    if isinstance(feature, Date):
        # Unrounded, a wave that should be the same on each Monday would differ in its last digits.
        waves = ops.round(value[:, 1:] * _WAVE_STEPS)
        return ops.concatenate([value[:, :1], waves], axis=1) if feature.trend else waves
    if feature.base_type == "set":  # its last column counts the members that training never saw
        return value[:, :-1] if value.shape[1] > 1 else value * 0
    return value
