"""Builds a model's Keras network, and cuts it where its frozen part ends."""

import math
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any

import keras

from tpuexp.catalog.feature import Features, GeneratedFeature
from tpuexp.catalog.model import Memory, Model
from tpuexp.catalog.trainer import Precision
from tpuexp.config.hparams import TOP_BLOCKS, Flips, Unfreeze
from tpuexp.core import atomic
from tpuexp.core.errors import ConfigError, UserError
from tpuexp.core.events import notify
from tpuexp.data.views import FLIPS, Axes
from tpuexp.network.blocks import Step, block_starts, joined, replay
from tpuexp.network.building import building_layers, take_current_precision
from tpuexp.network.dropout import TunableDropout
from tpuexp.network.narrowing import narrowed
from tpuexp.typing import Tensor


@dataclass(frozen=True)
class NetworkSpec:
    """All that a network's shape depends on. Trials with equal blueprints share a network."""

    model: Model
    features: Features
    unfreeze: Unfreeze
    train_batch_norm: bool
    precision: Precision = "float32"
    conv_widths: tuple[int, ...] = ()


@dataclass(frozen=True)
class Views:
    """The models that an engine runs. They share their weights."""

    frozen: Mapping[str, Any]
    """For each input that passes through a frozen part, that part. The others start after it."""
    trained: Any
    """From the inputs, and then the targets of generated outputs, to the scores for the loss."""
    generating: Any = None
    """From the inputs alone to the scores for prediction, if any output is generated."""


class Network:
    """One set of weights, as the `whole` that gets saved and as the `views` that are run."""

    def __init__(self, blueprint: NetworkSpec, seed: int) -> None:
        self.blueprint, self.features = blueprint, blueprint.features
        with building_layers(seed, blueprint.precision):
            self._build(blueprint, blueprint.features)

    def _build(self, blueprint: NetworkSpec, features: Features) -> None:
        graph = _Graph(blueprint)
        representation = graph.dropout(_body(blueprint, graph))
        scores = {name: f.head(representation, graph) for name, f in features.outputs.items()}
        self.whole = self._activated(graph.inputs, scores)
        self._inputs, self._scores = graph.inputs, scores
        self._averaging: dict[Flips, Any] = {"none": self.whole}
        _check_layers(self.whole, blueprint)
        self.frozen = {
            name: keras.Model(graph.inputs[name], tensor) for name, tensor in graph.cuts.items()
        }
        starts = list({**graph.inputs, **graph.cuts}.values())
        taught, generating = scoring_models(starts, scores, features, graph.dropout)
        self.blocks = graph.blocks
        if blueprint.unfreeze != "all" and not graph.blocks:
            name = blueprint.model.name
            notify(f"{name} has no backbone, so hparams.unfreeze freezes nothing.", warning=True)
        self._dropouts = {id(layer): (layer, TunableDropout()) for layer in graph.dropouts}
        self.trained = keras.models.clone_model(
            taught, clone_function=lambda layer: self._dropouts.get(id(layer), (layer, layer))[1]
        )
        self.views = Views(self.frozen, self.trained, generating)

    def averaging(self, flips: Flips) -> Any:
        """The whole, with its scores averaged over these flips of its pictures."""
        if flips not in self._averaging:
            once = joined(list(self._inputs.values()), self._scores, "one_view")
            inputs, features = _inputs_for(self.features), self.features.inputs.items()
            each = [
                once(
                    [_flipped(inputs[n], axes) if f.is_picture else inputs[n] for n, f in features]
                )
                for axes in FLIPS[flips]
            ]
            scores = {
                name: keras.layers.Average(dtype="float32")([view[name] for view in each])
                for name in self._scores
            }
            self._averaging[flips] = self._activated(inputs, scores)
        return self._averaging[flips]

    def _activated(self, inputs: Mapping[str, Tensor], scores: Mapping[str, Tensor]) -> Any:
        outputs = {}
        for position, (name, feature) in enumerate(self.features.outputs.items()):
            mark = keras.layers.Identity(name=scores_layer(position), dtype="float32")
            outputs[name] = feature.activate(mark(scores[name]))
        named = {tensor.name: tensor for tensor in inputs.values()}
        return joined(_bare(named), _bare(outputs), self.blueprint.model.name)

    @property
    def frozen_weights(self) -> list[Any]:
        return [weight for part in self.frozen.values() for weight in part.weights]

    def set_dropout(self, rate: float) -> None:
        for stock, tunable in self._dropouts.values():
            stock.rate = rate
            tunable.rate.assign(rate)

    @property
    def parameters(self) -> int:
        return int(self.whole.count_params())

    def describe(self) -> str:
        training = sum(math.prod(weight.shape) for weight in self.trained.trainable_weights)
        text = f"{self.parameters:,} parameters, {training:,} trained"
        unfreeze = _counted(self.blueprint.unfreeze, self.blocks)
        if self.blocks and unfreeze is not None:
            text += f" (the top {unfreeze} of {self.blocks} blocks)" if unfreeze else " (the head)"
        return text

    def save(self, path: Path, flips: Flips = "none") -> None:
        with atomic.replacing(path) as scratch:
            self.averaging(flips).save(scratch)


def scoring_models(
    inputs: list[Tensor],
    scores: dict[str, Tensor],
    features: Features,
    dropout: Callable[[Tensor], Tensor],
) -> tuple[Any, Any]:
    targets, taught = [], dict(scores)
    for name, feature in features.outputs.items():
        if isinstance(feature, GeneratedFeature):
            targets.append(keras.Input(feature.shape, dtype=feature.dtype))
            taught[name] = feature.taught(scores[name], targets[-1], dropout)
    generating = joined(inputs, scores) if targets else None
    return joined([*inputs, *targets], taught), generating


def own_layers(model: Model, features: Features) -> list[type]:
    return [layer for entry in (model, *features.all.values()) for layer in entry.keras_layers()]


def _check_layers(whole: Any, blueprint: NetworkSpec) -> None:
    """Before training is paid for: the saved model must load again, and without running code."""
    declared = {layer.__name__ for layer in own_layers(blueprint.model, blueprint.features)}
    pending = [whole]
    while pending:
        layer = pending.pop()
        kind = type(layer)
        if isinstance(layer, keras.layers.Lambda):
            raise UserError(
                f"Model {blueprint.model.name} has a Lambda layer, which no saved run may hold.",
                "Call keras.ops on the tensors instead.",
            )
        is_stock = kind.__module__.partition(".")[0] in ("keras", "keras_hub")
        if is_stock:  # a layer of a plugin's own makes its inner layers itself
            pending += layer._flatten_layers(include_self=False, recursive=False)
        is_registered = keras.saving.get_registered_name(kind) != kind.__name__
        if not (is_stock or is_registered or kind.__name__ in declared):
            raise UserError(
                f"The saved model could not be loaded again, for its layer {kind.__name__}.",
                "The plugin that builds it must return that class from keras_layers().",
            )


class _Graph:
    """The `Graph` that models build on."""

    def __init__(self, blueprint: NetworkSpec) -> None:
        self._blueprint = blueprint
        self.features = blueprint.features
        self.inputs = _inputs_for(self.features)
        self.memory: Memory | None = None
        self.cuts: dict[str, Tensor] = {}
        self.dropouts: list[Any] = []
        self.blocks = 0

    def encoded(self, names: Iterable[str] | None = None) -> Tensor:
        by_type: dict[Any, list[Any]] = defaultdict(list)
        for name in self.inputs if names is None else names:
            feature = self.features.inputs[name]
            by_type[type(feature)].append((feature, self.inputs[name]))
        vectors = [v for kind, values in by_type.items() for v in kind.encode_all(values, self)]
        return vectors[0] if len(vectors) == 1 else keras.layers.Concatenate()(vectors)

    def dropout(self, tensor: Tensor) -> Tensor:
        self.dropouts.append(keras.layers.Dropout(0.0, name=f"tuned_dropout_{len(self.dropouts)}"))
        return self.dropouts[-1](tensor)

    def backbone(self, network: Any, tensor: Tensor, *, pretrained: bool) -> Tensor:
        steps: list[Step] = []
        take_current_precision(network)
        output = replay(network, tensor, steps)
        if len(output.shape) == 4:
            output = keras.layers.GlobalAveragePooling2D(name=f"{network.name}_pooled")(output)
        first_trained = self._first_trained(steps)
        for index, step in enumerate(steps):
            if step.weights:
                # On small batches, updating pretrained statistics ruins what was learned.
                is_held = pretrained and step.kind == "BatchNormalization"
                is_held &= not self._blueprint.train_batch_norm
                step.operation.trainable = index >= first_trained and not is_held
        if first_trained:
            if not pretrained:
                notify(
                    "Frozen blocks keep their random weights; see hparams.unfreeze.", warning=True
                )
            (source,) = keras.utils.get_source_inputs(tensor)
            name = next(name for name, given in self.inputs.items() if given is source)
            is_all = first_trained == len(steps)
            self.cuts[name] = output if is_all else steps[first_trained - 1].outputs[0]
        return output

    def _first_trained(self, steps: list[Step]) -> int:
        starts = block_starts(steps)
        self.blocks, unfreeze = len(starts), _counted(self._blueprint.unfreeze, len(starts))
        if unfreeze is None:
            return 0
        if unfreeze > len(starts):
            raise ConfigError(
                f"hparams.unfreeze cannot be {unfreeze}: this backbone has {len(starts)} blocks.",
                f"It takes 0 to {len(starts)}, or all.",
                key="hparams.unfreeze",
            )
        return starts[-unfreeze] if unfreeze else len(steps)


def _counted(unfreeze: Unfreeze, blocks: int) -> int | None:
    return None if unfreeze == "all" else min(TOP_BLOCKS, blocks) if unfreeze == "top" else unfreeze


def _body(blueprint: NetworkSpec, graph: _Graph) -> Tensor:
    representation = _built(blueprint.model, graph)
    if not blueprint.conv_widths:
        return representation
    if graph.cuts or graph.memory:
        why = "frozen blocks; set hparams.unfreeze=all" if graph.cuts else "a decoder"
        raise ConfigError(f"hparams.conv_widths does not go with {why}.", key="hparams.conv_widths")
    return narrowed(list(graph.inputs.values()), representation, blueprint.conv_widths)


def _built(model: Model, graph: _Graph) -> Tensor:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"keras\.src\.applications")
        warnings.filterwarnings("ignore", message="Skipping nested container")  # holds no weights
        representation = model.build(graph)
    if not keras.backend.is_keras_tensor(representation) or len(representation.shape) != 2:
        raise UserError(
            f"The build() of model {model.name} must return a Keras tensor with one vector for "
            f"each example, not {getattr(representation, 'shape', representation)}."
        )
    return representation


def _inputs_for(features: Features) -> dict[str, Tensor]:
    return {
        name: keras.Input(feature.shape, dtype=feature.dtype, name=input_layer(position, name))
        for position, (name, feature) in enumerate(features.inputs.items())
    }


def _flipped(pictures: Tensor, axes: Axes) -> Tensor:
    return reduce(lambda values, axis: keras.ops.flip(values, axis), axes, pictures)


def input_layer(position: int, name: str) -> str:
    """A column may have any name, even that of another layer."""
    return f"input_{position}_{re.sub('[^A-Za-z0-9]+', '_', name)}"


def scores_layer(position: int) -> str:
    return f"scores_{position}"


def _bare(tensors: Mapping[str, Tensor]) -> Any:
    """One tensor stands alone, so that a saved model takes and gives plain arrays."""
    return next(iter(tensors.values())) if len(tensors) == 1 else dict(tensors)
