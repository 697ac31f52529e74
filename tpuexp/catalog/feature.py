"""The contract of a feature type, which owns everything about one kind of value.

`store`, `summarize`, `fit` and `decode` run without TensorFlow. `parse`, `augment` and `mix` run
in `tf.data`, on whole batches. The rest build the network, with `keras` and `keras.ops` alone.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Protocol, Self

from tpuexp.catalog.entry import Entry

if TYPE_CHECKING:
    from tpuexp.config.hparams import Augmentation, HParams

Tensor = Any
Stored = bytes | int | float
Direction = Literal["maximize", "minimize"]


class UnusableValue(Exception):
    """Raised by `store`. The example is skipped and named, with this as the reason."""


@dataclass(kw_only=True)
class Feature(Entry):
    """Its fields hold its settings and fitted statistics, and are saved with a run as JSON."""

    kind = "feature"
    stored_as: ClassVar[Literal["string", "int64", "float32"]]

    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...]:
        """The shape of one parsed value."""

    @abstractmethod
    def store(self, value: Any) -> Stored:
        """Turn a problem's value into what a shard holds."""

    @abstractmethod
    def parse(self, stored: Tensor) -> Tensor:
        """Turn a batch of stored values into a float tensor."""

    def summarize(self, stored: Sequence[Stored]) -> Any:
        """What `fit` needs to know about one shard of the training split."""
        return None

    def fit(self, summaries: Sequence[Any]) -> Self:
        """A copy that holds the statistics of the training split."""
        return self

    def describe(self) -> str:
        return self.name


@dataclass(kw_only=True)
class InputFeature(Feature):
    @abstractmethod
    def encode(self, value: Tensor) -> Tensor:
        """The default encoder: a Keras tensor of values to one vector each."""

    def augment(self, values: Tensor, settings: Augmentation, seed: Tensor) -> Tensor:
        """Vary a training batch. `seed` is for stateless random ops."""
        return values

    def mix(self, values: Tensor, others: Tensor, settings: Augmentation, seed: Tensor) -> Any:
        """Blend each value with its partner: the blend and each value's share in it, or None."""
        return None


class Scorer(Protocol):
    """Gathers metrics over batches of NumPy arrays, in constant memory."""

    def update(self, targets: Any, scores: Any) -> None: ...

    def result(self) -> dict[str, float]: ...


@dataclass(kw_only=True)
class OutputFeature(Feature):
    metrics: ClassVar[Mapping[str, Direction]]
    """What its scorer reports. The first is the default goal."""

    @abstractmethod
    def head(self, representation: Tensor) -> Tensor:
        """The layers from a model's representation to raw scores."""

    @abstractmethod
    def loss(self, targets: Tensor, scores: Tensor, label_smoothing: Tensor) -> Tensor:
        """One loss for each example."""

    @abstractmethod
    def scorer(self) -> Scorer: ...

    @abstractmethod
    def decode(self, scores: Any) -> Sequence[Any]:
        """Predictions in the data's own spelling."""

    def activate(self, scores: Tensor) -> Tensor:
        """The layers from raw scores to what the saved model gives."""
        return scores

    def probabilities(self, scores: Any) -> Mapping[str, Sequence[float]]:
        """The columns that `predict --probabilities` adds."""
        return {}

    def class_weights(self, hparams: HParams) -> Sequence[float] | None:
        """A weight for each position in a parsed target, or None to weigh examples equally."""
        return None


@dataclass(frozen=True)
class Features:
    """A problem's inputs and outputs, by name."""

    inputs: Mapping[str, InputFeature]
    outputs: Mapping[str, OutputFeature]

    @property
    def all(self) -> dict[str, Feature]:
        return {**self.inputs, **self.outputs}

    def metric_name(self, output: str, metric: str) -> str:
        return metric if len(self.outputs) == 1 else f"{output}/{metric}"

    def directions(self) -> dict[str, Direction]:
        """Every metric that a run reports, with the way in which it improves."""
        reported = {
            self.metric_name(name, metric): direction
            for name, output in self.outputs.items()
            for metric, direction in output.metrics.items()
        }
        return {**reported, "loss": "minimize"}

    def to_config(self) -> dict[str, Any]:
        return {
            "inputs": {name: feature.to_config() for name, feature in self.inputs.items()},
            "outputs": {name: feature.to_config() for name, feature in self.outputs.items()},
        }
