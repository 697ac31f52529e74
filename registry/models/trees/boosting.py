"""Has LightGBM fit one output, and returns its scores as Keras layers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Literal

import lightgbm
import numpy as np
from keras import ops

from tpuexp import Task, TrainingData, TrainingRun, UserError, notify
from tpuexp.typing import Array, JsonObject, Tensor

from ...features.sequence.forecast import ForecastOutput
from ...features.vocabulary import describe_values
from ..inputs import inputs_of_type
from .labels import Labelling
from .layers import Trees
from .nodes import MISSING, FittedTrees, nodes_of
from .statistics import Averaging, TargetStatistics, code_columns, fit_statistics
from .steps import StepLabelling

if TYPE_CHECKING:
    from .boosted_trees import BoostedTrees

# Below this many cells, more threads gain little, and they lose much if the cores are busy.
_CELLS_FOR_THREADS = 1_000_000
# LightGBM's splits of a category with more values overfit, where it has statistics instead.
_MOST_SPLIT_VALUES = 128


@dataclass(frozen=True)
class _Examples:
    rows: Array
    labels: Array
    """A column for each booster, with NaN where an example has no label."""
    weights: Array

    def __getitem__(self, chosen: Array | slice) -> _Examples:
        return _Examples(self.rows[chosen], self.labels[chosen], self.weights[chosen])

    def with_nans(self) -> _Examples:
        return replace(self, rows=np.where(self.rows < np.float32(MISSING), self.rows, np.nan))

    def dataset(self, column: int, categories: list[int]) -> lightgbm.Dataset:
        """Return the examples that have this column's label."""
        is_known = ~np.isnan(self.labels[:, column])
        if not is_known.any():  # as for an item of a vector that is always missing
            return replace(self, labels=np.zeros_like(self.labels)).dataset(column, categories)
        known = self if is_known.all() else self[is_known]
        labels = known.labels[:, column].copy()  # LightGBM warns of a view
        return lightgbm.Dataset(
            known.rows,
            labels,
            weight=known.weights,
            categorical_feature=categories,
        )


@dataclass(frozen=True)
class _Fit:
    """The boosters of one output."""

    boosters: Sequence[FittedTrees]
    loss: float
    """The sum of their losses on the validation examples."""
    rows: Array
    """The matrix that they were trained on."""
    statistics: TargetStatistics | None


class Boosting:
    """The fitting of one output."""

    def __init__(
        self, model: BoostedTrees, data: TrainingData, name: str, run: TrainingRun
    ) -> None:
        self._model, self._data, self._name = model, data, name
        is_forecast = isinstance(data.features.outputs[name], ForecastOutput)
        self._labelling = (StepLabelling if is_forecast else Labelling)(name, data.features)
        self._seed = run.config["seed"] % 2**31
        self._trains_on_validation = run.config["problem"]["train_on_validation"]
        self._categories = len(inputs_of_type(data.features, "category"))
        self._task = Task(f"Boosting {name}", unit="rounds")

    def scores(self) -> Tensor:
        """Fit the output, and return its raw scores as a function of the model's inputs."""
        given, validation = self._examples("train"), self._examples("validation")
        training = given[: -len(validation.rows)] if self._trains_on_validation else given
        with self._task:
            fits = (self._fit(training, validation, codes) for codes in self._choices(training))
            fit = min(fits, key=lambda fit: fit.loss)
            if self._trains_on_validation:
                fit = self._fit_again(fit, given, len(given.rows) / len(training.rows))
        self._report(fit)
        rows = self._labelling.rows(self._data.inputs)
        trees = Trees.of(nodes_of(fit.boosters, fit.rows))
        boosted = trees(fit.statistics(rows) if fit.statistics else rows)
        return self._labelling.scores(boosted, self._data.inputs)

    def _examples(self, split: Literal["train", "validation"]) -> _Examples:
        inputs, targets = self._data.arrays(split, self._name)
        weights = self._data.weights(split, self._name)
        examples = _Examples(*self._labelling.examples(inputs, targets[self._name], weights))
        if not examples.weights.any():
            raise UserError(f"Every example of {self._name} in the {split} split has the weight 0.")
        return examples[examples.weights > 0]

    def _choices(self, training: _Examples) -> list[list[int]]:
        """Return the lists of columns to try target statistics of."""
        # Several rows of a forecast have the same label, which their statistics would give away.
        if not (self._model.target_statistics and self._labelling.has_example_per_row):
            return [[]]
        labels = self._labelling.to_average(training.labels, training.weights)
        numbers = len(inputs_of_type(self._data.features, "number"))
        codes = code_columns(training.rows, labels, self._categories, numbers)
        return [[], codes] if codes and self._model.target_statistics == "auto" else [codes]

    def _fit_again(self, stopped: _Fit, examples: _Examples, growth: float) -> _Fit:
        """Fit more examples, for as many more rounds, since none is left to stop on."""
        rounds = [round(booster.rounds * growth) for booster in stopped.boosters]
        codes = stopped.statistics.columns.tolist() if stopped.statistics else []
        return self._fit(examples, None, codes, rounds)

    def _fit(
        self,
        training: _Examples,
        validation: _Examples | None,
        codes: Sequence[int],
        rounds: Sequence[int] = (),
    ) -> _Fit:
        model, statistics = self._model, None
        if codes:
            labels = self._labelling.to_average(training.labels, training.weights)
            order = np.random.default_rng(self._seed).permutation(len(labels))
            averaging = Averaging(labels, training.weights, order, model.cat_smooth)
            statistics, rows = fit_statistics(training.rows, codes, averaging, model.target_pairs)
            training = replace(training, rows=rows)
        if statistics and validation:
            validation = replace(validation, rows=ops.convert_to_numpy(statistics(validation.rows)))
        splits = [split.with_nans() for split in (training, validation) if split]
        categories = [
            column
            for column in range(self._categories)
            if column not in codes or training.rows[:, column].max() <= _MOST_SPLIT_VALUES
        ]
        results = []
        for column in range(training.labels.shape[1]):
            settings = self._settings(training.rows.size, column)
            if rounds:
                settings["num_iterations"] = min(rounds[column], model.num_iterations)
                settings["early_stopping_rounds"] = 0
            datasets = [split.dataset(column, categories) for split in splits]
            results.append(self._boost(settings, *datasets))
        boosters, losses = zip(*results, strict=True)
        return _Fit(boosters, sum(losses), splits[0].rows, statistics)

    def _settings(self, cells: int, column: int) -> JsonObject:
        own, objective = asdict(self._model), self._labelling.objective(column)
        del own["target_statistics"], own["target_pairs"]
        # Each round grows a tree for every class, so many classes take fewer and larger steps.
        usual_rate = np.clip(0.05 * math.sqrt(objective.get("num_class", 1) / 3), 0.05, 0.2)
        return {
            **own,
            **objective,
            "learning_rate": self._model.learning_rate or float(usual_rate),
            "max_depth": self._model.max_depth or -1,
            "bagging_freq": 1,
            "seed": self._seed,
            "num_threads": 1 if cells < _CELLS_FOR_THREADS else 0,  # 0 follows OMP_NUM_THREADS
            "deterministic": True,
            "force_col_wise": True,  # otherwise a timing chooses, and runs would differ
            "verbosity": -1,
        }

    def _boost(
        self, settings: JsonObject, training: lightgbm.Dataset, *validation: lightgbm.Dataset
    ) -> tuple[FittedTrees, float]:
        """Return the trees, and their loss on any validation examples."""

        def show_progress(state: lightgbm.callback.CallbackEnv) -> None:
            for result in state.evaluation_result_list or ():
                self._task.detail = f"validation {result[1]} {result[2]:.4f}"
            self._task.advance(1)

        if np.size(np.asarray(training.get_label())) * settings["bagging_fraction"] < 1:
            settings = settings | {"bagging_freq": 0}  # LightGBM fails on a sample of no rows
        booster = lightgbm.train(
            settings,
            training,
            valid_sets=list(validation),
            keep_training_booster=True,
            callbacks=[show_progress],
        )
        loss = sum(loss for losses in booster.best_score.values() for loss in losses.values())
        return FittedTrees(booster.model_to_string(), booster.num_model_per_iteration()), loss

    def _report(self, fit: _Fit) -> None:
        features, model = self._data.features, self._model
        rounds = max(booster.rounds for booster in fit.boosters)
        text = f"The trees for {self._name} took {rounds:,} round{'s' * (rounds > 1)}"
        if model.early_stopping_rounds and rounds == model.num_iterations:
            text += ", which is all that model.num_iterations allows"
        if fit.statistics:
            names = inputs_of_type(features, "category") + inputs_of_type(features, "number")
            codes = describe_values([names[column] for column in fit.statistics.columns], "column")
            text += f", with target statistics of {codes}"
        notify(f"{text}.")
