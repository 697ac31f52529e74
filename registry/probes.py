"""The built-in probes, with which `tpuexp watch` looks inside a running job."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from tpuexp import Probe, Snapshot, register
from tpuexp.typing import Array

if TYPE_CHECKING:
    import keras

Table = Sequence[Mapping[str, str | float]]

_WORST_SHOWN = 12


@register("gradients")
class Gradients(Probe):
    """The norm of each layer's gradient, and that as a share of its weights' norm."""

    def measure(self, snapshot: Snapshot) -> Table:
        weights, rows = snapshot.weights(), []
        for layer, gradients in snapshot.gradients().items():
            norm, weight_norm = _norm(gradients), _norm(weights[layer]) or float("nan")
            rows.append({"layer": layer.name, "norm": norm, "to weights": norm / weight_norm})
        return rows


@register("weights")
class Weights(Probe):
    """The norm of each layer's weights, and the largest of them."""

    def measure(self, snapshot: Snapshot) -> Table:
        return [
            {
                "layer": layer.name,
                "count": sum(weight.size for weight in own),
                "norm": _norm(own),
                "largest": float(np.max([np.abs(weight).max(initial=0) for weight in own])),
            }
            for layer, own in snapshot.weights().items()
        ]


@register("dead")
class Dead(Probe):
    """The units of each ReLU that no example of the batch turns on."""

    def measure(self, snapshot: Snapshot) -> Table:
        rows: list[dict[str, str | float]] = []
        for layer, output in snapshot.activations():
            if _is_relu(layer):
                is_on = output.reshape(-1, output.shape[-1]) > 0
                dead, zeros = int(np.sum(~is_on.any(axis=0))), float(1 - is_on.mean())
                units = is_on.shape[1]
                rows.append({"layer": layer.name, "units": units, "dead": dead, "zeros": zeros})
        return rows


@register("worst")
class Worst(Probe):
    """The examples of the last batch with the highest loss."""

    def measure(self, snapshot: Snapshot) -> Table:
        worst = sorted(snapshot.losses(), key=lambda pair: -pair[1])[:_WORST_SHOWN]
        return [{"id": name, "loss": loss} for name, loss in worst]


def _norm(arrays: Sequence[Array]) -> float:
    return float(np.sqrt(sum(np.square(array, dtype=np.float64).sum() for array in arrays)))


def _is_relu(layer: "keras.Layer") -> bool:
    activation = getattr(getattr(layer, "activation", None), "__name__", "")
    is_plain = type(layer).__name__ == "ReLU" and not layer.negative_slope
    return is_plain or activation in ("relu", "relu6")
