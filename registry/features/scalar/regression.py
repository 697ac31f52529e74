"""What the outputs share that are made of numbers: number, vector and timeseries."""

from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

import numpy as np

from tpuexp import Graph, OutputFeature

from ..floats import standardized
from .category import Metrics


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

    def default_loss(self) -> str:
        return {"squared": "mse", "absolute": "mae", "huber": "huber"}[self.objective]

    def numbers(self, targets: Any, scores: Any) -> tuple[Any, Any]:
        truth = np.where(targets[..., 1] > 0, self.in_own_units(targets[..., 0]), np.nan)
        return truth, self.in_own_units(scores)

    def in_own_units(self, scores: Any) -> Any:
        return scores.astype(np.float64) * self.deviations + self.means
