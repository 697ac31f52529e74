"""The contract of a feature type, which owns everything about one kind of value.

`store`, `summarize`, `fit` and `decode` run without TensorFlow. `parse`, `augment` and `mix` run
in `tf.data`, on whole batches, and `parse_raw` and `decode_in_graph` in a SavedModel. The rest
build the network, with `keras` and `keras.ops` alone.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Protocol, Self

from annotated_types import Ge

from tpuexp.catalog.entry import Entry
from tpuexp.typing import Tensor

if TYPE_CHECKING:
    from tpuexp.catalog.model import Graph
    from tpuexp.config.hparams import Augmentation, HParams

Stored = bytes | int | float
RawType = Literal["file", "text", "items", "number", "numbers"]
Direction = Literal["maximize", "minimize"]
Settings = Mapping[str, Mapping[str, Any]]


class UnusableValue(Exception):
    """Raised by `store`. The example is skipped and named, with this as the reason."""


@dataclass(kw_only=True)
class Feature(Entry):
    """Its fields hold its settings and fitted statistics, and are saved with a run as JSON."""

    kind = "feature"
    stored_as: ClassVar[Literal["string", "int64", "float32"]]
    dtype: ClassVar[Literal["float32", "int32"]] = "float32"
    """Of a parsed value."""
    fitted_keys: ClassVar[tuple[str, ...]] = ()
    """The fields that `fit` or the problem fills in. Users set the others."""
    network_keys: ClassVar[tuple[str, ...]] = ()
    """The fields that shape only the network, so that changing one prepares no new shards."""

    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...]:
        """The shape of one parsed value."""

    @abstractmethod
    def store(self, value: Any) -> Stored:
        """Turn a problem's value into what a shard holds. A blank is None."""

    @abstractmethod
    def parse(self, stored: Tensor) -> Tensor:
        """Turn a batch of stored values into a tensor."""

    def store_all(self, values: Any) -> Any:
        """A faster `store`, from a column of `Rows` to a pyarrow array. None declines."""
        return None

    def summarize(self, stored: Any) -> Any:
        """What `fit` needs to know of a pyarrow array of training values, in JSON's types."""
        return None

    def merge(self, summary: Any, other: Any) -> Any:
        """Two summaries as one. By default they are lists, and are joined."""
        return summary + other

    def fit(self, summary: Any) -> Self:
        """A copy that holds the statistics of the training split."""
        return self

    def describe(self) -> str:
        return ""

    def explain(self) -> str:
        """For the file beside an export: how a program gets from a value to its tensor, or back."""
        return type(self).__doc__ or ""

    def shown(self, stored: Stored) -> Any:
        """A stored value for a report: text, an array of uint8 pixels, or None to leave it out."""
        return None if isinstance(stored, bytes) else f"{stored:.7g}"

    def network_settings(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in self.network_keys}


class StepTransform(Protocol):
    """`parse`, `augment` and `mix` in two halves, so that an accelerator does the costly one.

    `parse` and the draws run in `tf.data`, the rest in the compiled step, with `keras.ops`. What is
    drawn is a dict of tensors with a row for each example.
    """

    def parse(self, stored: Tensor) -> Tensor:
        """To the feature's shape, in the smallest dtype that holds it."""

    def draw(self, settings: Augmentation, uniform: Callable[[int], Tensor]) -> dict[str, Tensor]:
        """`uniform(n)` gives n rows of random numbers, with a column for each example."""

    def draw_mixing(self, settings: Augmentation, seed: Tensor, count: int) -> dict[str, Tensor]:
        """It includes each value's `share` in its blend."""

    def apply(self, values: Tensor, drawn: dict[str, Tensor]) -> Tensor:
        """A picture may have been stored larger, and may be given `flips` of rows and columns."""

    def mix(self, values: Tensor, others: Tensor, drawn: dict[str, Tensor]) -> Tensor: ...


@dataclass(kw_only=True)
class InputFeature(Feature):
    is_picture: ClassVar[bool] = False
    """Whether a value is a square of rows, columns and channels, to be flipped and `resized`."""
    raw_type: ClassVar[RawType | None] = None
    """What a request gives `store`: a file's bytes, text, text or a list of items, a number or a
    list of them. A type that names none is not served, since it might take text for a path."""

    @abstractmethod
    def encode(self, value: Tensor, graph: Graph) -> Tensor:
        """The encoder: a Keras tensor of values to one vector each."""

    @classmethod
    def encode_all(cls, values: Sequence[tuple[Self, Tensor]], graph: Graph) -> list[Tensor]:
        """Vectors for all the inputs of this type. Hundreds of columns may share their layers."""
        return [feature.encode(value, graph) for feature, value in values]

    def parse_raw(self, raw: Tensor) -> Tensor | None:
        """`store` and `parse` in TensorFlow's ops, from strings or from float64 with NaN for a
        blank. With None, a SavedModel takes parsed values."""
        return None

    def raw_of(self, stored: Stored) -> Any:
        """A value for `parse_raw` that would be stored like this."""
        return stored

    def resized(self, side: int) -> Self:
        """Of a picture: the same with that side, for a stage with a smaller `image_size`."""
        raise NotImplementedError(f"The type {self.name} is a picture, and must define resized().")

    def augment(self, values: Tensor, settings: Augmentation, seed: Tensor) -> Tensor:
        """Vary a training batch. `seed` is for stateless random ops."""
        return values

    def mix(self, values: Tensor, others: Tensor, settings: Augmentation, seed: Tensor) -> Any:
        """Blend each value with its partner: the blend and each value's share in it, or None."""
        return None

    def step_transform(self) -> StepTransform | None:
        """For the built-in types. With None, the input pipeline does all the work."""
        return None


class Scorer(Protocol):
    """Gathers metrics over batches of NumPy arrays. It leaves out one that is undefined."""

    def update(self, targets: Any, scores: Any) -> None: ...

    def result(self) -> dict[str, float]: ...


@dataclass(kw_only=True)
class OutputFeature(Feature):
    metrics: ClassVar[Mapping[str, Direction]]
    """What its scorer reports. The first is the default goal."""
    is_series: ClassVar[bool] = False
    """Whether its `numbers` are steps in time."""

    weight: Annotated[float, Ge(0)] = 1.0
    """Of its loss, among several outputs."""

    @abstractmethod
    def head(self, representation: Tensor, graph: Graph) -> Tensor:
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

    def scores_of(self, activated: Any) -> Any:
        """The reverse of `activate`, in NumPy. With None, an export gives the raw scores."""
        return None

    def decode_in_graph(self, scores: Tensor) -> Tensor | None:
        """`decode` in TensorFlow's ops, if it does more than `activate`."""
        return None

    def probabilities(self, scores: Any) -> Mapping[str, Sequence[float]]:
        """The columns that `predict --probabilities` adds."""
        return {}

    def class_counts(self) -> Sequence[tuple[str, int]]:
        """If targets are one-hot and scores logits: each class, and its training examples."""
        return ()

    def numbers(self, targets: Any, scores: Any) -> tuple[Any, Any] | None:
        """If it is numeric: a row of truths and one of predictions for each example, in the
        data's units. An unknown truth is NaN."""
        return None

    def class_names(self) -> Collection[str]:
        """What `hparams.class_weights` may name."""
        return ()

    def class_weights(self, hparams: HParams) -> Sequence[float] | None:
        """A weight for each position in a parsed target, or None to weigh examples equally."""
        return None

    def network_settings(self) -> dict[str, Any]:
        return super().network_settings() | {"weight": self.weight}


@dataclass(kw_only=True)
class GeneratedFeature(OutputFeature):
    """An output that its head writes step by step, and that learns from the true earlier steps."""

    @abstractmethod
    def taught(
        self, generated: Tensor, targets: Tensor, dropout: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """The scores for `loss`: the layers behind what `head` returned, fed the targets."""


@dataclass(frozen=True)
class Features:
    """A problem's inputs and outputs, by name."""

    id_separator: ClassVar[str] = "\x1f"
    """Between the cells of an id that has several columns."""

    inputs: Mapping[str, InputFeature]
    outputs: Mapping[str, OutputFeature]
    id_columns: tuple[str, ...] = ("id",)
    """The names of an example's id in a prediction file. With none, ids are left out."""
    notes: Mapping[str, Any] = field(default_factory=dict)
    """What the problem must remember of its data, to read new data in the same way."""

    @property
    def all(self) -> dict[str, Feature]:
        return {**self.inputs, **self.outputs}

    def mapped(self, change: Callable[[str, Any], Any]) -> Features:
        return replace(
            self,
            inputs={name: change(name, feature) for name, feature in self.inputs.items()},
            outputs={name: change(name, feature) for name, feature in self.outputs.items()},
        )

    def at_size(self, side: int | None) -> Features:
        """With no picture larger than `side`."""

        def fitted(name: str, feature: Any) -> Any:
            is_picture = name in self.inputs and feature.is_picture
            return (
                feature.resized(side)
                if side and is_picture and feature.shape[0] > side
                else feature
            )

        return self.mapped(fitted)

    def network_settings(self) -> Settings:
        return {name: feature.network_settings() for name, feature in self.all.items()}

    def with_settings(self, settings: Settings) -> Features:
        return self.mapped(lambda name, feature: replace(feature, **settings.get(name, {})))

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

    def to_config(self, *, with_network: bool = True) -> dict[str, Any]:
        def config(feature: Feature) -> dict[str, Any]:
            left_out = {} if with_network else feature.network_settings()
            return {key: v for key, v in feature.to_config().items() if key not in left_out}

        return {
            "inputs": {name: config(feature) for name, feature in self.inputs.items()},
            "outputs": {name: config(feature) for name, feature in self.outputs.items()},
            "id_columns": list(self.id_columns),
            "notes": dict(self.notes),
        }
