"""Has LightGBM fit one output, and returns its scores as Keras layers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import lightgbm
import numpy as np
from keras import ops

from tpuexp import Task, TrainingData, TrainingRun
from tpuexp.typing import Array, JsonObject, Tensor

from ..inputs import inputs_of_type
from .columns import columns_of
from .labels import Labels, as_scores, labels_of
from .layers import Trees
from .nodes import MISSING, FittedTrees, nodes_of

if TYPE_CHECKING:
    from .boosted_trees import BoostedTrees

# Below this many cells, more threads gain little, and they lose much if the cores are busy.
_CELLS_FOR_THREADS = 1_000_000


@dataclass(frozen=True)
class _Examples:
    """The training examples, followed by the validation examples."""

    rows: Array
    weights: Array
    categories: int
    """How many of the first columns hold ids."""
    training: int
    """How many of the examples are for training."""


def fit_output(model: BoostedTrees, data: TrainingData, name: str, run: TrainingRun) -> Tensor:
    features, output = data.features, data.features.outputs[name]
    refits = run.config["problem"]["train_on_validation"]
    splits = ("train",) if refits else ("train", "validation")
    arrays = [data.arrays(split, name) for split in splits]
    rows = np.concatenate([ops.convert_to_numpy(columns_of(features, x)) for x, _ in arrays])
    rows[rows >= np.float32(MISSING)] = np.nan
    targets = np.concatenate([labels[name] for _, labels in arrays])
    weights = np.concatenate([data.weights(split, name) for split in splits])
    training = len(rows) - len(data.weights("validation", name))
    examples = _Examples(rows, weights, len(inputs_of_type(features, "category")), training)
    settings = model.lightgbm_settings() | {
        "seed": run.config["seed"] % 2**31,
        "num_threads": 1 if rows.size < _CELLS_FOR_THREADS else 0,  # 0 follows OMP_NUM_THREADS
        "deterministic": True,
        "force_col_wise": True,
        "verbosity": -1,
    }
    with Task(f"Boosting {name}", unit="rounds") as task:
        boosters = [
            _fit(settings | labels.objective, examples, labels, task, refits=refits)
            for labels in labels_of(output, targets)
        ]
    trees = Trees.of(nodes_of(boosters, rows if refits else rows[:training]))
    return as_scores(output, trees(columns_of(features, data.inputs)))


def _fit(
    settings: JsonObject, examples: _Examples, labels: Labels, task: Task, *, refits: bool
) -> FittedTrees:
    def dataset(chosen: Array, reference: lightgbm.Dataset | None = None) -> lightgbm.Dataset:
        return lightgbm.Dataset(
            examples.rows[chosen],
            labels.values[chosen],
            reference,
            examples.weights[chosen],
            categorical_feature=list(range(examples.categories)),
        )

    def train(settings: JsonObject, *datasets: lightgbm.Dataset) -> lightgbm.Booster:
        return lightgbm.train(
            settings,
            datasets[0],
            valid_sets=list(datasets[1:]),
            keep_training_booster=True,
            callbacks=[lambda _: task.advance(1)],
        )

    known = np.flatnonzero(~np.isnan(labels.values))
    training, validation = known[known < examples.training], known[known >= examples.training]
    fitted = dataset(training)
    booster = train(settings, fitted, dataset(validation, fitted))
    if refits:
        rounds = round(
            (booster.best_iteration or booster.current_iteration()) * len(known) / len(training)
        )
        booster = train(
            settings | {"num_iterations": rounds, "early_stopping_rounds": 0}, dataset(known)
        )
    return FittedTrees(booster.model_to_string(), booster.num_model_per_iteration())
