"""The contract of a feature type, which owns everything about one kind of value.

`store`, `summarize`, `fit` and `decode` run without TensorFlow. `parse`, `augment` and `mix` run
in `tf.data`, on whole batches, and `parse_raw` and `decode_in_graph` in a SavedModel. The other
methods build the network, with `keras` and `keras.ops` alone.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Protocol, Self

from tpuexp.catalog.entry import Entry
from tpuexp.catalog.lookup import INPUT, OUTPUT, find
from tpuexp.catalog.loss import Direction as Direction
from tpuexp.catalog.output_mixins import ExportMixin, HeldOutMixin, ReportingMixin, TrainingMixin
from tpuexp.typing import Array, JsonObject, Tensor

if TYPE_CHECKING:
    import pyarrow as pa

    from tpuexp.catalog.model import Graph
    from tpuexp.config.hparams import Augmentation

Stored = bytes | int | float
RawType = Literal["file", "text", "items", "number", "numbers"]
Settings = Mapping[str, JsonObject]

# Each of these optional methods repeats or relies on the work of the methods beside it.
_SHORTCUTS = {
    "store_all": ("store",),
    "parse_raw": ("store", "store_all", "parse"),
    "parse_all": ("parse", "augment"),
    "encode_all": ("encode",),
    "step_transform": ("parse", "augment", "mix"),
    "scores_of": ("activate",),
    "decode_in_graph": ("decode", "predicted_classes"),
    "decode_typed": ("decode",),
    "mismatches": ("store", "store_all"),
    "extend": ("summarize", "fit"),
    "unseen_labels": ("summarize", "parse"),
    "unseen_loss": ("parse", "head"),
    "union": ("store", "store_all", "parse"),
    "convert_scores": ("parse", "decode"),
    "before_averaging": ("activate",),
    "after_averaging": ("activate",),
    "baseline_scores": ("parse", "head"),
}


class UnusableValue(Exception):
    """Raised by `store` to skip an example. The user is shown its id, with this as the reason."""


@dataclass(frozen=True)
class Mismatch:
    """One way in which an input's values may differ from those that a model was trained on."""

    MISSING: ClassVar[str] = "are missing"

    how: str
    """The words after a share in a warning, such as "are negative". Training uses the same."""
    share: float
    """The share of the values that differ in this way."""
    usual: float | None = None
    """That share in training, if the fitted fields tell. It serves runs that did not measure it."""
    example: str = ""
    is_systematic: bool = False
    """Whether it never comes by chance, so that even one such value is worth a warning."""


@dataclass(kw_only=True)
class Feature(Entry):
    """How one kind of value is stored, summarized and parsed. Inputs and outputs share this.

    Its fields hold its settings and its fitted statistics, and are saved with a run as JSON.
    """

    kind = "feature"
    base_type: ClassVar[str]
    """The name of the built-in type that it extends, or else its own name."""
    stored_as: ClassVar[Literal["string", "int64", "float32"]]
    """The type of a stored value in a TFRecord shard."""
    dtype: ClassVar[Literal["float32", "int32"]] = "float32"
    """The type of a parsed value."""
    fitted_keys: ClassVar[tuple[str, ...]] = ()
    """The fields that `fit` or the problem fills in. Users set the others."""
    network_keys: ClassVar[tuple[str, ...]] = ()
    """The fields that shape only the network, so that changing one prepares no new shards."""

    def __init_subclass__(cls) -> None:
        """Turn off each built-in shortcut that would bypass a method which a plugin overrides."""
        super().__init_subclass__()
        for shortcut, methods in _SHORTCUTS.items():
            owners = [base for base in cls.__mro__ if shortcut in vars(base)]
            if len(owners) < 2 or not _is_built_in(owners[0]):
                continue
            if not all(_is_built_in(getattr(cls, method)) for method in methods):
                setattr(cls, shortcut, vars(owners[-1])[shortcut])

    @classmethod
    def _listed_kinds(cls) -> list[str]:
        roles = {INPUT: InputFeature, OUTPUT: OutputFeature}
        return [kind for kind, base in roles.items() if issubclass(cls, base)]

    @classmethod
    def _set_name(cls, name: str) -> None:
        super()._set_name(name)
        if _is_built_in(cls) or not hasattr(cls, "base_type"):
            cls.base_type = name

    def is_one_of(self, type_names: Collection[str]) -> bool:
        """Return whether its type, or the built-in type that it extends, is among these."""
        return self.name in type_names or self.base_type in type_names

    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...]:
        """The shape of one parsed value."""

    @abstractmethod
    def store(self, value: Any) -> Stored:
        """Convert a value from the problem to what a shard holds. A missing value is None.

        Raise `UnusableValue` to skip the example.
        """

    @abstractmethod
    def parse(self, stored: Tensor) -> Tensor:
        """Convert a batch of stored values to a tensor of `shape` and `dtype`, in `tf.data`."""

    def store_all(self, values: pa.Array) -> pa.Array | None:
        """Do what `store` does for a whole column of `Rows`, or return None to leave it to that."""
        return None

    def summarize(self, stored: pa.Array) -> Any:
        """Return what `fit` needs to know about some stored training values, in JSON's types."""
        return None

    def merge(self, summary: Any, other: Any) -> Any:
        """Combine two summaries into one. By default they are lists, and are concatenated."""
        return summary + other

    def fit(self, summary: Any) -> Self:
        """Return a copy that holds the statistics of the whole training split's summary."""
        return self

    def extend(self, earlier: Self, summary: Any) -> Self:
        """Called in place of `fit` when training starts from the weights of an earlier run.

        Return a copy with the earlier statistics. A vocabulary may get new entries at its end.
        """
        return replace(self, **{key: getattr(earlier, key) for key in earlier.fitted_keys})

    def describe(self) -> str:
        """Return a few words about the fitted feature, for the list that a run prints."""
        return ""

    def explain(self) -> str:
        """Tell the user of an export how to get from a value to its tensor, or back."""
        return type(self).__doc__ or ""

    def shown(self, stored: Any) -> str | Array | None:
        """Return a stored value for a report: text, uint8 pixels, or None to leave it out."""
        return None if isinstance(stored, bytes) else f"{stored:.7g}"

    def network_settings(self) -> JsonObject:
        """Return the fields that the shards do not depend on."""
        return {key: getattr(self, key) for key in self.network_keys}

    def _parses_like(self, other: Feature) -> bool:
        """Return whether the two differ at most in how a network uses them."""
        return type(self) is type(other) and replace(other, **self.network_settings()) == self

    def _under_data_rules(self, rules: int) -> Self:
        """Return it as it reads values under this version of `problem.data_rules`."""
        return self


def _is_built_in(member: object) -> bool:
    return getattr(member, "__module__", "").startswith("tpuexp.")


class StepTransform(Protocol):
    """Splits `parse`, `augment` and `mix` in two, so that an accelerator does the costly half.

    `parse` and the random draws run in `tf.data`, and the rest in the compiled step, with
    `keras.ops`. The draws are a dict of tensors with a row for each example.
    """

    def parse(self, stored: Tensor) -> Tensor:
        """Parse to the feature's shape, in the smallest dtype that holds the values."""

    def draw(self, settings: Augmentation, uniform: Callable[[int], Tensor]) -> dict[str, Tensor]:
        """Draw the augmentation. `uniform(n)` gives n rows, with a column for each example."""

    def draw_mixing(self, settings: Augmentation, seed: Tensor, count: int) -> dict[str, Tensor]:
        """Draw how `count` examples are mixed, including each one's `share` in its blend."""

    def apply(self, values: Tensor, drawn: dict[str, Tensor]) -> Tensor:
        """Convert and augment a batch. An image may be stored larger, and may be given `flips`."""

    def mix(self, values: Tensor, others: Tensor, drawn: dict[str, Tensor]) -> Tensor:
        """Blend each value with its partner."""


@dataclass(kw_only=True)
class InputFeature(Feature):
    """A type of input. A subclass defines `stored_as`, `shape`, `store`, `parse` and `encode`."""

    is_picture: ClassVar[bool] = False
    """Whether a value is a square of rows, columns and channels, to be flipped and `resized`."""
    raw_type: ClassVar[RawType | None] = None
    """What a request gives `store`: a file's bytes, text, a list of items, a number or a list of
    numbers. A type that names none is not served, since it might take text for a path."""
    unknown_id: ClassVar[int] = 0
    """If it parses to ids, that of an unseen value. Entries that `extend` adds start like it."""

    @abstractmethod
    def encode(self, value: Tensor, graph: Graph) -> Tensor:
        """Add the layers from a batch of parsed values to one vector for each, and return that."""

    @classmethod
    def encode_all(cls, values: Sequence[tuple[Self, Tensor]], graph: Graph) -> list[Tensor]:
        """Encode all inputs of this type. Override it so that many columns share their layers."""
        return [feature.encode(value, graph) for feature, value in values]

    def mismatches(self, values: Sequence[Any]) -> Iterable[Mismatch]:
        """Measure how a sample of values, as `store` takes them, differs from what was fitted.

        It is called for the training data too. `predict` warns of a share that is clearly larger
        in new data. Give each way even if its share is 0. Missing values are counted anyway.
        """
        return ()

    @classmethod
    def parse_all(cls, features: Sequence[Self], stored: Tensor) -> Tensor | None:
        """Do what `parse` does for many inputs of one shape, which are the second axis of `stored`.

        A type that defines it is faster in a wide table, and is not augmented there.
        """
        return None

    def parse_raw(self, raw: Tensor) -> Tensor | None:
        """Do what `store` and `parse` do in TensorFlow's ops, for a SavedModel.

        `raw` holds strings, or float64 with NaN for a missing value. If this returns None, the
        SavedModel takes parsed values.
        """
        return None

    def raw_of(self, stored: Any) -> object:
        """Return a value for `parse_raw` that would be stored like this, to check an export."""
        return stored

    def union(self, other: Self) -> Self | None:
        """Return a feature from whose parsed values `convert_all` can get those of both.

        Members of an ensemble then share one input. With None, each gets an input of its own.
        """
        return None

    @classmethod
    def convert_all(cls, values: Sequence[tuple[Self, Self, Tensor]]) -> list[Tensor]:
        """For each feature, its `union` and that one's parsed values, return its own values."""
        raise NotImplementedError(f"The type {cls.name} defines union(), and needs convert_all().")

    def _shared_with(self, other: InputFeature) -> InputFeature | None:
        """Return the one input that serves both, if there is one. It is stored as they are."""
        if self._parses_like(other):
            return self
        return self.union(other) if type(other) is type(self) else None

    def resized(self, side: int) -> Self:
        """Return a copy for images of this side, for a stage with a smaller `image_size`."""
        raise NotImplementedError(f"The type {self.name} is a picture, and must define resized().")

    def augment(self, values: Tensor, settings: Augmentation, seed: Tensor) -> Tensor:
        """Return a randomly varied training batch. `seed` is for stateless random ops."""
        return values

    def mix(
        self, values: Tensor, others: Tensor, settings: Augmentation, seed: Tensor
    ) -> tuple[Tensor, Tensor] | None:
        """Blend each value with its partner, and return the blends and each value's share.

        A type that cannot be used with mixup and cutmix returns None.
        """
        return None

    def step_transform(self) -> StepTransform | None:
        """Used by the built-in types. If it returns None, the input pipeline does all the work."""
        return None


@dataclass(kw_only=True)
class OutputFeature(TrainingMixin, ReportingMixin, HeldOutMixin, ExportMixin, Feature):
    """A type of output. It owns its head, loss, metrics and decoding, so that no model has to.

    A subclass defines `stored_as`, `shape`, `store`, `parse`, `head`, `decode`, `metrics`, and
    either `default_loss` or `loss`.
    """

    @classmethod
    def _missing_members(cls) -> list[str]:
        has_loss = cls.loss is not TrainingMixin.loss
        has_default = cls.default_loss is not TrainingMixin.default_loss
        missing = super()._missing_members()
        return missing if has_loss or has_default else [*missing, "default_loss or loss"]

    def _registered_entries(self) -> list[type[Entry]]:
        """Return the registered loss and metrics that it uses, whose plugins a run records."""
        used = [find("metric", config["name"]) for config in self.metric_configs]
        if type(self).scorer is ReportingMixin.scorer:
            used += [find("metric", name) for name in self.metrics]
        if type(self).loss is TrainingMixin.loss:
            used.append(find("loss", self._loss_config()["name"]))
        return used

    def network_settings(self) -> JsonObject:
        """Return the fields that the shards do not depend on, which include loss and metrics."""
        own = ("weight", "loss_config", "metric_configs")
        return super().network_settings() | {key: getattr(self, key) for key in own}

    def to_config(self) -> JsonObject:
        """Return its name and its fields. The loss and metrics appear only if they were chosen."""
        config = super().to_config()
        for key in ("loss_config", "metric_configs"):
            if not config[key]:
                del config[key]
        return config


@dataclass(kw_only=True)
class GeneratedFeature(OutputFeature):
    """An output that its head generates step by step, and that trains with teacher forcing."""

    @abstractmethod
    def taught(
        self, generated: Tensor, targets: Tensor, dropout: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """Return the scores for the loss, with teacher forcing.

        `generated` is what `head` returned. Call the layers behind it again, so that each step
        sees the true earlier steps in `targets`.
        """


@dataclass(frozen=True)
class Features:
    """A problem's input and output features, by name."""

    id_separator: ClassVar[str] = "\x1f"
    """The character between the cells of an id that has several columns."""
    step_separator: ClassVar[str] = "\x1e"
    """The id of a forecast may list the ids of all its steps, with this character between them."""

    inputs: Mapping[str, InputFeature]
    outputs: Mapping[str, OutputFeature]
    id_columns: tuple[str, ...] = ("id",)
    """The names of an example's id in a prediction file. With none, ids are left out."""
    notes: Mapping[str, Any] = field(default_factory=dict)
    """What the problem must remember about its data, to read new data in the same way."""
    sample_weight: str | None = None
    """The name under which labelled examples have a weight, of 0 or more, among their values."""
    columns: Mapping[str, str] = field(default_factory=dict)
    """Extra inputs for an ensemble's members, each with the input whose values it reads too."""

    @property
    def generates(self) -> bool:
        """Whether an output is generated step by step."""
        return any(isinstance(output, GeneratedFeature) for output in self.outputs.values())

    def _fitted_on_validation(self) -> list[str]:
        """Return the outputs that are calibrated, or whose threshold is chosen, after training."""
        return [n for n, f in self.outputs.items() if f._calibration_method or f._threshold_metric]

    def column_of(self, name: str) -> str:
        """Return the name under which the data has a feature's values."""
        return self.columns.get(name, name)

    def by_column(self) -> Features:
        """Return the features without the extra inputs, as a problem knows them."""
        inputs = {name: f for name, f in self.inputs.items() if name not in self.columns}
        return replace(self, inputs=inputs, columns={})

    @property
    def all(self) -> dict[str, InputFeature | OutputFeature]:
        """The inputs and then the outputs, by name."""
        return {**self.inputs, **self.outputs}

    def mapped(self, change: Callable[[str, Any], Any]) -> Features:
        """Return a copy in which each feature is replaced by `change(name, feature)`."""
        return replace(
            self,
            inputs={name: change(name, feature) for name, feature in self.inputs.items()},
            outputs={name: change(name, feature) for name, feature in self.outputs.items()},
        )

    def at_size(self, side: int | None) -> Features:
        """Return a copy in which no image is larger than `side`."""
        inputs = dict(self.inputs)
        for name, feature in self.inputs.items():
            if side and feature.is_picture and feature.shape[0] > side:
                inputs[name] = feature.resized(side)
        return replace(self, inputs=inputs)

    def network_settings(self) -> Settings:
        """Return, for each feature, the fields that the shards do not depend on."""
        return {name: feature.network_settings() for name, feature in self.all.items()}

    def with_settings(self, settings: Settings) -> Features:
        """Return a copy with these fields changed, as `network_settings` gives them."""
        return self.mapped(lambda name, feature: replace(feature, **settings.get(name, {})))

    def metric_name(self, output: str, metric: str) -> str:
        """Return a metric's reported name, which starts with its output's if there are several."""
        return metric if len(self.outputs) == 1 else f"{output}/{metric}"

    def directions(self) -> dict[str, Direction]:
        """Return every metric that a run reports, with its direction. Default goals come first."""
        directions: dict[str, Direction] = {}
        for name, output in self.outputs.items():
            added = {metric.name: metric.direction for metric in output.added_metrics()}
            own = {**output.metrics, **added}
            first = [output.default_metric] if output.metrics else []
            for metric in (*first, *own):
                directions[self.metric_name(name, metric)] = own[metric]
        return {**directions, "loss": "minimize"}

    def to_config(self, *, with_network: bool = True) -> JsonObject:
        """Return the features as JSON. Without the network settings, it identifies the shards."""

        def config(feature: Feature) -> JsonObject:
            left_out = {} if with_network else feature.network_settings()
            return {key: v for key, v in feature.to_config().items() if key not in left_out}

        return {
            "inputs": {name: config(feature) for name, feature in self.inputs.items()},
            "outputs": {name: config(feature) for name, feature in self.outputs.items()},
            "id_columns": list(self.id_columns),
            "notes": dict(self.notes),
            **({"sample_weight": self.sample_weight} if self.sample_weight else {}),
            **({"columns": dict(self.columns)} if self.columns else {}),
        }


def features_from_config(config: JsonObject) -> Features:
    """Invert `Features.to_config`."""

    def restore(kind: str, saved: JsonObject) -> Any:
        fields = {key: value for key, value in saved.items() if key != "name"}
        return find(kind, saved["name"])(**fields)

    return Features(
        inputs={name: restore(INPUT, saved) for name, saved in config["inputs"].items()},
        outputs={name: restore(OUTPUT, saved) for name, saved in config["outputs"].items()},
        id_columns=tuple(config["id_columns"]),
        notes=config["notes"],
        sample_weight=config.get("sample_weight"),
        columns=config.get("columns", {}),
    )
