"""Rescales logits so that their probabilities come true as often as they say.

Platt, "Probabilistic Outputs for Support Vector Machines" (1999), scales and shifts two classes'
log-odds. Temperature scaling only scales, and so never changes the predicted class.
"""

from dataclasses import dataclass

import numpy as np

from tpuexp.catalog.output_mixins import CalibrationMethod
from tpuexp.typing import Array

_SCALES = (0.01, 100.0)  # A positive scale keeps the examples' ranking, even of a useless model.


@dataclass(frozen=True)
class Calibration:
    method: CalibrationMethod
    scale: float
    shift: float
    """It is added to the positive class's logit. Temperature scaling has none."""

    @property
    def offset(self) -> float | list[float]:
        return [0.0, self.shift] if self.method == "platt" else 0.0

    def apply(self, scores: Array) -> Array:
        return scores * np.float32(self.scale) + np.asarray(self.offset, np.float32)

    def __str__(self) -> str:
        if self.method == "temperature":
            return f"a temperature of {1 / self.scale:.3g}"
        return f"Platt scaling, which takes log-odds x to {self.scale:.3g}x{self.shift:+.3g}"


def fit_calibration(
    method: CalibrationMethod, targets: Array, scores: Array, weights: Array
) -> Calibration:
    """Minimize the cross-entropy of one-hot targets."""
    from scipy.optimize import minimize
    from scipy.special import log_softmax

    # Platt's one imagined mistake keeps the scale finite where no real example is a mistake.
    peers = targets @ targets.sum(axis=0)[:, None] if method == "platt" else len(targets)
    doubt = 1 / (peers + 2.0)
    wanted = targets * (1 - doubt) + (1 - targets) * doubt / (targets.shape[1] - 1)
    shares, logits = (weights / weights.sum())[:, None], scores.astype(np.float64)
    is_shifted = np.arange(targets.shape[1]) == 1

    def loss_and_gradient(parameters: Array) -> tuple[float, Array]:
        scale, shift = parameters
        log_probabilities = log_softmax(scale * logits + shift * is_shifted, axis=1)
        errors = shares * (np.exp(log_probabilities) - wanted)
        gradient = np.array([np.sum(errors * logits), np.sum(errors[:, 1])])
        return -np.sum(shares * wanted * log_probabilities), gradient

    bounds = [_SCALES, (None, None) if method == "platt" else (0.0, 0.0)]
    scale, shift = minimize(loss_and_gradient, [1.0, 0.0], jac=True, bounds=bounds, tol=1e-12).x
    return Calibration(method, round(float(scale), 5), round(float(shift), 5))
