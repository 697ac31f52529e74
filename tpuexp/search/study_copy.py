"""A copy of a study in memory, where Optuna draws and prunes many times faster than in a database.

It holds only while one process has all the running trials. What it learns is stored in bulk.
"""

import time

import optuna
import sqlalchemy
from optuna.storages import InMemoryStorage, RDBStorage
from optuna.storages._rdb.models import TrialIntermediateValueModel as StoredScore
from optuna.storages._rdb.models import TrialModel as StoredTrial
from optuna.trial import TrialState

_SECONDS_BETWEEN_WRITES = 1.0


class StudyCopy:
    def __init__(self, original: optuna.Study, database: RDBStorage) -> None:
        self._database = database
        self._study_id = database.get_study_id_from_name(original.study_name)
        self.storage = InMemoryStorage()
        self.study = optuna.create_study(
            storage=self.storage,
            study_name=original.study_name,
            directions=original.directions,
            pruner=original.pruner,
        )
        self.study.add_trials(original.get_trials(deepcopy=False))
        self._scores: list[tuple[int, int, float]] = []
        self._next_write = 0.0

    @property
    def has_scores_due(self) -> bool:
        return time.monotonic() >= self._next_write

    def store_last_trial(self) -> None:
        self._database.create_new_trial(self._study_id, self.study.get_trials(deepcopy=False)[-1])

    def add_score(self, number: int, epoch: int, value: float) -> None:
        if epoch not in self.study.get_trials(deepcopy=False)[number].intermediate_values:
            self._scores.append((number, epoch, value))

    def synchronize(self) -> bool:
        """Store the new scores. Return whether the database has just the same trials as this."""
        columns = StoredTrial.number, StoredTrial.trial_id, StoredTrial.state
        own = self.study.get_trials(deepcopy=False)
        first = next((t.number for t in own if t.state == TrialState.RUNNING), len(own))
        is_recent = StoredTrial.study_id == self._study_id, StoredTrial.number >= first
        with self._database.engine.begin() as connection:
            stored = connection.execute(sqlalchemy.select(*columns).where(*is_recent)).all()
            ids = {number: key for number, key, state in stored if state == TrialState.RUNNING}
            if rows := [_row(ids[n], *score) for n, *score in self._scores if n in ids]:
                connection.execute(sqlalchemy.insert(StoredScore), rows)
                self._next_write = time.monotonic() + _SECONDS_BETWEEN_WRITES
        self._scores.clear()
        states = {number: state for number, _, state in stored}
        return states == {trial.number: trial.state for trial in own[first:]}


def _row(trial_id: int, step: float, score: float) -> dict[str, object]:
    """Optuna's own method for a score takes three queries and a commit."""
    value, kind = StoredScore.intermediate_value_to_stored_repr(score)
    own = {"intermediate_value": value, "intermediate_value_type": kind}
    return {"trial_id": trial_id, "step": step, **own}
