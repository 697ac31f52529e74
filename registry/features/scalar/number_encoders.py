"""Encodings of number columns. Those with the same settings go through the same few layers.

`piecewise` and `periodic` follow Gorishniy, Rubachev and Babenko, "On Embeddings for Numerical
Features in Tabular Deep Learning" (2022).
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import layers, ops

from .number import NumberInput

_DEFAULT_BINS = 64
_EXAMPLES_A_BIN = 100
_BINS_OF_ALL_COLUMNS = 2048
_FREQUENCIES = 24


def encode_numbers(values: Sequence[tuple[NumberInput, Any]], columns: int) -> list[Any]:
    """`columns` is how many numbers the whole problem has."""
    groups: dict[str, list[tuple[NumberInput, Any]]] = defaultdict(list)
    for feature, value in values:
        groups[repr(feature.network_settings())].append((feature, value))
    return [vector for group in groups.values() for vector in _encoded(group, columns)]


def soft_clipped(values: Any) -> Any:
    """Nearly unchanged up to 1 and never beyond 3, so that no outlier swamps the network."""
    values = ops.clip(values, -1e9, 1e9)
    return values * ops.rsqrt(1 + ops.square(values / 3))


def _encoded(group: list[tuple[NumberInput, Any]], columns: int) -> list[Any]:
    features = [feature for feature, _ in group]
    pairs = ops.stack([value for _, value in group], axis=1)
    numbers = ops.clip(pairs[:, :, :1], -1e9, 1e9)
    parts = [soft_clipped(numbers)]
    if any(feature.blanks for feature in features):
        # Only where training had blanks: elsewhere the flag's weights would be untrained.
        is_seen = [[float(feature.blanks > 0)] for feature in features]
        parts.append(layers.Rescaling(is_seen)(1 - pairs[:, :, 1:]))
    if features[0].encoder == "piecewise":
        parts.append(_embedded(_piecewise(numbers, features, columns), features[0].width))
    elif features[0].encoder == "periodic":
        parts.append(_embedded(_periodic(parts[0], features[0].frequency), features[0].width))
    return [layers.Flatten()(part) for part in parts]


def _piecewise(numbers: Any, features: list[NumberInput], columns: int) -> Any:
    """For each bin, how far through it the number is, from -0.5 to 0.5."""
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


def _edges(feature: NumberInput, columns: int) -> Any:
    affordable = min(feature.count // _EXAMPLES_A_BIN, _BINS_OF_ALL_COLUMNS // columns)
    bins = feature.bins or max(min(_DEFAULT_BINS, affordable), 2)
    edges = (np.array(feature.edges or [0.0]) - feature.median) / feature.scale
    chosen = np.linspace(0, len(edges) - 1, bins + 1).round().astype(int)
    return np.unique(np.clip(edges[chosen], -1e9, 1e9).round(6).astype(np.float32)).astype(float)


def _periodic(numbers: Any, frequency: float) -> Any:
    """Waves whose frequencies are learned."""
    angles = _each_column(numbers, _FREQUENCIES, 2 * math.pi * frequency)
    return layers.Concatenate()([ops.sin(angles), ops.cos(angles)])


def _embedded(encodings: Any, width: int) -> Any:
    return _each_column(encodings, width, encodings.shape[2] ** -0.5, "relu")


def _each_column(values: Any, width: int, spread: float, activation: str | None = None) -> Any:
    """A dense layer of its own for each column."""
    start = keras.initializers.RandomNormal(stddev=spread)
    shape = (values.shape[1], width)
    return layers.EinsumDense("bci,cio->bco", shape, activation, kernel_initializer=start)(values)
