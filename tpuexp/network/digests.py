"""Hashes what a Keras model computes, for the keys of caches."""

import hashlib
import json
from collections.abc import Mapping

import keras
import numpy as np

from tpuexp.network.blocks import sorted_nodes

_DIFFER_BETWEEN_BUILDS = ("name", "trainable", "shared_object_id", "seed")


def network_digest(model: keras.Model) -> str:
    """Hash a model's operations, their wiring, settings and precision, and its weights."""
    digest = hashlib.sha256()

    def add(*parts: object) -> None:
        digest.update(json.dumps(parts, sort_keys=True, default=describe_value).encode())

    labels = {id(tensor): f"input {number}" for number, tensor in enumerate(model.inputs)}
    add([(tensor.shape, tensor.dtype) for tensor in model.inputs])
    for number, node in enumerate(sorted_nodes(model)):
        operation, kind = node.operation, type(node.operation)
        add(kind.__module__, kind.__qualname__, _stable_config(operation.get_config()))
        add(node.arguments.fill_in(labels))
        if isinstance(operation, keras.Layer):
            add(operation.dtype_policy.name, [weight.numpy() for weight in operation.weights])
        labels |= {id(tensor): f"output {n} of {number}" for n, tensor in enumerate(node.outputs)}
    add([labels[id(tensor)] for tensor in model.outputs])
    return digest.hexdigest()


def operation_digest(operation: keras.Operation) -> str:
    """Hash one operation's kind, settings and weights."""
    weights = [weight.numpy() for weight in getattr(operation, "weights", [])]
    parts = type(operation).__module__, _stable_config(operation.get_config()), weights
    return hashlib.sha256(json.dumps(parts, default=describe_value).encode()).hexdigest()


def describe_value(value: object) -> object:
    """Stand in for what JSON cannot hold. As text, an array would be rounded and abridged."""
    if not hasattr(value, "__array__"):
        return str(value)
    array = np.asarray(value)
    return array.shape, str(array.dtype), hashlib.sha256(array.tobytes()).hexdigest()


def _stable_config(config: Mapping[str, object]) -> dict[str, object]:
    """Return a layer's config without the keys that differ between two builds of that layer."""
    kept = {key: value for key, value in config.items() if key not in _DIFFER_BETWEEN_BUILDS}
    for key, value in kept.items():
        # Only an inner layer or initializer has such keys. In a precision, the name is the setting.
        if key != "dtype" and isinstance(value, dict) and isinstance(value.get("config"), dict):
            kept[key] = _stable_config({**value, "config": _stable_config(value["config"])})
    return kept
