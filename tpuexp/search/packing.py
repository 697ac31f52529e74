"""Decides how many of a study's trials may be open at once, so that its sampler still learns."""

import math

from tpuexp.catalog.learner import Learner
from tpuexp.core.errors import ConfigError
from tpuexp.search.plan import StudyPlan
from tpuexp.search.space import Choices
from tpuexp.training.packs.request import MAX_PACK, PackRequest

_ROUNDS = 4  # of drawing trials and learning from their scores, in a budget
_ASSUMED_TRIALS = 32  # if only search.timeout limits them
# The keys that reach the compiled step as tensors, or not at all.
_SAME_GRAPH = {
    *("learning_rate", "reference_batch_size", "batch_scaling", "schedule", "warmup", "decay"),
    *("momentum", "weight_decay", "clip_norm", "weight_averaging", "dropout", "label_smoothing"),
    *("epochs", "auto_steps", "patience", "goal", "class_weights"),
    *("max_backbone_rate", "layer_decay"),
}


def pack_request(plan: StudyPlan, *, prunes: bool, ended: int = 0) -> PackRequest | None:
    """Return None if the trials train one at a time. `ended` trials are done already."""
    search, experiment, seeds = plan.search, plan.experiment, len(plan.seeds)
    if search.pack == 1 or why_unpacked(plan):
        return None
    budget = plan.trials or _ASSUMED_TRIALS
    left = max(budget - ended, 1) if plan.trials else budget
    left = math.ceil(left / search.workers)
    if search.pack == "auto":
        learns = plan.uses_sampler and search.sampler not in ("random", "quasi_random")
        may_stop = search.target is not None or search.timeout is not None
        rounds = _ROUNDS if learns or prunes or may_stop else 1
        size = min(max(budget // rounds // search.workers, 1) * seeds, MAX_PACK)
    else:
        size = search.pack
    size, graphs = min(size, left * seeds), _graphs(plan)
    if graphs > size // seeds:  # too few trials of one round would meet another of their graph
        size = min(size, seeds)
    return PackRequest(
        size=size,
        graphs=int(graphs) if size > seeds else 1,
        runs=max(int(left / graphs), 1) * seeds,
        seeds=seeds,
        ends_early=prunes or _has_other_lengths(plan) or experiment.hparams.patience is not None,
        is_forced=search.pack != "auto",
    )


def why_unpacked(plan: StudyPlan) -> str:
    """Return why none of the study's trials can be packed, as far as its config tells."""
    trainer = plan.experiment.trainer
    if plan.portfolio:
        return "each trial of a portfolio has another model"
    if isinstance(plan.experiment.model, Learner):
        return f"model {plan.experiment.model.name} fits itself"
    if len(plan.experiment.stages) > 1:
        return "its hparams have several stages"
    if plan.search.trial_timeout:
        return "search.trial_timeout limits the time of one trial"
    if trainer.role() != "alone" or trainer.host_group():
        return "several hosts train each trial"
    return ""


def check_pack(plan: StudyPlan) -> None:
    if plan.search.pack not in ("auto", 1) and (reason := why_unpacked(plan)):
        raise ConfigError(
            f"search.pack={plan.search.pack} cannot hold here: {reason}.",
            "Leave search.pack out.",
            key="search.pack",
        )


def _graphs(plan: StudyPlan) -> float:
    """Count the graphs in the space. An interval of widths, say, has a new one for each trial."""
    return math.prod(
        len(parameter.domain.values) if isinstance(parameter.domain, Choices) else math.inf
        for parameter in plan.space.parameters
        if not (parameter.key.startswith("hparams.") and parameter.key.split(".")[1] in _SAME_GRAPH)
    )


def _has_other_lengths(plan: StudyPlan) -> bool:
    keys = {"hparams.epochs", "hparams.auto_steps", "hparams.patience", "hparams.goal"}
    return not keys.isdisjoint(plan.space.keys) or plan.experiment.hparams.goal is not None
