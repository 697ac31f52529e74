"""A real study, whose trials are scored by a formula and not by training."""

import math
from contextlib import closing, contextmanager
from pathlib import Path

from optuna.storages import RDBStorage

from tpuexp.runs.result import TrialRecord
from tpuexp.search.goals import Goals
from tpuexp.search.storage import SqliteStorage, Storage
from tpuexp.search.study import Study

from commands import planned


class InMemory(Storage):
    """Faster than a file, for a study that is opened only once."""

    def __init__(self):
        self.optuna = RDBStorage("sqlite://")

    def acquire(self, lock, *, wait):
        return True


@contextmanager
def opened(*arguments, folder=None):
    """The study is in SQLite if it has a `folder`."""
    (plan,) = planned(*arguments)
    goals = Goals.of(plan.search, plan.experiment, plan.experiment.problem.open())
    storage = InMemory()
    if folder:
        Path(folder).mkdir(exist_ok=True)
        storage = SqliteStorage(Path(folder, "study.db"), Path(folder, "locks"))
    with closing(storage):
        yield Study(storage, "tpuexp", plan, goals)


def spend(study, objective=None, limit=math.inf):
    """Finish trials until none is left. `objective` gives measures, or None for divergence."""
    while limit > 0 and (claim := study.claim(may_start=True)):
        measures = objective(claim.params) if objective else {"accuracy": 0.5, "loss": 1.0}
        state = "complete" if measures else "diverged"
        with study.locked():
            study.finish(claim, TrialRecord(claim.number, state, claim.params, measures or {}))
        limit -= 1
    return study.records()


def cliff(params):
    """Best at a rate of 0.01, and diverging above 0.1."""
    exponent = math.log10(params["hparams.learning_rate"])
    loss = (exponent + 2) ** 2
    return None if exponent > -1 else {"accuracy": 1 / (1 + loss), "loss": loss}
