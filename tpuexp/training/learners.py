"""What a run needs from a learner, and the adapter for models that fit themselves."""

import math
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from itertools import starmap
from pathlib import Path
from typing import Protocol

import keras

from tpuexp.catalog.callback import Callback, TrainingRun
from tpuexp.catalog.learner import Learner
from tpuexp.catalog.trainer import Hardware
from tpuexp.config.experiment import Experiment
from tpuexp.config.hparams import HParams
from tpuexp.core.context import timed
from tpuexp.core.errors import ConfigError, UserError, some
from tpuexp.core.events import Task, notify
from tpuexp.data.shards import Prepared, Split
from tpuexp.evaluation.sample import Part
from tpuexp.evaluation.scoring import drop_padding
from tpuexp.evaluation.thresholds import validation_metrics
from tpuexp.network.network import NetworkSpec, fitted_model
from tpuexp.network.saved import load_model
from tpuexp.runs.result import RunResult
from tpuexp.training.loop import Stopped
from tpuexp.training.predictors import KerasPredictor, Predictor, ScoredBatches
from tpuexp.training.session import Session
from tpuexp.training.training_data import TrainingArrays
from tpuexp.typing import Tensor

_BATCH_SIZE = 256  # the same for every fold and trial, which can then share what is compiled


class RunLearner(Protocol):
    """Fits one run's model. It knows nothing of `result.json` or the report."""

    def fit(self, data: Prepared, run: TrainingRun) -> Predictor: ...

    def add_progress(self, result: RunResult) -> RunResult:
        """Add the validation metrics and whatever else it has reached, even if `fit` raised."""


def validate(
    score: Callable[[Split], ScoredBatches], data: Prepared, metric: str
) -> dict[str, float]:
    split = data.splits["validation"]
    metrics = validation_metrics(starmap(drop_padding, score(split)), split)
    if metric not in metrics and math.isfinite(metrics["loss"]):
        raise UserError(
            f"{metric} is undefined on the validation split, whose labels are all alike.",
            f"{data.how_to_validate_more}, or choose another problem.metric.",
        )
    return metrics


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

        arrays = TrainingArrays(data, self._experiment)

        def fit_scores(inputs: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
            arrays.inputs = inputs
            return learner.fit(arrays, run)

        with Task(f"Fitting {learner.name}"), timed("computing"):
            spec = NetworkSpec(learner, data.features, unfreeze="all", train_batch_norm=False)
            model = fitted_model(spec, self._experiment.seed, fit_scores)
        self._warn_of_ignored(arrays)
        is_built_in = type(learner).__module__.startswith("tpuexp.")
        if not (is_built_in and hardware.kind == "cpu" and hardware.replicas == 1):
            model = self._saved_and_loaded(model, data)
        self._parameters = int(model.count_params())
        with timed("evaluating"):
            predictor = _FittedPredictor(model, data, arrays, hardware)
            metrics = validate(predictor.score, data, run.metric)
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

    def _saved_and_loaded(self, model: keras.Model, data: Prepared) -> keras.Model:
        """This puts the weights on the devices, and makes a plugin's scores those of its file."""
        with tempfile.TemporaryDirectory() as folder:
            model.save(path := Path(folder, "model.keras"))
            with self._session.hardware.scope():
                return load_model(path, self._experiment.model, data.features)

    def _warn_of_ignored(self, arrays: TrainingArrays) -> None:
        name, defaults = self._experiment.model.name, asdict(HParams())
        hparams = asdict(self._experiment.hparams)
        if arrays.has_given_weights:
            del hparams["class_weights"]
        elif arrays.features.sample_weight:
            text = f"Model {name} ignores problem.sample_weight, which weighs only its metrics."
            notify(text, warning=True)
        if changed := [f"hparams.{key}" for key in hparams if hparams[key] != defaults[key]]:
            notify(f"Model {name} fits itself, so tpuexp ignores {some(changed)}.", warning=True)


class _FittedPredictor(KerasPredictor):
    """Scores the validation split once, from memory, however often it is asked for."""

    def __init__(
        self, model: keras.Model, data: Prepared, arrays: TrainingArrays, hardware: Hardware
    ) -> None:
        super().__init__(model, data.features, hardware, _BATCH_SIZE * hardware.replicas)
        self._validation = data.splits["validation"]
        self._scored = [
            (batch, self._score_batch(None, batch.tensors))
            for batch in arrays.validation_batches(self._batch_size)
        ]

    def score(self, split: Split) -> ScoredBatches:
        return iter(self._scored) if split is self._validation else super().score(split)

    def parts(self, split: Split) -> Iterator[Part]:
        if split is not self._validation:
            return super().parts(split)
        batches = [batch for batch, _ in self._scored]
        return iter([Part(split, batches, partial(self._score_batch, None))])
