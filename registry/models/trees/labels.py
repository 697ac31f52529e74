"""What LightGBM learns for each type of output, and how its scores become that output's."""

from collections.abc import Mapping

import numpy as np

from tpuexp import ConfigError, Features, OutputFeature
from tpuexp.typing import Array, JsonObject, Tensor

from ...features.scalar.regression import ColumnRegression
from ...features.sequence.timeseries import Timeseries
from ...lazy import ops
from .columns import columns_of

_LOSSES = {
    **dict.fromkeys(("category", "binary"), ("cross_entropy",)),
    "set": ("binary_cross_entropy",),
    **dict.fromkeys(("number", "vector"), ("mse", "mae", "huber", "quantile", "poisson")),
    "timeseries": ("mse", "mae", "huber", "quantile"),
}
_MIN_RATE = 1e-12  # since LightGBM refuses counts that are all 0
_MAX_AVERAGED = 4  # columns of labels


class Labelling:
    """The labels of one output. Classes share a booster, and any other score has its own."""

    has_example_per_row = True

    def __init__(self, name: str, features: Features) -> None:
        self._features, self._output = features, features.outputs[name]
        self._loss = _followed_loss(name, self._output)
        self._has_classes = self._output.base_type in ("category", "binary")

    def objective(self, column: int) -> JsonObject:
        """Return LightGBM's settings for the loss of one column of labels."""
        if self._has_classes and self._output.shape[0] > 2:
            return {"objective": "multiclass", "num_class": self._output.shape[0]}
        if self._has_classes or self._output.base_type == "set":
            return {"objective": "binary"}
        if self._loss["name"] == "huber":
            return {"objective": "huber", "alpha": self._loss.get("delta", 1.0)}
        if self._loss["name"] == "quantile":
            return {"objective": "quantile", "alpha": self._loss["level"]}
        return {"objective": self._loss["name"]}

    def rows(self, inputs: Mapping[str, Tensor]) -> Tensor:
        return columns_of(self._features, inputs)

    def examples(
        self, inputs: Mapping[str, Array], targets: Array, weights: Array
    ) -> tuple[Array, Array, Array]:
        """Return LightGBM's rows, their labels and their weights."""
        return ops.convert_to_numpy(self.rows(inputs)), self.labels(targets, inputs), weights

    def labels(self, targets: Array, inputs: Mapping[str, Array]) -> Array:
        """Return a column for each booster, with NaN where an example has no label."""
        if self._has_classes:  # a class that training never saw has a target of zeros
            return np.where(targets.any(axis=1), targets.argmax(axis=1), np.nan)[:, None]
        if self._output.base_type == "set":
            return targets[:, :-1]
        numbers = np.where(targets[..., 1] > 0, targets[..., 0], np.nan)
        if isinstance(self._output, ColumnRegression) and self._output.is_poisson:
            return np.asarray(np.maximum(self._output.rates(numbers), _MIN_RATE))
        start = self._plain_forecast(inputs)
        return numbers if start is None else numbers - ops.convert_to_numpy(start)

    def scores(self, boosted: Tensor, inputs: Mapping[str, Tensor]) -> Tensor:
        """Return what the output's head would give, from its boosters' raw scores."""
        if self._has_classes and boosted.shape[1] == 1:
            return ops.concatenate([boosted * -0.5, boosted * 0.5], axis=1)
        if isinstance(self._output, ColumnRegression) and self._output.is_poisson:
            return self._output.scores_of_log_rates(boosted)
        start = self._plain_forecast(inputs)
        return boosted if start is None else boosted + start

    def to_average(self, labels: Array, weights: Array) -> Array:
        """Return the few columns whose means target statistics hold, each centred on its own."""
        if self._has_classes:
            counts = np.bincount(labels[~np.isnan(labels)].astype(int))
            commonest = np.argsort(-counts, kind="stable")[: max(len(counts) - 1, 1)]
            labels = labels == commonest[:_MAX_AVERAGED]
        known = np.ma.masked_invalid(labels[:, :_MAX_AVERAGED].astype(float))
        return np.asarray((known - np.ma.average(known, axis=0, weights=weights)).filled(0))

    def _plain_forecast(self, inputs: Mapping[str, Tensor]) -> Tensor | None:
        """Trees predict no level that training lacked, so they learn only the change from this."""
        if isinstance(self._output, Timeseries) and self._output.continues:
            return self._output.continued(self._features, inputs, lambda residuals: 0.0)
        return None


def _followed_loss(name: str, output: OutputFeature) -> JsonObject:
    """Return the name and the settings of the output's loss, if LightGBM has that loss."""
    if output.base_type not in _LOSSES or type(output).loss is not OutputFeature.loss:
        raise ConfigError(
            f"Model boosted_trees cannot predict {name}, whose type is {output.name}.",
            f"It predicts {', '.join(_LOSSES)}.",
            key="model",
        )
    loss = output.loss_config or {"name": output.default_loss}
    if loss["name"] not in (known := _LOSSES[output.base_type]):
        raise ConfigError(
            f"Model boosted_trees cannot follow the loss {loss['name']} of {name}.",
            f"For a {output.base_type} it takes {', '.join(known)}.",
            key=f"problem.features.{name}.loss",
        )
    return loss
