"""Calibrates a trained model and chooses its thresholds, on its validation predictions alone."""

import tempfile
from collections.abc import Mapping
from dataclasses import asdict, replace
from functools import partial
from itertools import starmap
from pathlib import Path
from typing import NamedTuple

import keras

from tpuexp.catalog.feature import Features
from tpuexp.catalog.model import Model
from tpuexp.catalog.trainer import Hardware
from tpuexp.core.events import Notice, emit, notify
from tpuexp.data.shards import Prepared, Split
from tpuexp.evaluation.calibration import Calibration, fit_calibration
from tpuexp.evaluation.scoring import BatchPredictions, BatchScores, compute_metrics, drop_padding
from tpuexp.evaluation.thresholds import class_examples, with_best_thresholds
from tpuexp.network.network import with_activations
from tpuexp.network.saved import inputs_and_scores, load_model
from tpuexp.training.predictors import Predictor
from tpuexp.training.stored_scores import (
    HeldOut,
    MergedPredictor,
    concatenated,
    with_labels,
)
from tpuexp.typing import JsonObject

Calibrations = Mapping[str, Calibration]


class PostProcessed(NamedTuple):
    predictor: Predictor
    data: Prepared
    """The same examples, with outputs that hold their thresholds."""
    metrics: dict[str, float]
    """The validation metrics, as the predictor now scores."""
    fitted: dict[str, JsonObject]
    """For `result.json`, each output's `calibration` and `threshold`."""


def post_process(
    predictor: Predictor, data: Prepared, model: Model, hardware: Hardware
) -> PostProcessed | None:
    """Return the predictor with what its outputs ask to be fitted, or None if none asks."""
    if not data.features._fitted_on_validation():
        return None
    scores = HeldOut(predictor, data, keeps_scores=True).scores
    split = data.splits["validation"]
    calibrations = _fit_calibrations(_predictions(split, scores["validation"]), data.features)
    scores = {
        name: _calibrated(own, data.splits[name], calibrations) for name, own in scores.items()
    }
    predictions = _predictions(split, scores["validation"])
    data = data.with_features(with_best_thresholds(predictions, data.features))
    fitted = _record(predictions, data, calibrations)
    build = partial(_build, predictor, model, data.features, calibrations)
    metrics = compute_metrics(predictions, data.splits["validation"])
    return PostProcessed(MergedPredictor(data, scores, build, hardware), data, metrics, fitted)


def _predictions(split: Split, scored: BatchScores) -> list[BatchPredictions]:
    return list(starmap(drop_padding, with_labels(split, scored)))


def _fit_calibrations(predictions: list[BatchPredictions], features: Features) -> Calibrations:
    return {
        name: fit_calibration(output._calibration_method, *examples)
        for name, output in features.outputs.items()
        if output._calibration_method and (examples := class_examples(predictions, name))
    }


def _calibrated(scored: BatchScores, split: Split, calibrations: Calibrations) -> BatchScores:
    """The other outputs keep their losses, since a generated one's needs teacher forcing."""
    if not calibrations:
        return scored
    changed = {name: own.apply(scored.scores[name]) for name, own in calibrations.items()}
    if not scored.losses:
        return BatchScores({**scored.scores, **changed})
    outputs = {name: split.features.outputs[name] for name in changed}
    split = replace(split, features=replace(split.features, outputs=outputs))
    losses = concatenated([batch.losses for batch in _predictions(split, BatchScores(changed))])
    return BatchScores({**scored.scores, **changed}, {**scored.losses, **losses})


def _build(
    predictor: Predictor, entry: Model, fitted: Features, calibrations: Calibrations
) -> tuple[keras.Model, Features]:
    """Return the model to save, whose raw scores are the calibrated ones, and its features."""
    settings = {name: output.network_settings() for name, output in fitted.outputs.items()}
    features = predictor.features.with_settings(settings)
    if isinstance(predictor, MergedPredictor):
        model = predictor.model
    else:  # a copy, since a sweep goes on to train the next trial with the same layers
        with tempfile.TemporaryDirectory(prefix="tpuexp-") as folder:
            predictor.save(file := Path(folder, "model.keras"))
            model = load_model(file, entry, features)
    inputs, scores = inputs_and_scores(model, features)
    for name, own in calibrations.items():
        scores[name] = keras.layers.Rescaling(own.scale, own.offset, dtype="float32")(scores[name])
    return with_activations(features, model.name, inputs, scores), features


def _record(
    predictions: list[BatchPredictions], data: Prepared, calibrations: Calibrations
) -> dict[str, JsonObject]:
    """Tell the user what was fitted, and return the same for the run's result."""
    fitted: dict[str, JsonObject] = {}
    source = "out-of-fold" if data.folds else "validation"
    for name in data.features._fitted_on_validation():
        if not class_examples(predictions, name):
            text = f"The {source} examples have only one class of {name}, so it is left"
            notify(f"{text} uncalibrated, and any threshold to be chosen at 0.5.", warning=True)
            continue
        output, lines = data.features.outputs[name], []
        fitted[name] = {}
        if calibration := calibrations.get(name):
            fitted[name]["calibration"] = asdict(calibration)
            lines.append(f"Calibrated {name} with {calibration}.")
        if metric := output._threshold_metric:
            fitted[name] |= {"threshold": output._threshold, "threshold_metric": metric}
            lines.append(f"Chose the threshold {output._threshold} for {name}, by its {metric}.")
        lines.append(f"That used the {source} predictions, whose scores are a little too good now.")
        emit(Notice("\n".join(lines), is_for_all_trials=False))
    return fitted
