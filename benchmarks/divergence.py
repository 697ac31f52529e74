"""How well the default sampler keeps away from learning rates that diverge.

    python benchmarks/divergence.py

The objective is a formula: the log of the rate lies in [-5, 1], is best at -2, and diverges above
-1. The peer is Optuna's TPE, told NaN for a diverged trial.
"""

import math
import tempfile
import warnings
from contextlib import closing
from pathlib import Path

import optuna

from tpuexp.config.hydra_app import create_hydra
from tpuexp.config.overrides import Overrides
from tpuexp.runs.result import TrialRecord
from tpuexp.search.goals import Goals
from tpuexp.search.plan import plan_studies
from tpuexp.search.storage import SqliteStorage
from tpuexp.search.study import Study

RATE = "hparams.learning_rate"
TRIALS, COUNTED_FROM, SEEDS = 50, 20, 5


def loss_at(rate: float) -> float:
    return math.nan if math.log10(rate) > -1 else (math.log10(rate) + 2) ** 2


def ours(seed: int) -> list[float]:
    space = f"{RATE}=tag(log, interval(1e-5, 10))"
    overrides = Overrides.parse(
        [space, f"seed={seed}", f"search.trials={TRIALS}", "search.metric=loss"]
    )
    (plan,) = plan_studies(create_hydra().config_loader, overrides)
    goals = Goals.of(plan.search, plan.experiment, plan.experiment.problem.open())
    losses = []
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(SqliteStorage(Path(folder, "study.db"), Path(folder))) as storage,
    ):
        study = Study(storage, "tpuexp", plan, goals)
        while claim := study.claim(may_start=True):
            losses.append(loss := loss_at(claim.params[RATE]))
            state, measures = ("diverged", {}) if math.isnan(loss) else ("complete", {"loss": loss})
            with study.locked():
                study.finish(claim, TrialRecord(claim.number, state, claim.params, measures))
    return losses


def told_nan(seed: int) -> list[float]:
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed))
    with warnings.catch_warnings(action="ignore"):
        study.optimize(lambda trial: loss_at(trial.suggest_float(RATE, 1e-5, 10, log=True)), TRIALS)
    return [loss_at(trial.params[RATE]) for trial in study.trials]


if __name__ == "__main__":
    for name, search in (("tpuexp", ours), ("Optuna told NaN", told_nan)):
        later = [loss for seed in range(SEEDS) for loss in search(seed)[COUNTED_FROM:]]
        diverged = sum(map(math.isnan, later))
        print(f"{name}: {diverged} of {len(later)} diverged ({diverged / len(later):.0%})")
