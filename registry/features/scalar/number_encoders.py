"""Encodes number columns. Those with the same settings go through the same few layers.

`piecewise` and `periodic` follow Gorishniy, Rubachev and Babenko, "On Embeddings for Numerical
Features in Tabular Deep Learning" (2022).
"""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from tpuexp.typing import Array, Tensor

from ...lazy import keras, layers, ops
from .number import NumberInput

_DEFAULT_BINS = 64
_EXAMPLES_PER_BIN = 100
_MAX_TOTAL_BINS = 2048
_FREQUENCIES = 24


def encode_numbers(values: Sequence[tuple[NumberInput, Tensor]], columns: int) -> list[Tensor]:
    """Return the vectors of these inputs. `columns` counts the whole problem's number inputs."""
    groups: dict[str, list[tuple[NumberInput, Tensor]]] = defaultdict(list)
    for feature, value in values:
        groups[repr(feature.network_settings())].append((feature, value))
    return [vector for group in groups.values() for vector in _encode_group(group, columns)]


def soft_clip(values: Tensor) -> Tensor:
    """Squash values into -3 to 3, so that no outlier swamps the network. Small ones stay."""
    values = ops.clip(values, -1e9, 1e9)
    return values * ops.rsqrt(1 + ops.square(values / 3))


def _encode_group(group: list[tuple[NumberInput, Tensor]], columns: int) -> list[Tensor]:
    features = [feature for feature, _ in group]
    pairs = ops.stack([value for _, value in group], axis=1)
    numbers = ops.clip(pairs[:, :, :1], -1e9, 1e9)
    parts = [soft_clip(numbers)]
    if any(feature.blanks for feature in features):
        # Flag missing values only where training had some. Elsewhere the weights are untrained.
        had_missing = [[float(feature.blanks > 0)] for feature in features]
        parts.append(layers.Rescaling(had_missing)(1 - pairs[:, :, 1:]))
    if features[0].encoder == "piecewise":
        parts.append(_embed(_piecewise(numbers, features, columns), features[0].width))
    elif features[0].encoder == "periodic":
        parts.append(_embed(_periodic(parts[0], features[0].frequency), features[0].width))
    return [layers.Flatten()(part) for part in parts]


def _piecewise(numbers: Tensor, features: list[NumberInput], columns: int) -> Tensor:
    """Return, for each bin, how far through it the number is, from -0.5 to 0.5."""
    edges = [_edges(feature, columns) for feature in features]
    slopes, offsets = np.zeros((2, len(features), max(max(map(len, edges)) - 1, 1)))
    for row, own in enumerate(edges):
        widths = np.diff(own)
        slopes[row, : len(widths)] = 1 / widths
        offsets[row, : len(widths)] = -own[:-1] / widths - 0.5
    numbers = ops.repeat(numbers, slopes.shape[1], axis=2)
    return ops.clip(
        layers.Rescaling(slopes.tolist(), offsets.tolist(), dtype="float32")(numbers), -0.5, 0.5
    )


def _edges(feature: NumberInput, columns: int) -> Array:
    affordable = min(feature.count // _EXAMPLES_PER_BIN, _MAX_TOTAL_BINS // columns)
    bins = feature.bins or max(min(_DEFAULT_BINS, affordable), 2)
    edges = (np.array(feature.edges or [0.0]) - feature.median) / feature.scale
    chosen = np.linspace(0, len(edges) - 1, bins + 1).round().astype(int)
    return np.unique(np.clip(edges[chosen], -1e9, 1e9).round(6).astype(np.float32)).astype(float)


def _periodic(numbers: Tensor, frequency: float) -> Tensor:
    """Return sines and cosines with learned frequencies."""
    angles = _dense_per_column(numbers, _FREQUENCIES, 2 * math.pi * frequency)
    return layers.Concatenate()([ops.sin(angles), ops.cos(angles)])


def _embed(encodings: Tensor, width: int) -> Tensor:
    return _dense_per_column(encodings, width, encodings.shape[2] ** -0.5, "relu")


def _dense_per_column(
    values: Tensor, width: int, stddev: float, activation: str | None = None
) -> Tensor:
    initializer = keras.initializers.RandomNormal(stddev=stddev)
    shape = (values.shape[1], width)
    return layers.EinsumDense("bci,cio->bco", shape, activation, kernel_initializer=initializer)(
        values
    )
