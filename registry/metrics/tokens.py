"""Metrics of generated tokens. A target that was cut, or has an unknown token, is never right."""

import numpy as np

from tpuexp import register
from tpuexp.typing import Array

from ..features.sequence.tokens import END, FIRST, PADDING
from .streaming import Streaming, mean_of


@register("sequence_accuracy")
class SequenceAccuracy(Streaming):
    """The share of generated sequences that are wholly right."""

    accepts = ("sequence", "text")

    def statistics(self, targets: Array, scores: Array, weights: Array) -> Array:
        return mean_of((targets == scores).all(axis=1) & (targets == END).any(axis=1), weights)


@register("token_accuracy")
class TokenAccuracy(Streaming):
    """The share of generated tokens that are right, in their right place."""

    accepts = ("sequence", "text")

    def statistics(self, targets: Array, scores: Array, weights: Array) -> Array:
        # It counts over the longer of the two sequences, so that writing too much costs as well.
        is_counted = ~np.isin(targets, (PADDING, END)) | (scores >= FIRST)
        return mean_of(targets == scores, is_counted * weights[:, None])

    def value(self, totals: Array) -> float:
        return float(totals[0] / totals[1]) if totals[1] else 1.0
