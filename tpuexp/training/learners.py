"""What a run needs from a learner, and the adapter for models that fit themselves."""

import math
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Literal, Protocol

import keras
import numpy as np

from tpuexp.catalog.callback import Callback, TrainingRun
from tpuexp.catalog.learner import Learner
from tpuexp.config.experiment import Experiment
from tpuexp.config.hparams import HParams
from tpuexp.core.context import timed
from tpuexp.core.errors import ConfigError, UserError, some
from tpuexp.core.events import Task, notify
from tpuexp.data.batches import EvaluationBatches
from tpuexp.data.shards import Prepared, Split, values_per_example
from tpuexp.data.stacks import unstacked
from tpuexp.evaluation.scoring import compute_metrics, drop_padding
from tpuexp.network.network import NetworkSpec, fitted_model
from tpuexp.network.saved import load_model
from tpuexp.runs.result import RunResult
from tpuexp.training.loop import Stopped
from tpuexp.training.predictors import KerasPredictor, Predictor, scoring_batch_size
from tpuexp.training.session import Session
from tpuexp.typing import Array, Batch, Tensor

SplitName = Literal["train", "validation"]

_VALUES_READ_AT_ONCE = 250_000


class RunLearner(Protocol):
    """Fits one run's model. It knows nothing of `result.json` or the report."""

    def fit(self, data: Prepared, run: TrainingRun) -> Predictor: ...

    def add_progress(self, result: RunResult) -> RunResult:
        """Add the validation metrics and whatever else it has reached, even if `fit` raised."""


def validate(predictor: Predictor, data: Prepared, metric: str) -> dict[str, float]:
    metrics = evaluate(predictor, data, "validation")
    if metric not in metrics and math.isfinite(metrics["loss"]):
        raise UserError(
            f"{metric} is undefined on the validation split, whose labels are all alike.",
            "Raise problem.validation_fraction, or choose another problem.metric.",
        )
    return metrics


def evaluate(predictor: Predictor, data: Prepared, split: str) -> dict[str, float]:
    batches = (drop_padding(*scored) for scored in predictor.score(data.splits[split]))
    return compute_metrics(batches, data.splits[split])


class EntryLearner:
    """Runs a `tpuexp.Learner` from the registry, and makes a predictor of its scores."""

    def __init__(
        self, session: Session, experiment: Experiment, callbacks: Sequence[Callback]
    ) -> None:
        self._session, self._experiment, self._callbacks = session, experiment, callbacks
        self._metrics: dict[str, float] = {}
        self._parameters: int | None = None

    def fit(self, data: Prepared, run: TrainingRun) -> Predictor:
        learner, hardware = self._experiment.model, self._session.hardware
        assert isinstance(learner, Learner)
        self._check_trainer()
        for callback in self._callbacks:
            callback.on_start(run)

        def fit_scores(inputs: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
            training_data = _TrainingData(data, inputs, self._experiment)
            scores = learner.fit(training_data, run)
            self._warn_of_hparams(used=["class_weights"] if training_data.has_given_weights else [])
            if data.features.sample_weight and not training_data.has_given_weights:
                text = f"Model {learner.name} ignores problem.sample_weight, which weighs"
                notify(f"{text} only its metrics.", warning=True)
            return scores

        with Task(f"Fitting {learner.name}"), timed("computing"):
            spec = NetworkSpec(learner, data.features, unfreeze="all", train_batch_norm=False)
            model = fitted_model(spec, self._experiment.seed, fit_scores)
        # Loading puts the weights on the devices, and makes the scores those of the saved file.
        with tempfile.TemporaryDirectory() as folder:
            model.save(Path(folder, "model.keras"))
            with hardware.scope():
                model = load_model(Path(folder, "model.keras"), learner, data.features)
        self._parameters = int(model.count_params())
        batch_size = scoring_batch_size(data.splits["validation"], hardware)
        predictor = KerasPredictor(model, data.features, hardware, batch_size)
        with timed("evaluating"):
            metrics = validate(predictor, data, run.metric)
        if not math.isfinite(metrics["loss"]):
            raise Stopped("diverged", f"the validation loss is {metrics['loss']}")
        self._metrics = metrics
        return predictor

    def add_progress(self, result: RunResult) -> RunResult:
        result = replace(result, parameters=self._parameters)
        if result.status != "complete":
            return result
        metrics = {"validation": self._metrics}
        return replace(result, value=self._metrics[result.metric], metrics=metrics)

    def _check_trainer(self) -> None:
        name = self._experiment.model.name
        if self._session.hosts.count > 1 or self._experiment.trainer.role() != "alone":
            raise ConfigError(f"Model {name} is fitted on one machine only.", key="trainer")

    def _warn_of_hparams(self, used: Sequence[str]) -> None:
        name, defaults = self._experiment.model.name, asdict(HParams())
        hparams = {k: v for k, v in asdict(self._experiment.hparams).items() if k not in used}
        if changed := [f"hparams.{key}" for key in hparams if hparams[key] != defaults[key]]:
            notify(f"Model {name} fits itself, so tpuexp ignores {some(changed)}.", warning=True)


class _TrainingData:
    """The implementation of `tpuexp.TrainingData`. It reads each split once."""

    def __init__(
        self, data: Prepared, inputs: Mapping[str, Tensor], experiment: Experiment
    ) -> None:
        self.features, self.inputs = data.features, inputs
        self._data, self._experiment = data, experiment
        self._splits: dict[str, Batch] = {}
        self._row_weights: dict[str, Array | None] = {}
        self.has_given_weights = False

    def arrays(
        self, split: SplitName, output: str | None = None
    ) -> tuple[dict[str, Array], dict[str, Array]]:
        examples, rows = self._labelled(split, output)
        inputs = {key: values[rows] for key, values in examples["inputs"].items()}
        by_name = unstacked(inputs, self.features.inputs, lambda stack: stack.swapaxes(0, 1))
        targets = {name: values[rows] for name, values in examples["targets"].items()}
        return {name: by_name[name] for name in self.features.inputs}, targets

    def weights(self, split: SplitName, output: str) -> Array:
        self.has_given_weights = True
        examples, rows = self._labelled(split, output)
        weights = np.ones(len(rows), np.float32)
        if (given := self._row_weights.get(split)) is not None:
            weights *= given[rows] / given.mean()
        if by_class := self.features.outputs[output].class_weights(self._experiment.hparams):
            weights *= examples["targets"][output][rows] @ np.array(by_class)
        return weights

    def _labelled(self, split: SplitName, output: str | None) -> tuple[Batch, Array]:
        """Return all examples of the split, and the positions of those that have the label."""
        if split not in self._splits:
            stored = self._data.splits[split]
            if split == "train" and self._experiment.problem.train_on_validation:
                stored = stored.joined(self._data.splits["validation"])
            self._splits[split], self._row_weights[split] = _read_whole(stored)
        examples = self._splits[split]
        rows = np.arange(len(next(iter(examples["targets"].values()))))
        for name, has_label in examples.get("known", {}).items():
            if output in (None, name):
                rows = rows[has_label[rows] > 0]
        return examples, rows


def _read_whole(split: Split) -> tuple[Batch, Array | None]:
    """Return all examples, and their weights if they have any."""
    size = min(max(_VALUES_READ_AT_ONCE // values_per_example(split.features), 1), split.examples)
    batches = list(EvaluationBatches(split, size))
    joined: Batch = keras.tree.map_structure(
        lambda *parts: np.concatenate(parts)[: split.examples],
        *(batch.tensors for batch in batches),
    )
    weights = [batch.weights for batch in batches if batch.weights is not None]
    return joined, np.concatenate(weights) if weights else None
