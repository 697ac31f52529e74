"""Runs tpuexp as a Vertex AI trial: translates the trial's arguments, and reports its metric."""

import json
import os
import re
import time
from collections.abc import Sequence
from pathlib import Path

from tpuexp.core.errors import UserError
from tpuexp.runs.result import RunResult

_METRIC_FILE, _TRIAL_ID = "CLOUD_ML_HP_METRIC_FILE", "CLOUD_ML_TRIAL_ID"
_DEFAULT_METRIC_FILE = "/tmp/hypertune/output.metrics"
_MAX_MEASUREMENTS = 100  # as many as cloudml-hypertune keeps
# What other training programs commonly call our keys.
_NAMES = {
    "hparams.learning_rate": "lr base_learning_rate base_lr initial_learning_rate init_lr",
    "hparams.batch_size": "train_batch_size global_batch_size batch",
    "hparams.epochs": "num_epochs n_epochs train_epochs",
    "hparams.optimizer": "optimiser",
    "hparams.momentum": "",
    "hparams.weight_decay": "wd",
    "hparams.dropout": "dropout_rate drop_rate dropout_prob",
    "hparams.label_smoothing": "",
    "hparams.clip_norm": "max_grad_norm global_clipnorm",
    "hparams.warmup": "warmup_ratio warmup_fraction",
    "hparams.patience": "",
    "model.width": "hidden_size hidden_dim num_units units num_neurons first_layer_size",
    "model.depth": "num_layers n_layers num_hidden_layers",
    "model.activation": "",
    "model.heads": "num_heads",
}


def normalize_name(name: str) -> str:
    """Return one form for learning_rate, learning-rate and learningRate."""
    return re.sub(r"[-_ ]", "", name).lower()


_KEYS = {
    normalize_name(name): key
    for key, others in _NAMES.items()
    for name in (key.partition(".")[2], *others.split())
}


def key_for(name: str) -> str | None:
    """Return the dotted key for a parameter's common name, or the name if it is such a key."""
    if name.startswith(("problem.", "model.", "hparams.")):
        return name
    return _KEYS.get(normalize_name(name))


def is_trial() -> bool:
    return bool(os.environ.get(_METRIC_FILE) or os.environ.get(_TRIAL_ID))


def as_overrides(arguments: Sequence[str]) -> list[str]:
    """Set `out` to the job's folder, and turn a trial's `--name value` flags into KEY=VALUE."""
    folder = os.environ.get("AIP_MODEL_DIR")
    plain = [f"out={folder}"] if folder else []  # first, so that an out= that is given wins
    values = []
    remaining = iter(arguments)
    for argument in remaining:
        name, equals, text = argument.removeprefix("--").partition("=")
        key = key_for(name) if is_trial() and argument.startswith("--") else None
        if key is None:
            plain.append(argument)
            continue
        value = text if equals else next(remaining, "")
        if not value:
            raise UserError(f"--{name} needs a value.")
        whole = re.fullmatch(r"(-?\d+)\.0*", value)  # a discrete value comes as 128.0
        values.append(f"{key}={whole[1] if whole else value}")
    return plain + values


def report(folder: Path, result: RunResult) -> None:
    """Write a complete trial's curve, and last its best value, which is what Vertex scores.

    Nothing is written earlier: a measurement cannot be taken back if the trial then diverges.
    """
    if not is_trial() or result.status != "complete":
        return
    from tpuexp.runs.run_folder import RunFolder

    epochs = RunFolder(folder).read_history()
    points = [(epoch["step"], epoch["validation"][result.metric]) for epoch in epochs]
    points.append((points[-1][0] + 1, result.value))
    trial, now = os.environ.get(_TRIAL_ID, "0"), time.time()
    measurements = [
        {"checkpoint_path": "", "global_step": str(step), "timestamp": now, "trial": trial}
        | {result.metric: str(value)}
        for step, value in points[-_MAX_MEASUREMENTS:]
    ]
    file = Path(os.environ.get(_METRIC_FILE) or _DEFAULT_METRIC_FILE)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("".join(json.dumps(line, sort_keys=True) + "\n" for line in measurements))
    except OSError as error:
        raise UserError(f"Cannot write the trial's metric to {file}: {error.strerror}.") from error
