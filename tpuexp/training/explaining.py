"""Explains a model that has just been fitted, for its report, in a small share of its time."""

from itertools import islice

from tpuexp.catalog.trainer import Hardware
from tpuexp.config.experiment import Experiment
from tpuexp.data.prepare import with_extra_inputs
from tpuexp.data.shards import Prepared
from tpuexp.evaluation.explanation import explain_within, has_columns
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
