"""What the outputs share that are made of numbers: number, vector and timeseries."""

import math
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

import numpy as np

from tpuexp import Graph, OutputFeature, Scorer

from .category import Metrics
from .floats import standardized
from .moments import Moments, merged_moments, moments_of


@dataclass(kw_only=True)
class Regression(OutputFeature):
    """The network works in standard units. All that a user sees is in the data's own."""

    stored_as = "string"
    metrics: ClassVar[Metrics] = {"rmse": "minimize", "mae": "minimize", "r2": "maximize"}
    fitted_keys: ClassVar[tuple[str, ...]] = ("means", "deviations")
    network_keys: ClassVar[tuple[str, ...]] = ("objective",)

    objective: Literal["squared", "absolute", "huber"] = "squared"
    means: list[float] = field(default_factory=lambda: [0.0])
    deviations: list[float] = field(default_factory=lambda: [1.0])

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.means), 2)

    def parse(self, stored: Any) -> Any:
        return standardized(stored, len(self.means), self.means, self.deviations)

    def head(self, representation: Any, graph: Graph) -> Any:
        from keras import layers

        return layers.Dense(len(self.means), dtype="float32")(representation)

    def activate(self, scores: Any) -> Any:
        from keras import layers

        return layers.Rescaling(self.deviations, self.means, dtype="float32")(scores)

    def scores_of(self, activated: Any) -> Any:
        return ((activated.astype(np.float64) - self.means) / self.deviations).astype(np.float32)

    def explain(self) -> str:
        return "Values are in the data's own units. Scores are (value - `means`) / `deviations`."

    def loss(self, targets: Any, scores: Any, label_smoothing: Any) -> Any:
        from keras import ops

        errors, known = ops.abs(scores - targets[..., 0]), targets[..., 1]
        if self.objective == "squared":
            errors = ops.square(errors)
        elif self.objective == "huber":
            errors = ops.where(errors < 1, ops.square(errors) / 2, errors - 0.5)
        return ops.sum(errors * known, axis=-1) / ops.maximum(ops.sum(known, axis=-1), 1)

    def scorer(self) -> Scorer:
        return _RegressionScores(np.array(self.deviations))

    def numbers(self, targets: Any, scores: Any) -> tuple[Any, Any]:
        truth = np.where(targets[..., 1] > 0, self.in_own_units(targets[..., 0]), np.nan)
        return truth, self.in_own_units(scores)

    def in_own_units(self, scores: Any) -> Any:
        return scores.astype(np.float64) * self.deviations + self.means


class _RegressionScores:
    """Over all known values. `r2` weighs the places of a vector by their variance."""

    def __init__(self, deviations: Any) -> None:
        self._deviations = deviations
        self._truth: Moments = [[0], [0.0], [0.0]]
        self._absolute = self._squared = 0.0

    def update(self, targets: Any, scores: Any) -> None:
        truth = np.where(targets[..., 1] > 0, targets[..., 0] * self._deviations, np.nan)
        errors = np.where(targets[..., 1] > 0, scores * self._deviations - truth, 0.0)
        self._absolute += float(np.abs(errors).sum())
        self._squared += float(np.square(errors).sum())
        self._truth = merged_moments(self._truth, moments_of(truth))

    def result(self) -> dict[str, float]:
        count, variation = sum(self._truth[0]), sum(self._truth[2])
        if not count:
            return {}
        errors = {"rmse": math.sqrt(self._squared / count), "mae": self._absolute / count}
        varies = variation > 1e-20 * count * self._deviations.max() ** 2
        return errors | ({"r2": 1 - self._squared / variation} if varies else {})
