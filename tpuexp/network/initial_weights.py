"""Gives a network the weights of a saved model, and makes room in them for larger vocabularies."""

from collections.abc import Iterator
from dataclasses import replace

import keras
import numpy as np

from tpuexp.catalog.feature import Feature, Features, GeneratedFeature, InputFeature
from tpuexp.config.keys import flatten
from tpuexp.core.errors import ConfigError, some
from tpuexp.core.events import notify
from tpuexp.network.blocks import LayerCall, layer_calls, weights_in_order
from tpuexp.network.network import Network, NetworkSpec, input_layer_name, scores_layer_name
from tpuexp.network.saved import load_model
from tpuexp.runs.earlier import KEY, EarlierModel
from tpuexp.typing import Array, Tensor

# How far a new class's score starts below the others: it wins nowhere, yet is learned soon.
_NEW_CLASS_MARGIN = 3.0
_VECTORS = ("gamma", "beta", "moving_mean", "moving_variance")


def load_initial_weights(network: Network, earlier: EarlierModel) -> list[Array]:
    """Return a saved model's weights, in the order of `network.full_model.weights`."""
    spec = network.spec
    saved = weights_in_order(_load(earlier, spec))
    values = [np.asarray(weight.numpy()) for weight in saved]
    own, differences = weights_in_order(network.full_model), _differences(spec, earlier)
    before = network
    if earlier.features and _mismatch(own, values):
        # With the earlier vocabularies, the network must fit exactly.
        before = Network(replace(spec, features=_as_earlier(spec.features, earlier.features)), 0)
    if mismatch := _mismatch(weights_in_order(before.full_model), values):
        raise ConfigError(
            f"{earlier.file} does not fit this network: {some(differences, 4) or mismatch}.",
            f"{KEY} takes a run with the same model and features; experiment=RUN repeats them.",
            key=KEY,
        )
    if differences:
        notify(f"The run in {KEY} differs: {some(differences, 4)}.", warning=True)
    if before is not network:
        values = _Growth(before, network).grown(values)
    by_id = dict(zip(map(id, own), values, strict=True))
    return [by_id[id(weight)] for weight in network.full_model.weights]


def _load(earlier: EarlierModel, spec: NetworkSpec) -> keras.Model:
    model = earlier.run.experiment().model if earlier.run else spec.model
    return load_model(earlier.file, model, earlier.features or spec.features)


def _mismatch(weights: list[keras.Variable], values: list[Array]) -> str:
    for weight, value in zip(weights, values, strict=False):
        if tuple(weight.shape) != value.shape:
            return f"{weight.path} is {weight.shape} here, {value.shape} there"
    if len(weights) != len(values):
        return f"it has {len(values)} arrays of weights, not {len(weights)}"
    return ""


def _differences(spec: NetworkSpec, earlier: EarlierModel) -> list[str]:
    """Name the settings of the model and the features that the earlier run had otherwise."""
    then, now = _settings(earlier.features), _settings(spec.features)
    if earlier.run:
        model = earlier.run.experiment().model
        if model.name != spec.model.name:
            return [f"model={model.name} there, {spec.model.name} here"]
        then |= flatten(model.to_config(), "model.")
        now |= flatten(spec.model.to_config(), "model.")
    changed = (key for key in then if key in now and then[key] != now[key])
    return [f"{key}={then[key]} there, {now[key]} here" for key in changed]


def _settings(features: Features | None) -> dict[str, object]:
    """An image's size is left out, since a stage may train at another."""
    settings: dict[str, object] = {}
    for name, feature in features.all.items() if features else ():
        left_out = (*feature.fitted_keys, "loss_config", "metric_configs", "weight", "name")
        own = {key: value for key, value in feature.to_config().items() if key not in left_out}
        if isinstance(feature, InputFeature) and feature.is_picture:
            own.pop("size", None)
        settings |= flatten(own, f"problem.features.{name}.")
    return settings


def _as_earlier(features: Features, earlier: Features) -> Features:
    """Return the features with today's settings, and with what the earlier ones had fitted."""

    def refit(name: str, feature: Feature) -> Feature:
        before = earlier.all.get(name)
        keys = [key for key in feature.fitted_keys if hasattr(before, key)]
        return replace(feature, **{key: getattr(before, key) for key in keys})

    return features.mapped(refit)


class _Growth:
    """Walks two builds of a network side by side, to find where each old weight belongs.

    A larger vocabulary adds columns to the end of its feature's tensors. After a concatenation
    they lie in the middle, so the rows of the next kernel have to move.
    """

    def __init__(self, before: Network, after: Network) -> None:
        self._features = after.features
        inputs = [keras.Input(x.shape[1:], dtype=x.dtype) for x in after.full_model.inputs]
        by_name = {x.name: new for x, new in zip(after.full_model.inputs, inputs, strict=True)}
        self._inputs = {
            name: by_name[input_layer_name(position, name)]
            for position, name in enumerate(after.features.inputs)
        }
        self._calls = layer_calls(before.full_model), layer_calls(after.full_model, inputs)
        self._columns: dict[int, Array] = {}  # where the old columns of a wider tensor now are

    def grown(self, values: list[Array]) -> list[Array]:
        """Return the weights with which the new network computes what the old one did."""
        old_calls, new_calls = self._calls
        if [call.kind for call in old_calls] != [call.kind for call in new_calls]:
            raise _cannot_grow("the model builds other layers for them")
        old_weights = {id(weight): None for call in old_calls for weight in call.weights}
        by_id = dict(zip(old_weights, values, strict=True))
        grown: dict[int, Array] = {}
        for old, new in zip(old_calls, new_calls, strict=True):
            self._follow(old, new)
            for before, after in zip(old.weights, new.weights, strict=True):
                grown[id(after)] = self._grow(by_id[id(before)], after, old, new)
        return list(grown.values())

    def _columns_of(self, old: Tensor, new: Tensor) -> Array:
        return self._columns.get(id(new), np.arange(old.shape[-1]))

    def _follow(self, old: LayerCall, new: LayerCall) -> None:
        """Record where the call's old columns are, if any have moved."""
        pairs = zip(old.inputs, new.inputs, strict=True)
        wider = [(before, after) for before, after in pairs if before.shape != after.shape]
        output = new.outputs[0]
        if new.kind == "Take" and not wider and old.outputs[0].shape != output.shape:
            # `one_hot_all` repeats each column's id, and a new value adds one more repeat.
            before, after = (np.asarray(call.arguments[1]) for call in (old, new))
            moved = after.searchsorted(before) - before.searchsorted(before)
            self._columns[id(output)] = np.arange(len(before)) + moved
        if not wider:
            return
        if new.kind == "Concatenate" and new.operation.axis in (-1, len(output.shape) - 1):
            self._columns[id(output)] = np.concatenate(list(self._concatenated(old, new)))
        elif new.kind == "Dense":
            return
        elif all(after.shape[-1] == output.shape[-1] for _, after in wider):
            self._columns[id(output)] = self._columns_of(*wider[0])
        elif new.kind != "GetItem" or id(wider[0][1]) in self._columns:
            raise _cannot_grow(f"they pass through {new.operation.name}")

    def _concatenated(self, old: LayerCall, new: LayerCall) -> Iterator[Array]:
        start = 0
        for before, after in zip(old.inputs, new.inputs, strict=True):
            yield start + self._columns_of(before, after)
            start += after.shape[-1]

    def _grow(self, value: Array, weight: keras.Variable, old: LayerCall, new: LayerCall) -> Array:
        shape = tuple(weight.shape)
        if value.shape == shape:
            return value
        if weight.name == "embeddings":
            feature = self._input_of(new)
            # A new value starts as the unknown one, which is what the old model took it for.
            return _padded(value, shape, 0, value[feature.unknown_id] if feature else value.mean(0))
        if weight.name == "bias":
            base = value.mean() if self._is_softmax(new) else 0.0
            return _padded(value, shape, 0, base - _NEW_CLASS_MARGIN)
        is_kernel = weight.name == "kernel" and len(shape) == 2
        if not is_kernel and weight.name not in _VECTORS:
            raise _cannot_grow(f"they change the shape of {weight.path}")
        if len(value) != shape[0]:
            rows = np.zeros((shape[0], *value.shape[1:]), value.dtype)
            rows += 0 if is_kernel else value.mean()
            rows[self._columns_of(old.inputs[0], new.inputs[0])] = value
            value = rows
        if is_kernel:
            fill = value.mean(axis=1, keepdims=True) if self._is_softmax(new) else 0.0
            value = _padded(value, shape, 1, fill)
        return value

    def _input_of(self, call: LayerCall) -> InputFeature | None:
        """Return the input that an embedding looks up. A decoder's embedding has none."""
        if call.kind != "Embedding":
            return None
        for name, feature in self._features.inputs.items():
            if call.inputs[0] is self._inputs[name]:
                return feature
        raise _cannot_grow(f"they change the ids of {call.operation.name}")

    def _is_softmax(self, call: LayerCall) -> bool:
        """Whether the call gives the scores of an output whose classes exclude each other."""
        users = {user.operation.name for user in self._calls[1] if _uses(user, call.outputs[0])}
        return any(
            isinstance(output, GeneratedFeature) or output.class_counts()
            for position, output in enumerate(self._features.outputs.values())
            if scores_layer_name(position) in users
        )


def _uses(call: LayerCall, tensor: Tensor) -> bool:
    return any(own is tensor for own in call.inputs)


def _padded(value: Array, shape: tuple[int, ...], axis: int, fill: Array | float) -> Array:
    added = [*value.shape]
    added[axis] = shape[axis] - value.shape[axis]
    return np.concatenate([value, np.broadcast_to(fill, added).astype(value.dtype)], axis)


def _cannot_grow(reason: str) -> ConfigError:
    return ConfigError(
        f"The weights in {KEY} cannot take the new values and classes: {reason}.",
        "Leave the examples with those out, or train from the start.",
        key=KEY,
    )
