"""What a run needs from a learner, and the adapter for models that fit themselves."""

import math
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Literal, Protocol

import numpy as np

from tpuexp.catalog.callback import Callback, TrainingRun
from tpuexp.catalog.feature import Features
from tpuexp.catalog.learner import Learner
from tpuexp.config.experiment import Experiment
from tpuexp.config.hparams import HParams
from tpuexp.core.context import timed
from tpuexp.core.errors import ConfigError, UserError, some
from tpuexp.core.events import Task, notify
from tpuexp.data.batches import EvaluationBatches
from tpuexp.data.shards import Prepared
from tpuexp.data.stacks import unstacked
from tpuexp.evaluation.scoring import compute_metrics, drop_padding
from tpuexp.network.network import NetworkSpec, fitted_model
from tpuexp.network.saved import load_model
from tpuexp.runs.result import RunResult
from tpuexp.training.loop import Stopped
from tpuexp.training.predictors import KerasPredictor, Predictor, scoring_batch_size
from tpuexp.training.session import Session
from tpuexp.typing import Array, Tensor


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
        self._check_settings()
        for callback in self._callbacks:
            callback.on_start(run)

        def fit_scores(inputs: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
            train_on_validation = self._experiment.problem.train_on_validation
            return learner.fit(_TrainingData(data, inputs, train_on_validation), run)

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

    def _check_settings(self) -> None:
        name, defaults = self._experiment.model.name, asdict(HParams())
        if self._session.hosts.count > 1 or self._experiment.trainer.role() != "alone":
            raise ConfigError(f"Model {name} is fitted on one machine only.", key="trainer")
        hparams = asdict(self._experiment.hparams)
        if changed := [f"hparams.{key}" for key in hparams if hparams[key] != defaults[key]]:
            notify(f"Model {name} fits itself, so tpuexp ignores {some(changed)}.", warning=True)


@dataclass(frozen=True)
class _TrainingData:
    """The implementation of `tpuexp.TrainingData`."""

    prepared: Prepared
    inputs: Mapping[str, Tensor]
    train_on_validation: bool

    @property
    def features(self) -> Features:
        return self.prepared.features

    def arrays(
        self, split: Literal["train", "validation"]
    ) -> tuple[dict[str, Array], dict[str, Array]]:
        examples = self.prepared.splits[split]
        if split == "train" and self.train_on_validation:
            examples = examples.joined(self.prepared.splits["validation"])
        columns: dict[str, list[Array]] = {name: [] for name in self.features.inputs}
        labels: dict[str, list[Array]] = {name: [] for name in self.features.outputs}
        for batch in EvaluationBatches(examples, batch_size=256):
            rows = np.arange(len(batch.ids))  # without the padding
            for has_label in batch.tensors.get("known", {}).values():
                rows = rows[np.asarray(has_label)[rows] > 0]
            arrays = {key: np.asarray(v)[rows] for key, v in batch.tensors["inputs"].items()}
            by_name = unstacked(arrays, self.features.inputs, lambda stack: stack.swapaxes(0, 1))
            for name, parts in columns.items():
                parts.append(by_name[name])
            for name, parts in labels.items():
                parts.append(np.asarray(batch.tensors["targets"][name])[rows])
        inputs = {name: np.concatenate(parts) for name, parts in columns.items()}
        return inputs, {name: np.concatenate(parts) for name, parts in labels.items()}
