"""Builds a model's Keras network, and cuts it where its frozen part ends."""

import math
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from pathlib import Path

import keras
from keras import ops

from tpuexp.catalog.feature import Features, GeneratedFeature, InputFeature
from tpuexp.catalog.model import Memory, Model
from tpuexp.catalog.trainer import Precision
from tpuexp.config.hparams import FLIPS, TOP_BLOCKS, Axes, Flips, Unfreeze
from tpuexp.core import atomic
from tpuexp.core.errors import ConfigError, UserError
from tpuexp.core.events import notify
from tpuexp.network.blocks import LayerCall, block_starts, make_model, replay
from tpuexp.network.building import apply_dtype_policy, building_layers
from tpuexp.network.joins import Join, find_joins
from tpuexp.network.members import as_rows, for_each_member, mean_of_members
from tpuexp.network.narrowing import with_widths
from tpuexp.typing import Tensor


@dataclass(frozen=True)
class NetworkSpec:
    """Everything that a network's structure depends on. Trials with equal specs share a network."""

    model: Model
    features: Features
    unfreeze: Unfreeze
    train_batch_norm: bool
    precision: Precision = "float32"
    conv_widths: tuple[int, ...] = ()


@dataclass(frozen=True)
class NetworkParts:
    """The Keras models that an engine runs. They share their weights."""

    frozen: Mapping[str, keras.Model]
    """The frozen part of each input that has one. The other two models start after it."""
    train_model: keras.Model
    """From the inputs, followed by the targets for teacher forcing, to the scores for the loss."""
    generation_model: keras.Model | None = None
    """From the inputs alone to the scores for prediction, if any output is generated."""
    joins: Mapping[Join, Sequence[int]] = field(default_factory=dict)
    """The columns that both models take as one tensor, before the other inputs, with its shape."""
    members: int = 1
    """With several, the `train_model` gives a row of scores for each member of each example."""
    depths: Mapping[int, int] = field(default_factory=dict)
    """By the id of each weight of a pretrained backbone, how many blocks lie above its own."""


class Network:
    """One set of weights, as the `full_model` that is saved and as the `parts` that are run."""

    def __init__(self, spec: NetworkSpec, seed: int) -> None:
        self.spec, self.features = spec, spec.features
        with building_layers(seed, spec.precision):
            self._build()

    def _build(self) -> None:
        spec, features = self.spec, self.features
        graph = _Graph(spec)
        representation = graph.dropout(_build_body(spec, graph))
        members = representation.shape[1] if len(representation.shape) == 3 else 1
        scores = trained_scores = _heads(representation, graph)
        if members > 1:
            scores = {
                n: mean_of_members(f, scores[n], members) for n, f in features.outputs.items()
            }
        self.full_model = with_activations(spec.features, spec.model.name, graph.inputs, scores)
        self._inputs, self._scores = graph.inputs, scores
        self._inference_models: dict[Flips, keras.Model] = {"none": self.full_model}
        _check_loadable(self.full_model, spec)
        self.frozen = {
            name: keras.Model(graph.inputs[name], tensor) for name, tensor in graph.cuts.items()
        }
        starts = {**graph.inputs, **graph.cuts}
        parts = make_parts(self.full_model, starts, trained_scores, features, graph.dropout)
        self.blocks = graph.blocks
        if spec.unfreeze != "all" and not graph.blocks:
            name = spec.model.name
            notify(f"{name} has no backbone, so hparams.unfreeze freezes nothing.", warning=True)
        self._dropouts = {layer: TunableDropout() for layer in graph.dropouts}
        self.train_model = keras.models.clone_model(
            parts.train_model, clone_function=lambda layer: self._dropouts.get(layer, layer)
        )
        self.parts = replace(
            parts,
            frozen=self.frozen,
            train_model=self.train_model,
            members=members,
            depths=graph.depths,
        )

    def inference_model(self, flips: Flips) -> keras.Model:
        """Return the full model, with its scores averaged over these flips of its images."""
        if flips not in self._inference_models:
            one_view = make_model(list(self._inputs.values()), self._scores, "one_view")
            inputs = input_tensors(self.features)
            views = [one_view(_flip_images(inputs, self.features, axes)) for axes in FLIPS[flips]]
            scores = {
                name: keras.layers.Average(dtype="float32")([view[name] for view in views])
                for name in self._scores
            }
            self._inference_models[flips] = with_activations(
                self.spec.features, self.spec.model.name, inputs, scores
            )
        return self._inference_models[flips]

    @property
    def frozen_weights(self) -> list[keras.Variable]:
        return [weight for part in self.frozen.values() for weight in part.weights]

    def set_dropout(self, rate: float) -> None:
        for stock, tunable in self._dropouts.items():
            stock.rate = rate
            tunable.rate.assign(rate)

    @property
    def parameters(self) -> int:
        return int(self.full_model.count_params())

    def describe(self) -> str:
        trainable = sum(math.prod(weight.shape) for weight in self.train_model.trainable_weights)
        text = f"{self.parameters:,} parameters, {trainable:,} trained"
        unfreeze = _unfrozen_blocks(self.spec.unfreeze, self.blocks)
        if self.blocks and unfreeze is not None:
            text += f" (the top {unfreeze} of {self.blocks} blocks)" if unfreeze else " (the head)"
        return text

    def save(self, path: Path, flips: Flips = "none") -> None:
        with atomic.replacing(path) as scratch:
            self.inference_model(flips).save(scratch)


class TunableDropout(keras.layers.Layer):  # type: ignore[misc]
    """Dropout whose rate is a variable, so that changing it needs no new trace.

    It replaces Keras's own dropout in training. A saved model never holds one.
    """

    def __init__(self) -> None:
        super().__init__()
        self.rate = self.add_weight(
            shape=(), initializer="zeros", trainable=False, autocast=False, name="rate"
        )
        self.seeds = keras.random.SeedGenerator()
        self.supports_masking = True

    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        if not training:
            return inputs
        scale = ops.cast(self.draw(ops.shape(inputs)) >= self.rate, "float32") / (1 - self.rate)
        return inputs * ops.cast(scale, inputs.dtype)

    def draw(self, shape: tuple[int, ...]) -> Tensor:
        return keras.random.uniform(shape, dtype="float32", seed=self.seeds)

    def compute_output_shape(self, input_shape: tuple[int, ...]) -> tuple[int, ...]:
        return input_shape


def fitted_model(
    spec: NetworkSpec, seed: int, fit: Callable[[Mapping[str, Tensor]], Mapping[str, Tensor]]
) -> keras.Model:
    """Return the model to save for a learner, whose `fit` maps symbolic inputs to raw scores."""
    name, outputs = spec.model.name, spec.features.outputs
    if any(isinstance(output, GeneratedFeature) for output in outputs.values()):
        raise ConfigError(f"Model {name} cannot generate text or sequences.", key="model")
    with building_layers(seed, "float32"):
        graph = _Graph(spec)
        scores = fit(graph.inputs)
        # Broadcasting would hide some wrong shapes, and report wrong metrics without an error.
        wanted = {key: f.head(keras.Input((1,)), graph).shape for key, f in outputs.items()}
        found = scores.items() if isinstance(scores, Mapping) else ()
        shapes = {key: score.shape for key, score in found if keras.backend.is_keras_tensor(score)}
        if shapes != wanted:
            raise UserError(
                f"The fit() of model {name} must return a Keras tensor for each output, with the "
                f"shapes {wanted}. It returned {shapes or type(scores).__name__}."
            )
        model = with_activations(spec.features, spec.model.name, graph.inputs, scores)
    _check_loadable(model, spec)
    return model


def with_activations(
    features: Features, model_name: str, inputs: Mapping[str, Tensor], scores: Mapping[str, Tensor]
) -> keras.Model:
    outputs = {}
    for position, (name, feature) in enumerate(features.outputs.items()):
        # The name of this layer is how `split_model` finds the raw scores in a saved model.
        marker = keras.layers.Identity(name=scores_layer_name(position), dtype="float32")
        outputs[name] = feature.activate(marker(scores[name]))
    named = {tensor.name: tensor for tensor in inputs.values()}
    return make_model(_unwrap_single(named), _unwrap_single(outputs), model_name)


def make_parts(
    full_model: keras.Model,
    starts: dict[str, Tensor],
    scores: dict[str, Tensor],
    features: Features,
    dropout: Callable[[Tensor], Tensor],
) -> NetworkParts:
    """Return the models from `starts` to raw scores, with teacher forcing for generated outputs."""
    joins = find_joins(full_model, starts, features)
    joined = {name for names in joins for name in names}
    inputs = [*joins.values(), *(tensor for name, tensor in starts.items() if name not in joined)]
    targets, loss_scores = [], dict(scores)
    for name, feature in features.outputs.items():
        if isinstance(feature, GeneratedFeature):
            targets.append(keras.Input(feature.shape, dtype=feature.dtype))
            loss_scores[name] = feature.taught(scores[name], targets[-1], dropout)
    generation_model = make_model(inputs, scores) if targets else None
    shapes = {names: tensor.shape[1:] for names, tensor in joins.items()}
    return NetworkParts({}, make_model([*inputs, *targets], loss_scores), generation_model, shapes)


def custom_layers(model: Model, features: Features) -> dict[str, type]:
    """Return the layer classes that the model and the features declare, by name."""
    entries = (model, *features.all.values())
    return {layer.__name__: layer for entry in entries for layer in entry.keras_layers()}


def _check_loadable(full_model: keras.Model, spec: NetworkSpec) -> None:
    """Fail before training if the saved model would not load again without running code."""
    declared = custom_layers(spec.model, spec.features)
    pending = [full_model]
    while pending:
        layer = pending.pop()
        kind = type(layer)
        if isinstance(layer, keras.layers.Lambda):
            raise UserError(
                f"Model {spec.model.name} has a Lambda layer, which no saved run may hold.",
                "Call keras.ops on the tensors instead.",
            )
        is_stock = kind.__module__.partition(".")[0] in ("keras", "keras_hub")
        if is_stock:  # A plugin's layer creates its inner layers itself when it is loaded.
            pending += layer._flatten_layers(include_self=False, recursive=False)
        is_registered = keras.saving.get_registered_name(kind) != kind.__name__
        if not (is_stock or is_registered or kind.__name__ in declared):
            raise UserError(
                f"The saved model could not be loaded again, for its layer {kind.__name__}.",
                "The plugin that builds it must return that class from keras_layers().",
            )


class _Graph:
    """The implementation of `tpuexp.Graph`, which models build on."""

    def __init__(self, spec: NetworkSpec) -> None:
        self._spec = spec
        self.features = spec.features
        self.inputs: Mapping[str, Tensor] = input_tensors(self.features)
        self.memory: Memory | None = None
        self.cuts: dict[str, Tensor] = {}  # The output of each input's frozen part.
        self.dropouts: list[keras.layers.Dropout] = []
        self.blocks = 0
        self.depths: dict[int, int] = {}

    def encoded(self, names: Iterable[str] | None = None) -> Tensor:
        by_type: dict[type[InputFeature], list[tuple[InputFeature, Tensor]]] = defaultdict(list)
        for name in self.inputs if names is None else names:
            feature = self.features.inputs[name]
            by_type[type(feature)].append((feature, self.inputs[name]))
        vectors = [v for kind, values in by_type.items() for v in kind.encode_all(values, self)]
        return vectors[0] if len(vectors) == 1 else keras.layers.Concatenate()(vectors)

    def dropout(self, tensor: Tensor) -> Tensor:
        self.dropouts.append(keras.layers.Dropout(0.0, name=f"tuned_dropout_{len(self.dropouts)}"))
        return self.dropouts[-1](tensor)

    def backbone(self, network: keras.Model, tensor: Tensor, *, pretrained: bool) -> Tensor:
        calls: list[LayerCall] = []
        apply_dtype_policy(network)
        output = replay(network, tensor, calls)
        if len(output.shape) == 4:
            output = keras.layers.GlobalAveragePooling2D(name=f"{network.name}_pooled")(output)
        starts = block_starts(calls)
        first_trainable = self._first_trainable(starts, len(calls))
        # On small batches, updating pretrained statistics ruins what was learned.
        freeze_batch_norm = pretrained and not self._spec.train_batch_norm
        for index, call in enumerate(calls):
            if call.weights:
                always_frozen = freeze_batch_norm and call.kind == "BatchNormalization"
                call.operation.trainable = index >= first_trainable and not always_frozen
            if pretrained:
                depth = sum(start > index for start in starts)
                self.depths |= dict.fromkeys(map(id, call.weights), depth)
        if first_trainable:
            if not pretrained:
                notify(
                    "Frozen blocks keep their random weights; see hparams.unfreeze.", warning=True
                )
            (source,) = keras.utils.get_source_inputs(tensor)
            name = next(name for name, given in self.inputs.items() if given is source)
            all_frozen = first_trainable == len(calls)
            self.cuts[name] = output if all_frozen else calls[first_trainable - 1].outputs[0]
        return output

    def _first_trainable(self, starts: list[int], calls: int) -> int:
        self.blocks = len(starts)
        unfreeze = _unfrozen_blocks(self._spec.unfreeze, self.blocks)
        if unfreeze is None:
            return 0
        if unfreeze > self.blocks:
            raise ConfigError(
                f"hparams.unfreeze cannot be {unfreeze}: this backbone has {self.blocks} blocks.",
                f"It takes 0 to {self.blocks}, or all.",
                key="hparams.unfreeze",
            )
        return starts[-unfreeze] if unfreeze else calls


def _unfrozen_blocks(unfreeze: Unfreeze, blocks: int) -> int | None:
    """Return `hparams.unfreeze` as a number of blocks, or None if nothing is frozen."""
    if unfreeze == "all":
        return None
    return min(TOP_BLOCKS, blocks) if unfreeze == "top" else unfreeze


def _build_body(spec: NetworkSpec, graph: _Graph) -> Tensor:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"keras\.src\.applications")
        warnings.filterwarnings("ignore", message="Skipping nested container")  # It has no weights.
        representation = spec.model.build(graph)
    if not keras.backend.is_keras_tensor(representation) or len(representation.shape) not in (2, 3):
        raise UserError(
            f"The build() of model {spec.model.name} must return a Keras tensor with one vector "
            f"for each example, not {getattr(representation, 'shape', representation)}."
        )
    if not spec.conv_widths:
        return representation
    if graph.cuts or graph.memory:
        why = "frozen blocks; set hparams.unfreeze=all" if graph.cuts else "a decoder"
        raise ConfigError(f"hparams.conv_widths does not go with {why}.", key="hparams.conv_widths")
    return with_widths(list(graph.inputs.values()), representation, spec.conv_widths)


def _heads(representation: Tensor, graph: _Graph) -> dict[str, Tensor]:
    """Return each output's raw scores, with a row for each member if the model has members."""
    outputs = graph.features.outputs
    if len(representation.shape) == 3:
        if graph.features.generates:
            raise ConfigError(
                "A model that averages members cannot generate text or sequences.", key="model"
            )
        graph, members = copy(graph), representation.shape[1]
        graph.inputs = {name: for_each_member(x, members) for name, x in graph.inputs.items()}
        representation = as_rows(representation)
    return {name: feature.head(representation, graph) for name, feature in outputs.items()}


def input_tensors(features: Features) -> dict[str, Tensor]:
    return {
        name: keras.Input(feature.shape, dtype=feature.dtype, name=input_layer_name(position, name))
        for position, (name, feature) in enumerate(features.inputs.items())
    }


def _flip_images(inputs: Mapping[str, Tensor], features: Features, axes: Axes) -> list[Tensor]:
    flipped = dict(inputs)
    for name, feature in features.inputs.items():
        if feature.is_picture:
            for axis in axes:
                flipped[name] = ops.flip(flipped[name], axis)
    return list(flipped.values())


def input_layer_name(position: int, name: str) -> str:
    """The prefix keeps the name unique, since a column may be named like another layer."""
    return f"input_{position}_{re.sub('[^A-Za-z0-9]+', '_', name)}"


def scores_layer_name(position: int) -> str:
    return f"scores_{position}"


def _unwrap_single(tensors: Mapping[str, Tensor]) -> Tensor | dict[str, Tensor]:
    """A model with one input or output takes or gives a plain array instead of a dict."""
    return next(iter(tensors.values())) if len(tensors) == 1 else dict(tensors)
