"""The hyperparameters of each step. The host computes them, so a new schedule needs no trace."""

import numpy as np
from numpy.typing import NDArray

from tpuexp.catalog.optimizer import StepHParams
from tpuexp.config.hparams import HParams


def step_hparams(
    hparams: HParams, steps_per_epoch: int, first_step: int, steps: int
) -> NDArray[np.float32]:
    """Return one row of `StepHParams` for each step."""
    numbers = first_step + 1 + np.arange(steps)
    span = max(hparams.weight_averaging * hparams.total_epochs * steps_per_epoch, 1)
    columns = StepHParams(
        learning_rate=learning_rates(hparams, steps_per_epoch, first_step, steps),
        momentum=hparams.momentum,
        weight_decay=hparams.weight_decay,
        clip_norm=hparams.clip_norm or 0.0,
        step=numbers,
        label_smoothing=hparams.label_smoothing,
        # It begins as the plain mean of the steps, so the initial weights have no part in it.
        averaging_rate=1 / np.minimum(numbers, span),
        backbone_share=min((hparams.max_backbone_rate or np.inf) / hparams.learning_rate, 1.0),
        layer_decay=hparams.layer_decay,
    )
    with np.errstate(over="ignore"):  # an absurd rate becomes infinite, and the run diverges
        return np.column_stack(np.broadcast_arrays(*columns)).astype(np.float32)


def learning_rates(
    hparams: HParams, steps_per_epoch: int, first_step: int, steps: int
) -> NDArray[np.float64]:
    total = hparams.total_epochs * steps_per_epoch
    warmup = round(hparams.warmup * total)
    step = np.arange(first_step, first_step + steps)
    since_warmup = np.maximum(step - warmup, 0)
    if hparams.schedule == "cosine":
        factor = (1 + np.cos(np.pi * since_warmup / max(total - warmup, 1))) / 2
    elif hparams.schedule == "cycles":  # four, each twice as long as the one before
        progress = (since_warmup + 0.5) / max(total - warmup, 1)
        factor = (1 - np.cos(2 * np.pi * np.log2(1 + 15 * progress))) / 2
    elif hparams.schedule == "ramp_decay":
        factor = hparams.decay ** (since_warmup / steps_per_epoch)
    else:
        factor = np.ones(steps)
    ratio = hparams.examples_per_step / (hparams.reference_batch_size or hparams.examples_per_step)
    peak = hparams.learning_rate * ratio ** (1 if hparams.batch_scaling == "linear" else 0.5)
    return float(peak) * np.where(step < warmup, (step + 1) / (warmup + 1), factor)
