"""Has LightGBM fit one output, and returns its scores as Keras layers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Literal

import lightgbm
import numpy as np
from keras import ops

from tpuexp import Task, TrainingData, TrainingRun
from tpuexp.typing import Array, JsonObject, Tensor

from ..inputs import inputs_of_type
from .columns import columns_of
from .labels import Labelling
from .layers import Trees
from .nodes import MISSING, FittedTrees, nodes_of
from .statistics import Averaging, code_columns, fit_statistics

if TYPE_CHECKING:
    from .boosted_trees import BoostedTrees

# Below this many cells, more threads gain little, and they lose much if the cores are busy.
_CELLS_FOR_THREADS = 1_000_000
# LightGBM's splits of a category with more values overfit, where it has statistics instead.
_MOST_SPLIT_VALUES = 128
_UNVALIDATED_ROUNDS = 100


@dataclass(frozen=True)
class _Examples:
    rows: Array
    labels: Array
    """A column for each booster, with NaN where an example has no label."""
    weights: Array

    def __getitem__(self, chosen: Array | slice) -> _Examples:
        return _Examples(self.rows[chosen], self.labels[chosen], self.weights[chosen])


@dataclass(frozen=True)
class _Fit:
    """The boosters of one output."""

    boosters: Sequence[FittedTrees]
    rows: Array
    """The matrix that they were trained on."""
    extend: Callable[[Tensor], Tensor]
    """Adds the columns of any target statistics to other rows."""


class Boosting:
    """The fitting of one output."""

    def __init__(
        self, model: BoostedTrees, data: TrainingData, name: str, run: TrainingRun
    ) -> None:
        self._model, self._data, self._name = model, data, name
        self._labelling = Labelling(name, data.features)
        self._seed = run.config["seed"] % 2**31
        self._trains_on_validation = run.config["problem"]["train_on_validation"]
        self._categories = len(inputs_of_type(data.features, "category"))

    def scores(self) -> Tensor:
        """Fit the output, and return its raw scores as a function of the model's inputs."""
        training, validation = self._examples("train"), self._examples("validation")
        with Task(f"Boosting {self._name}", unit="rounds") as task:
            if self._trains_on_validation:
                fit = self._fit_to_all(training, validation, task)
            else:
                fit = self._fit(training, validation, task)
        inputs = self._data.inputs
        trees = Trees.of(nodes_of(fit.boosters, fit.rows))
        boosted = trees(fit.extend(columns_of(self._data.features, inputs)))
        return self._labelling.scores(boosted, inputs)

    def _examples(self, split: Literal["train", "validation"]) -> _Examples:
        inputs, targets = self._data.arrays(split, self._name)
        rows = ops.convert_to_numpy(columns_of(self._data.features, inputs))
        labels = self._labelling.labels(targets[self._name], inputs)
        return _Examples(rows, labels, self._data.weights(split, self._name))

    def _fit_to_all(self, both: _Examples, validation: _Examples, task: Task) -> _Fit:
        """Find the number of rounds without the validation examples, and then train with them."""
        if not self._model.early_stopping_rounds:
            return self._fit(both, None, task)
        training = both[: -len(validation.rows)]
        more = len(both.rows) / len(training.rows)
        stopped = self._fit(training, validation, task).boosters
        rounds = [min(round(b.rounds * more), self._model.num_iterations) for b in stopped]
        return self._fit(both, None, task, rounds)

    def _fit(
        self,
        training: _Examples,
        validation: _Examples | None,
        task: Task,
        rounds: Sequence[int] = (),
    ) -> _Fit:
        training = training[training.weights > 0]
        extend, rows, codes = self._with_statistics(training)
        rows = _with_nans(rows)
        splits = [_Examples(rows, training.labels, training.weights)]
        if validation and self._model.early_stopping_rounds:
            held_out = _with_nans(ops.convert_to_numpy(extend(validation.rows)))
            splits.append(_Examples(held_out, validation.labels, validation.weights))
        categories = [
            column
            for column in range(self._categories)
            if column not in codes or rows[:, column].max() <= _MOST_SPLIT_VALUES
        ]
        settings = self._settings(rows)
        boosters = []
        for column in range(training.labels.shape[1]):
            fixed = {"num_iterations": rounds[column], "early_stopping_rounds": 0} if rounds else {}
            boosters.append(_boost(settings | fixed, splits, column, categories, task))
        return _Fit(boosters, rows, extend)

    def _with_statistics(
        self, training: _Examples
    ) -> tuple[Callable[[Tensor], Tensor], Array, Sequence[int]]:
        """Return what adds target statistics, the rows with them, and the columns that have any."""
        model, rows = self._model, training.rows
        if model.target_statistics:
            labels = self._labelling.to_average(training.labels, training.weights)
            numbers = len(inputs_of_type(self._data.features, "number"))
            if codes := code_columns(rows, labels, self._categories, numbers):
                order = np.random.default_rng(self._seed).permutation(len(rows))
                averaging = Averaging(labels, training.weights, order, model.cat_smooth)
                return *fit_statistics(rows, codes, averaging, model.target_pairs), codes
        return lambda others: others, rows, ()

    def _settings(self, rows: Array) -> JsonObject:
        own = asdict(self._model)
        del own["target_statistics"], own["target_pairs"]
        return {
            **own,
            **self._labelling.objective,
            "max_depth": self._model.max_depth or -1,
            "bagging_freq": 1,
            "seed": self._seed,
            "num_threads": 1 if rows.size < _CELLS_FOR_THREADS else 0,  # 0 is OMP_NUM_THREADS
            "deterministic": True,
            "force_col_wise": True,  # otherwise a timing chooses, and runs would differ
            "verbosity": -1,
        }


def _with_nans(rows: Array) -> Array:
    return np.where(rows < np.float32(MISSING), rows, np.float32(np.nan))


def _boost(
    settings: JsonObject,
    splits: Sequence[_Examples],
    column: int,
    categories: list[int],
    task: Task,
) -> FittedTrees:
    """Fit one column of labels to the first split. Any second one decides when to stop."""
    settings = dict(settings)
    datasets: list[lightgbm.Dataset] = []
    for split in splits:
        labels = split.labels[:, column]
        known = np.flatnonzero(~np.isnan(labels) & (split.weights > 0))
        if not datasets and not len(known):  # as a vector's item that is always missing
            labels, known = np.zeros(len(labels)), np.arange(len(labels))
        if not datasets and len(known) * settings["bagging_fraction"] < 1:
            settings["bagging_freq"] = 0
        if len(known):
            reference = datasets[0] if datasets else None
            rows = split.rows if len(known) == len(labels) else split.rows[known]
            datasets.append(
                lightgbm.Dataset(
                    rows,
                    labels[known],
                    reference,
                    split.weights[known],
                    categorical_feature=categories,
                )
            )
    if len(datasets) == 1 and settings["early_stopping_rounds"]:
        settings["early_stopping_rounds"] = 0
        settings["num_iterations"] = min(settings["num_iterations"], _UNVALIDATED_ROUNDS)

    def report(state: lightgbm.callback.CallbackEnv) -> None:
        for result in state.evaluation_result_list or ():
            task.detail = f"validation {result[1]} {result[2]:.4f}"
        task.advance(1)

    booster = lightgbm.train(
        settings,
        datasets[0],
        valid_sets=datasets[1:],
        keep_training_booster=True,
        callbacks=[report],
    )
    return FittedTrees(booster.model_to_string(), booster.num_model_per_iteration())
