"""`explain`: what a saved model relies on, measured on labelled examples."""

from dataclasses import replace
from typing import TYPE_CHECKING

from tpuexp.core.errors import UserError
from tpuexp.core.events import Task, notify
from tpuexp.deploy.inference import Member, load_predictor
from tpuexp.deploy.placement import trainer_for
from tpuexp.training import runtime
from tpuexp.typing import JsonObject

if TYPE_CHECKING:
    from tpuexp.training.predictors import KerasPredictor

DEFAULT_EXAMPLES = 2000
MIN_EXAMPLES = 10


def explain(member: Member, examples: int) -> JsonObject:
    """Explain the run in its own metric, on a sample of up to `examples` of the split."""
    split, result = member.split, member.run.read_result()
    assert result
    if not split.labelled:
        raise UserError("These examples have no labels, and importance is measured by the score.")
    if min(examples, split.examples) < MIN_EXAMPLES:
        raise UserError(f"Shuffling a column says nothing with fewer than {MIN_EXAMPLES} examples.")
    hardware = runtime.connect(member.trainer or trainer_for(member.run))
    from tpuexp.evaluation import explanation
    from tpuexp.training.predictors import scoring_batch_size

    notify(f"Device: {hardware.description}")
    # Each example is scored many times, which makes larger batches worth their while.
    scored = 5 * min(examples, split.examples) * len(split.features.inputs)
    batch_size = scoring_batch_size(replace(split, examples=scored), hardware)
    predictor = load_predictor(member, hardware, batch_size)
    found = explanation.explain(list(predictor.parts(split)), split, result.metric, examples)
    return found | _saliency(member, predictor)


def _saliency(member: Member, predictor: "KerasPredictor") -> JsonObject:
    from tpuexp.evaluation.error_analysis import analyze_errors
    from tpuexp.evaluation.photo_mistakes import explained_output, saliency_of
    from tpuexp.evaluation.scoring import drop_padding
    from tpuexp.network.saved import load_model

    run, split = member.run, member.split
    if not (output := explained_output(split.features)):
        return {}
    with Task("Finding the mistakes"):
        batches = (drop_padding(*scored) for scored in predictor.score(split))
        analysis = analyze_errors(batches, split).get(output, {"mistakes": []})
        model = load_model(run.model_file, run.experiment().model, split.features, float32=True)
        return {"saliency": saliency_of(model, split, output, analysis)}
