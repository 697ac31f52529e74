"""Tells whether two networks compute the same."""

import hashlib
import json
from typing import Any

from tpuexp.network.blocks import nodes_of


def network_digest(model: Any) -> str:
    """Of what a model computes: its operations, their wiring, settings, precision and weights."""
    digest = hashlib.sha256()
    numbers = {id(tensor): number for number, tensor in enumerate(model.inputs)}
    for node in nodes_of(model):
        operation = node.operation
        arguments = node.arguments.fill_in({key: f"tensor {n}" for key, n in numbers.items()})
        settings = [type(operation).__name__, _meaningful(operation.get_config()), arguments]
        digest.update(json.dumps(settings, sort_keys=True, default=str).encode())
        for weight in getattr(operation, "weights", []):
            digest.update(weight.numpy().tobytes())
        numbers.update({id(tensor): len(numbers) for tensor in node.outputs})
    return digest.hexdigest()


def _meaningful(config: Any) -> Any:
    """A layer's config without what differs between two builds of the same layer."""
    if not isinstance(config, dict):
        return config
    incidental = ("name", "trainable", "shared_object_id", "seed")
    kept = {key: value for key, value in config.items() if key not in incidental}
    return {key: value if key == "dtype" else _meaningful(value) for key, value in kept.items()}
