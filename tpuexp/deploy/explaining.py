"""`explain`: what a saved model relies on, measured on labelled examples."""

from dataclasses import replace

from tpuexp.core.errors import UserError
from tpuexp.core.events import notify
from tpuexp.deploy.inference import Member, load_predictor
from tpuexp.deploy.placement import trainer_for
from tpuexp.training import runtime
from tpuexp.typing import JsonObject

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
    parts = list(load_predictor(member, hardware, batch_size).parts(split))
    return explanation.explain(parts, split, result.metric, examples)
