"""The members of `OutputFeature` for training, reporting and export. `Feature` has the storing."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from annotated_types import Ge

from tpuexp.catalog.lookup import find
from tpuexp.catalog.loss import CombinedScorer, Direction, Metric, Scorer, methods_without_weights
from tpuexp.core.errors import ConfigError, some
from tpuexp.typing import Array, JsonObject, Tensor

if TYPE_CHECKING:
    import pyarrow as pa

    from tpuexp.catalog.feature import InputFeature, Stored
    from tpuexp.catalog.model import Graph
    from tpuexp.config.hparams import HParams

CalibrationMethod = Literal["platt", "temperature"]
ThresholdMetric = Literal["f1", "macro_f1", "balanced_accuracy", "accuracy"]


@dataclass(kw_only=True)
class TrainingMixin(ABC):
    """How an output is trained: its head, its loss and the weights of its examples."""

    weight: Annotated[float, Ge(0)] = 1.0
    """The weight of its loss among those of several outputs."""
    loss_config: JsonObject | None = None
    """The name and settings of the loss that its `loss` key chose, if any."""

    @abstractmethod
    def head(self, representation: Tensor, graph: Graph) -> Tensor:
        """Add the layers from a model's representation to raw scores, and return those."""

    @property
    def default_loss(self) -> str:
        """The name of the registered `Loss` that it trains with, unless another is chosen."""
        raise NotImplementedError

    def loss(self, targets: Tensor, scores: Tensor, label_smoothing: Tensor) -> Tensor:
        """Return one loss for each example, by calling the chosen or the default `Loss`.

        A type may override this instead of `default_loss`. Users can then choose no other loss.
        """
        return self._total_loss(targets, scores, label_smoothing)

    def _total_loss(self, targets: Tensor, scores: Tensor, label_smoothing: Tensor) -> Tensor:
        loss = _create("loss", self._loss_config(), self)(targets, scores, label_smoothing)
        unseen = self.unseen_loss(targets, scores)
        return loss if unseen is None else loss + unseen

    def unseen_loss(self, targets: Tensor, scores: Tensor) -> Tensor | None:
        """Return what each example adds to any `Loss` for labels that the head has no score for.

        It must have no gradient.
        """
        return None

    def convert_scores(self, scores: Tensor, other: Self) -> Tensor:
        """Return its raw scores as `other` would give them, which has other statistics.

        Only a type that defines this is fitted anew in each fold. Compute with `keras.ops`.
        """
        return scores

    def before_averaging(self, scores: Tensor) -> Tensor:
        """Convert raw scores to what an ensemble averages, such as probabilities."""
        return scores

    def after_averaging(self, mean: Tensor) -> Tensor:
        """Invert `before_averaging`. Both compute with `keras.ops`."""
        return mean

    def _loss_config(self) -> JsonObject:
        return self.loss_config or {"name": self.default_loss}

    def _domain(self) -> str:
        """Say which targets its settings need, if not all will do. It is in the shards' key."""
        return ""

    def _first_outside_domain(self, stored: pa.Array) -> tuple[int, float] | None:
        """Return the row and the value of the first stored target that `_domain` rules out."""
        return None

    def class_names(self) -> Collection[str]:
        """Return the names that `hparams.class_weights` may use."""
        return ()

    def class_weights(self, hparams: HParams) -> Sequence[float] | None:
        """Return a weight for each position in a parsed target, or None to weigh all equally."""
        return None


@dataclass(kw_only=True)
class ReportingMixin(ABC):
    """How an output's scores become metrics, predictions and error analysis."""

    metrics: ClassVar[Mapping[str, Direction]]
    """The metrics that it always reports, and how each improves."""
    is_series: ClassVar[bool] = False
    """Whether the columns of its `numbers` are steps in time."""
    unseen_count: ClassVar[int] = 1
    """On the copy that a scorer gets, the number of `unseen_labels` in the split that it scores."""

    metric_configs: list[JsonObject] = field(default_factory=list)
    """The name and settings of each metric that its `metrics` key added."""

    @property
    def default_metric(self) -> str:
        """The goal, unless the config names one. It is the first of `metrics`, or is added."""
        return next(iter(self.metrics))

    def scorer(self) -> Scorer:
        """Return a new scorer for `metrics`. By default, those are names of registered metrics."""
        return CombinedScorer(_create("metric", {"name": n}, self).scorer() for n in self.metrics)

    def unseen_labels(self, summary: Any) -> Sequence[str]:
        """Return the labels in a scored split's summary that it can never predict."""
        return ()

    def added_metrics(self) -> list[Metric]:
        """Return the metrics that the config and `default_metric` add to those of `metrics`."""
        configs = {config["name"]: config for config in self.metric_configs}
        if self.metrics and self.default_metric not in self.metrics:
            configs.setdefault(self.default_metric, {"name": self.default_metric})
        return [_create("metric", config, self) for config in configs.values()]

    def _full_scorer(self, *, weighted: bool) -> CombinedScorer:
        """Return a scorer for its own and the added metrics, if all can take the examples."""
        scorer = CombinedScorer([self.scorer(), *(m.scorer() for m in self.added_metrics())])
        if weighted and (methods := methods_without_weights(scorer)):
            raise ConfigError(
                f"A metric would ignore problem.sample_weight: {some(methods)} takes no weights.",
                "Give that method the parameter sample_weight=None, or leave the metric out.",
                key="problem.sample_weight",
            )
        return scorer

    @abstractmethod
    def decode(self, scores: Array) -> Sequence[object]:
        """Return a prediction for each row of raw scores, written as the data writes its labels."""

    def decode_typed(self, scores: Array) -> Sequence[object] | pa.Array:
        """Do what `decode` does for Parquet and data frames, where a list need not be text.

        Classes are given as an Arrow dictionary array, whose text then gets the data's own type.
        """
        return self.decode(scores)

    def probabilities(self, scores: Array) -> Mapping[str, Sequence[float]]:
        """Return the columns that `predict --probabilities` adds, by their names."""
        return {}

    def class_counts(self) -> Sequence[tuple[str, int]]:
        """If targets are one-hot and scores are logits, return each class and its training count.

        The report then shows a confusion matrix and a calibration plot.
        """
        return ()

    def baseline_scores(self) -> Array | None:
        """Return one example's raw scores for a constant prediction, which a model must beat.

        By default they give the shares of `class_counts`. With None, there is no baseline.
        """
        import numpy as np

        counts = np.array([count for _, count in self.class_counts()])
        return np.log(np.maximum(counts / counts.sum(), 1e-9)) if counts.any() else None

    def _baseline_of(self, targets: Array) -> Array | None:
        """Return each example's raw scores, if its targets hold its own baseline."""
        return None

    def _by_step(self, scores: Array) -> Mapping[str, Sequence[Sequence[float]]]:
        """For a series, return each example's steps, by what a column adds to the output's name."""
        return {}

    def _shown_with(self, value: str, inputs: Sequence[tuple[InputFeature, Stored]]) -> str:
        """Return a target or a prediction for the report, if the example's inputs explain it."""
        return value

    def predicted_classes(self, scores: Array) -> Array:
        """If scores are logits, return the position of each row's predicted class."""
        positions: Array = scores.argmax(axis=-1)
        return positions

    def numbers(self, targets: Array, scores: Array) -> tuple[Array, Array] | None:
        """If it is numeric, return the true and the predicted values in the data's own units.

        Each array has a row for each example, and an unknown true value is NaN. The report then
        plots predictions against the truth.
        """
        return None


class HeldOutMixin:
    """What is fitted to an output's held-out predictions, after its model has been trained."""

    @property
    def _calibration_method(self) -> CalibrationMethod | None:
        return None

    @property
    def _threshold_metric(self) -> ThresholdMetric | None:
        """The metric by which its threshold is to be chosen, if it is."""
        return None

    @property
    def _threshold(self) -> float | None:
        """The probability above which it predicts a label, if it has such a threshold."""
        return None

    def _with_threshold(self, threshold: float) -> Self:
        raise NotImplementedError


class ExportMixin:
    """What a saved or exported model gives for an output."""

    def activate(self, scores: Tensor) -> Tensor:
        """Add the layers from raw scores to what the saved model gives, such as a softmax."""
        return scores

    def scores_of(self, activated: Array) -> Array | None:
        """Invert `activate` in NumPy. If this returns None, an export gives the raw scores."""
        return None

    def decode_in_graph(self, scores: Tensor) -> Tensor | None:
        """Do what `decode` does in TensorFlow's ops, if that is more than `activate` does."""
        return None


def _create(kind: str, config: JsonObject, output: object) -> Any:
    settings = {key: value for key, value in config.items() if key != "name"}
    entry = find(kind, config["name"])(**settings)
    entry.output = output
    return entry
