"""Explains a model that has just been fitted, for its report, in a small share of its time."""

from itertools import islice

import keras

from tpuexp.catalog.feature import Features
from tpuexp.catalog.trainer import Hardware
from tpuexp.config.experiment import Experiment
from tpuexp.data.prepare import with_extra_inputs
from tpuexp.data.shards import Prepared
from tpuexp.evaluation.explanation import explain_within, has_columns
from tpuexp.evaluation.photo_mistakes import explained_output, saliency_of
from tpuexp.network.saved import load_model
from tpuexp.runs.run_folder import RunFolder
from tpuexp.training.predictors import KerasPredictor, Predictor, TrainedNetwork
from tpuexp.training.stored_scores import MergedPredictor
from tpuexp.typing import JsonObject

_SHARE, _MIN_SECONDS, _MAX_SECONDS = 0.1, 1.0, 5.0
_BATCH_SIZE = 256


def quick_explanation(
    predictor: Predictor,
    experiment: Experiment,
    data: Prepared,
    metric: str,
    hardware: Hardware,
    run_seconds: float,
) -> JsonObject | None:
    """Return None unless it is a table's model, and one that is quick enough to explain."""
    if not has_columns(data.features) or (data.folds and data.features.generates):
        return None
    if isinstance(predictor, MergedPredictor):
        data = with_extra_inputs(experiment, data, predictor.features)
        size = _BATCH_SIZE * hardware.replicas
        predictor = KerasPredictor(predictor.model, data.features, hardware, size)
    assert isinstance(predictor, KerasPredictor | TrainedNetwork)
    split = data.splits["validation"]
    # The first fold stands for all, since each would have to be traced.
    parts = list(islice(predictor.parts(split), 1))
    seconds = min(max(_SHARE * run_seconds, _MIN_SECONDS), _MAX_SECONDS)
    return explain_within(parts, split, metric, seconds)


def quick_saliency(
    folder: RunFolder, experiment: Experiment, data: Prepared, features: Features
) -> list[JsonObject]:
    """Map the saved model's mistakes. JAX would compile for that, while its chips are paid for."""
    output = explained_output(features)
    analysis = folder.read("findings.json").get("outputs", {}).get(output)
    if not (output and analysis and analysis["mistakes"]) or keras.backend.backend() == "jax":
        return []
    split = with_extra_inputs(experiment, data, features).splits["validation"]
    model = load_model(folder.model_file, experiment.model, features, float32=True)
    return saliency_of(model, split, output, analysis)
