"""What all hosts must have in common, or they would train something wrong together."""

import json
from importlib import metadata
from typing import Any

from tpuexp.config.experiment import Experiment
from tpuexp.core.errors import UserError
from tpuexp.runs.identity import content_digests, identity

_TRAINER_KEYS = ("devices", "precision", "accumulate")
_PACKAGES = ("tpuexp", "jax", "keras", "tensorflow")


def description(experiment: Experiment, data_digest: str) -> dict[str, Any]:
    values = identity(experiment, content_digests(experiment, data_digest))
    values |= {f"trainer.{key}": getattr(experiment.trainer, key) for key in _TRAINER_KEYS}
    for name in _PACKAGES:
        values[name] = next((found.version for found in metadata.distributions(name=name)), None)
    return dict(json.loads(json.dumps(values)))  # as it will arrive


def check_same(first: dict[str, Any], own: dict[str, Any], host: int) -> None:
    differences = [
        f"  {key}: {first.get(key)} on host 0, {own.get(key)} on host {host}"
        for key in first | own
        if first.get(key) != own.get(key)
    ]
    if differences:
        raise UserError(
            "The hosts differ:",
            *differences[:6],
            "Run the same command on each, with the same files and versions.",
        )
