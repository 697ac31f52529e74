"""What LightGBM learns for each type of output, and how its scores become that output's."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tpuexp import ConfigError, OutputFeature
from tpuexp.typing import Array, JsonObject, Tensor

from ...lazy import ops

_LOSSES = {
    "category": ("cross_entropy",),
    "binary": ("cross_entropy",),
    "set": ("binary_cross_entropy",),
    **dict.fromkeys(("number", "vector", "timeseries"), ("mse", "mae", "huber")),
}


@dataclass(frozen=True)
class Labels:
    """What one booster learns."""

    objective: JsonObject
    """LightGBM's settings for the loss."""
    values: Array
    """Each example's label, or NaN if it has none."""


def check_output(name: str, output: OutputFeature) -> None:
    if output.base_type not in _LOSSES:
        raise ConfigError(
            f"Model boosted_trees cannot predict {name}, whose type is {output.name}.",
            f"It predicts {', '.join(_LOSSES)}.",
            key="model",
        )
    if (loss := _loss(output)["name"]) not in (known := _LOSSES[output.base_type]):
        raise ConfigError(
            f"Model boosted_trees cannot follow the loss {loss} of {name}.",
            f"For a {output.base_type} it takes {', '.join(known)}.",
            key=f"problem.features.{name}.loss",
        )


def labels_of(output: OutputFeature, targets: Array) -> Iterator[Labels]:
    """Yield the labels of each booster that the output needs, in the order of its scores."""
    if output.base_type == "set":
        for column in targets[:, :-1].T:
            yield Labels({"objective": "binary"}, column)
    elif output.base_type in ("category", "binary"):
        classes = np.where(targets.any(axis=1), targets.argmax(axis=1), np.nan)
        several = {"objective": "multiclass", "num_class": targets.shape[1]}
        yield Labels(several if targets.shape[1] > 2 else {"objective": "binary"}, classes)
    else:
        for values, is_known in targets.transpose(1, 2, 0):
            yield Labels(_regression(_loss(output)), np.where(is_known > 0, values, np.nan))


def as_scores(output: OutputFeature, boosted: Tensor) -> Tensor:
    """Return what the output's head would give, from its boosters' raw scores."""
    if output.base_type in ("category", "binary") and boosted.shape[1] == 1:
        return ops.concatenate([boosted * -0.5, boosted * 0.5], axis=1)
    return boosted


def _loss(output: OutputFeature) -> JsonObject:
    return output.loss_config or {"name": output.default_loss}


def _regression(loss: JsonObject) -> JsonObject:
    if loss["name"] == "huber":
        return {"objective": "huber", "alpha": loss.get("delta", 1.0)}
    return {"objective": loss["name"]}
