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
_MOST_LINES = 100  # as many as cloudml-hypertune keeps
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


def bare(name: str) -> str:
    """The same for learning_rate, learning-rate and learningRate."""
    return re.sub(r"[-_ ]", "", name).lower()


_KEYS = {
    bare(name): key
    for key, others in _NAMES.items()
    for name in (key.partition(".")[2], *others.split())
}


def key_for(name: str) -> str | None:
    """Our key for a parameter that has a common name, or is named by our key."""
    return name if name.startswith(("problem.", "model.", "hparams.")) else _KEYS.get(bare(name))


def is_trial() -> bool:
    return bool(os.environ.get(_METRIC_FILE) or os.environ.get(_TRIAL_ID))


def as_overrides(arguments: Sequence[str]) -> list[str]:
    """The arguments with the job's folder as `out`, and a trial's flags as KEY=VALUE."""
    folder = os.environ.get("AIP_MODEL_DIR")
    plain = [f"out={folder}"] if folder else []  # first, so that an out= that is given wins
    values = []
    remaining = iter(arguments)
    for argument in remaining:
        name, equals, text = argument.removeprefix("--").partition("=")
        if not (is_trial() and argument.startswith("--") and (key := key_for(name))):
            plain.append(argument)
        elif value := text if equals else next(remaining, ""):
            whole = re.fullmatch(r"(-?\d+)\.0*", value)  # a discrete value comes as 128.0
            values.append(f"{key}={whole[1] if whole else value}")
        else:
            raise UserError(f"--{name} needs a value.")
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
        for step, value in points[-_MOST_LINES:]
    ]
    file = Path(os.environ.get(_METRIC_FILE) or _DEFAULT_METRIC_FILE)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("".join(json.dumps(line, sort_keys=True) + "\n" for line in measurements))
    except OSError as error:
        raise UserError(f"Cannot write the trial's metric to {file}: {error.strerror}.") from error
