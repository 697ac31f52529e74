"""Metrics of tags. An entity is found only if both its type and its ends are right."""

import numpy as np

from tpuexp import register
from tpuexp.typing import Array

from ..features.sequence.entities import find_entities
from ..features.sequence.tagging import Tags
from .streaming import Streaming, mean_of


@register("tag_accuracy")
class TagAccuracy(Streaming):
    """The share of the tokens that get the right tag."""

    accepts = ("tags",)

    def statistics(self, targets: Array, scores: Array, weights: Array) -> Array:
        return mean_of(targets == scores.argmax(axis=-1), (targets > 0) * weights[:, None])


class _EntityMetric(Streaming):
    accepts = ("tags",)

    def statistics(self, targets: Array, scores: Array, weights: Array) -> Array:
        """Count the entities that are found, those that are predicted, and the true ones."""
        assert isinstance(self.output, Tags)
        predicted, true = (
            set(map(tuple, find_entities(ids, self.output.tag_names).tolist()))
            for ids in (scores.argmax(axis=-1), targets)
        )
        groups = (predicted & true, predicted, true)
        return np.array([weights[[sentence for sentence, *_ in own]].sum() for own in groups])


@register("entity_f1")
class EntityF1(_EntityMetric):
    """The harmonic mean of the precision and the recall, over all entities."""

    def value(self, totals: Array) -> float:
        return _share(2 * totals[0], totals[1] + totals[2])


@register("entity_precision")
class EntityPrecision(_EntityMetric):
    """The share of the predicted entities that are right."""

    def value(self, totals: Array) -> float:
        return _share(totals[0], totals[1])


@register("entity_recall")
class EntityRecall(_EntityMetric):
    """The share of the true entities that are found."""

    def value(self, totals: Array) -> float:
        return _share(totals[0], totals[2])


def _share(part: float, whole: float) -> float:
    return float(part / whole) if whole else 0.0
