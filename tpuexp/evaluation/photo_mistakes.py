"""Shows where a saved model looked in the photos that it was most confidently wrong about."""

import keras
import numpy as np
import tensorflow as tf

from tpuexp.catalog.feature import Features
from tpuexp.data.shards import Split, record_key
from tpuexp.evaluation.error_analysis import as_thumbnail, records_at
from tpuexp.network.blocks import make_model
from tpuexp.network.saliency import Saliency
from tpuexp.network.saved import inputs_and_scores
from tpuexp.typing import Array, JsonObject

_MAX_PHOTOS = 12
_BATCH_SIZE = 4  # every layer's output stays in memory
_MIN_SIDE = 32
_GRID = 7
_DIMMED = 0.15


def explained_output(features: Features) -> str | None:
    """Return the first output of classes, if there is a photo that is large enough to map."""
    has_photo = any(f.is_picture and f.shape[0] >= _MIN_SIDE for f in features.inputs.values())
    return next((n for n, f in features.outputs.items() if has_photo and f.class_counts()), None)


def saliency_of(
    model: keras.Model, split: Split, output: str, analysis: JsonObject
) -> list[JsonObject]:
    """`analysis` is that output's error analysis on the split."""
    features, mistakes = split.features, analysis["mistakes"][:_MAX_PHOTOS]
    pictures = [name for name, feature in features.inputs.items() if feature.is_picture]
    name, column = pictures[0], features.column_of(pictures[0])
    same = [list(features.inputs).index(n) for n in pictures if features.column_of(n) == column]
    inputs, scores = inputs_and_scores(model, features)
    saliency = Saliency(make_model(list(inputs.values()), scores[output]), same)
    records = dict(records_at(split, {mistake["position"] for mistake in mistakes}))
    found = []
    for start in range(0, len(mistakes), _BATCH_SIZE):
        batch = mistakes[start : start + _BATCH_SIZE]
        rows = [records[mistake["position"]] for mistake in batch]
        values = {
            n: np.asarray(
                f.parse(tf.constant([row[record_key(n)][0] for row in rows], f.stored_as))
            )
            for n, f in features.inputs.items()
        }
        classes = [mistake["class"] for mistake in batch]
        maps = saliency.maps(
            list(map(keras.ops.array, values.values())), classes, values[name].shape[1]
        )
        if maps is None:
            return []
        for mistake, pixels, own in zip(batch, values[name], maps, strict=True):
            lit = pixels * (_DIMMED + (1 - _DIMMED) * own[..., None])
            found.append(
                {key: mistake[key] for key in ("id", "truth", "predicted", "confidence")}
                | {"map": _coarse(own), "picture": _side_by_side(pixels, lit)}
            )
    return found


def _coarse(values: Array) -> list[list[float]]:
    rows = (np.array_split(band, _GRID, axis=1) for band in np.array_split(values, _GRID))
    return [[round(float(cell.mean()), 3) for cell in row] for row in rows]


def _side_by_side(*pictures: Array) -> dict[str, str]:
    joined = np.clip(np.concatenate(pictures, axis=1), 0, 255).astype(np.uint8)
    return as_thumbnail(joined, len(pictures))
