"""Builds a model's Keras network, and cuts it where its frozen part ends."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import keras
import tensorflow as tf

from tpuexp import atomic
from tpuexp.catalog.feature import Features, Tensor
from tpuexp.catalog.model import Model
from tpuexp.errors import ConfigError, UserError, first_line
from tpuexp.events import notify
from tpuexp.training.blocks import Step, block_starts, replay
from tpuexp.training.dropout import TunableDropout


@dataclass(frozen=True)
class Blueprint:
    """All that a network's shape depends on. Trials with equal blueprints share a network."""

    model: Model
    features: Features
    unfreeze: int | Literal["all"]
    train_batch_norm: bool


class Network:
    """Three views of one set of weights.

    `whole` has stock layers only, and is what gets saved. `frozen` has a model for each input that
    passes through a frozen part. `trained` is the rest: from those parts' outputs to raw scores.
    """

    def __init__(self, blueprint: Blueprint, seed: int, replica_id: Callable[[], Any] = int):
        keras.utils.set_random_seed(seed)
        self.blueprint = blueprint
        self.features = features = blueprint.features
        graph = _Graph(blueprint)
        representation = graph.dropout(_built(blueprint.model, graph))
        scores, outputs = {}, {}
        for position, (name, feature) in enumerate(features.outputs.items()):
            mark = keras.layers.Identity(name=_scores_layer(position))
            scores[name] = mark(feature.head(representation))
            outputs[name] = feature.activate(scores[name])

        self.whole = keras.Model(_bare(graph.inputs), _bare(outputs), name=blueprint.model.name)
        self.frozen = {
            name: keras.Model(graph.inputs[name], tensor) for name, tensor in graph.cuts.items()
        }
        self.blocks = graph.blocks
        if blueprint.unfreeze != "all" and not graph.blocks:
            name = blueprint.model.name
            notify(f"{name} has no backbone, so hparams.unfreeze freezes nothing.", warning=True)
        self._dropouts = {
            id(layer): (layer, TunableDropout(replica_id)) for layer in graph.dropouts
        }
        self.trained = keras.models.clone_model(
            keras.Model(list({**graph.inputs, **graph.cuts}.values()), scores),
            clone_function=lambda layer: self._dropouts.get(id(layer), (layer, layer))[1],
        )

    def set_dropout(self, rate: float) -> None:
        for stock, tunable in self._dropouts.values():
            stock.rate = rate
            tunable.rate.assign(rate)

    @property
    def parameters(self) -> int:
        return int(self.whole.count_params())

    def describe(self) -> str:
        training = sum(int(tf.size(weight.value)) for weight in self.trained.trainable_weights)
        text = f"{self.parameters:,} parameters, {training:,} trained"
        unfreeze = self.blueprint.unfreeze
        if self.blocks and unfreeze != "all":
            text += f" (the top {unfreeze} of {self.blocks} blocks)" if unfreeze else " (the head)"
        return text

    def save(self, path: Path) -> None:
        with atomic.replacing(path) as scratch:
            self.whole.save(scratch)


def load_scoring_model(path: Path, features: Features) -> Any:
    """A saved `Network.whole`, as a model from a list of inputs to raw scores by name."""
    try:
        whole = keras.saving.load_model(path, compile=False, safe_mode=True)
    except Exception as error:  # Keras, zipfile and h5py each have their own
        raise UserError(f"Cannot load {path}: {first_line(error)}") from error
    layers = (whole.get_layer(_scores_layer(i)) for i in range(len(features.outputs)))
    inputs = [whole.get_layer(name).output for name in features.inputs]
    return keras.Model(inputs, {n: x.output for n, x in zip(features.outputs, layers, strict=True)})


class _Graph:
    """The `Graph` that models build on."""

    def __init__(self, blueprint: Blueprint) -> None:
        self._blueprint = blueprint
        self.features = blueprint.features
        self.inputs = {
            name: keras.Input(feature.shape, name=name)
            for name, feature in self.features.inputs.items()
        }
        self.cuts: dict[str, Tensor] = {}
        self.dropouts: list[Any] = []
        self.blocks = 0

    def encoded(self) -> Tensor:
        vectors = [feature.encode(self.inputs[n]) for n, feature in self.features.inputs.items()]
        return vectors[0] if len(vectors) == 1 else keras.layers.Concatenate()(vectors)

    def dropout(self, tensor: Tensor) -> Tensor:
        self.dropouts.append(keras.layers.Dropout(0.0, name=f"tuned_dropout_{len(self.dropouts)}"))
        return self.dropouts[-1](tensor)

    def backbone(self, network: Any, tensor: Tensor, *, pretrained: bool) -> Tensor:
        steps: list[Step] = []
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
        starts, unfreeze = block_starts(steps), self._blueprint.unfreeze
        self.blocks = len(starts)
        if unfreeze == "all":
            return 0
        if unfreeze > len(starts):
            raise ConfigError(
                f"hparams.unfreeze cannot be {unfreeze}: this backbone has {len(starts)} blocks.",
                f"It takes 0 to {len(starts)}, or all.",
                key="hparams.unfreeze",
            )
        return starts[-unfreeze] if unfreeze else len(steps)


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


def _scores_layer(position: int) -> str:
    return f"scores_{position}"


def _bare(tensors: Mapping[str, Tensor]) -> Any:
    """One tensor stands alone, so that a saved model takes and gives plain arrays."""
    return next(iter(tensors.values())) if len(tensors) == 1 else dict(tensors)
