"""The built-in losses."""

from abc import abstractmethod
from typing import Annotated

from annotated_types import Gt, Interval

from tpuexp import Loss, register
from tpuexp.typing import Tensor

from .features.scalar.regression import MIN_RATE, ColumnRegression
from .features.sequence.tagging import Tags
from .features.sequence.text import TokensOutput
from .features.sequence.tokens import PADDING
from .lazy import ops


@register("cross_entropy")
class CrossEntropy(Loss):
    """Softmax cross-entropy over the classes."""

    accepts = ("category", "binary")

    def __call__(self, targets: Tensor, scores: Tensor, label_smoothing: Tensor) -> Tensor:
        smoothed = targets * (1 - label_smoothing) + label_smoothing / scores.shape[-1]
        return -ops.sum(smoothed * ops.log_softmax(scores), axis=-1)


@register("binary_cross_entropy")
class BinaryCrossEntropy(Loss):
    """Sigmoid cross-entropy, averaged over the labels of a set."""

    accepts = ("set",)

    def __call__(self, targets: Tensor, scores: Tensor, label_smoothing: Tensor) -> Tensor:
        # The last column counts the labels that training never saw, which have no score.
        smoothed = targets[:, :-1] * (1 - label_smoothing) + label_smoothing / 2
        return ops.mean(ops.binary_crossentropy(smoothed, scores, from_logits=True), axis=-1)


@register("token_cross_entropy")
class TokenCrossEntropy(Loss):
    """Cross-entropy per token. Each token counts equally, however long its sequence is."""

    accepts = ("sequence", "text")

    def __call__(self, targets: Tensor, scores: Tensor, label_smoothing: Tensor) -> Tensor:
        assert isinstance(self.output, TokensOutput)
        log_probs = ops.log_softmax(scores)
        of_target = ops.take_along_axis(log_probs, targets[..., None], axis=-1)[..., 0]
        smoothed = (1 - label_smoothing) * of_target + label_smoothing * ops.mean(log_probs, -1)
        total = ops.sum(ops.where(targets > PADDING, smoothed, 0.0), axis=-1)
        return -total / self.output.mean_length


@register("tag_cross_entropy")
class TagCrossEntropy(Loss):
    """Cross-entropy per tag. Each token counts equally, however long its sentence is."""

    accepts = ("tags",)

    def __call__(self, targets: Tensor, scores: Tensor, label_smoothing: Tensor) -> Tensor:
        assert isinstance(self.output, Tags)
        count = len(self.output.vocabulary)
        truth = ops.cast(ops.equal(targets[..., None], ops.arange(1, count + 1)), "float32")
        is_known = ops.sum(truth, axis=-1, keepdims=True)
        smoothed = truth * (1 - label_smoothing) + is_known * label_smoothing / count
        total = ops.sum(smoothed * ops.log_softmax(scores[..., 1:]), axis=(1, 2))
        return -total / self.output.mean_length


class _RegressionLoss(Loss):
    """Averages a penalty over an example's known values, in standardized units."""

    accepts = ("number", "vector", "timeseries")

    @abstractmethod
    def penalty(self, errors: Tensor) -> Tensor:
        """Return the penalty of each error, which is positive if the prediction is too high."""

    def __call__(self, targets: Tensor, scores: Tensor, label_smoothing: Tensor) -> Tensor:
        return _mean_of_known(self.penalty(scores - targets[..., 0]), targets)


def _mean_of_known(penalties: Tensor, targets: Tensor) -> Tensor:
    known = targets[..., 1]
    return ops.sum(penalties * known, axis=-1) / ops.maximum(ops.sum(known, axis=-1), 1)


@register("mse")
class MeanSquaredError(_RegressionLoss):
    """The mean squared error."""

    def penalty(self, errors: Tensor) -> Tensor:
        return ops.square(errors)


@register("mae")
class MeanAbsoluteError(_RegressionLoss):
    """The mean absolute error, which outliers sway less."""

    def penalty(self, errors: Tensor) -> Tensor:
        return ops.abs(errors)


@register("huber")
class Huber(_RegressionLoss):
    """Squared up to an error of `delta` standard deviations, and absolute beyond that."""

    delta: Annotated[float, Gt(0)] = 1.0
    """The error, in standard deviations, beyond which the loss is absolute."""

    def penalty(self, errors: Tensor) -> Tensor:
        errors = ops.abs(errors)
        linear = self.delta * (errors - self.delta / 2)
        return ops.where(errors < self.delta, ops.square(errors) / 2, linear)


@register("quantile")
class Quantile(_RegressionLoss):
    """The pinball loss, whose predictions have a share `level` of the true values below them."""

    level: Annotated[float, Interval(gt=0, lt=1)] = 0.5
    """The share of the true values that should lie below the predictions."""

    def penalty(self, errors: Tensor) -> Tensor:
        return ops.maximum((1 - self.level) * errors, -self.level * errors)


@register("poisson")
class Poisson(Loss):
    """The Poisson deviance, for counts and other amounts. Predictions are never negative."""

    accepts = ("number", "vector")

    def __call__(self, targets: Tensor, scores: Tensor, label_smoothing: Tensor) -> Tensor:
        output = self.output
        assert isinstance(output, ColumnRegression)
        rates = ops.maximum(output.rates(scores), MIN_RATE / 2)
        truth = ops.maximum(output.rates(targets[..., 0]), 1e-20)
        # The deviance is 2 (t log(t / r) - t + r). This form keeps its digits when t is near r.
        excess = (truth - rates) / rates
        deviances = 2 * (truth * ops.log1p(ops.maximum(excess, -1 + 1e-7)) - (truth - rates))
        # At this scale it is the standardized squared error near the mean, as the other losses are.
        scale = ((output.rate_units / output.deviations) ** 2).astype("float32")
        return _mean_of_known(deviances * scale, targets)
