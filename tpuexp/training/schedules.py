"""Learning rates by step. They are worked out on the host, so a new schedule needs no new trace."""

import numpy as np
from numpy.typing import NDArray

from tpuexp.config.hparams import HParams


def learning_rates(
    hparams: HParams, steps_per_epoch: int, first_step: int, steps: int
) -> NDArray[np.float64]:
    total = hparams.epochs * steps_per_epoch
    warmup = round(hparams.warmup * total)
    step = np.arange(first_step, first_step + steps)
    since_warmup = np.maximum(step - warmup, 0)
    if hparams.schedule == "cosine":
        factor = (1 + np.cos(np.pi * since_warmup / max(total - warmup, 1))) / 2
    elif hparams.schedule == "ramp_decay":
        factor = hparams.decay ** (since_warmup / steps_per_epoch)
    else:
        factor = np.ones(steps)
    ratio = hparams.batch_size / (hparams.reference_batch_size or hparams.batch_size)
    peak = hparams.learning_rate * ratio ** (1 if hparams.batch_scaling == "linear" else 0.5)
    return float(peak) * np.where(step < warmup, (step + 1) / (warmup + 1), factor)
