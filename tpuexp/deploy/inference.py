"""`evaluate` and `predict`: a saved model over a split, streamed batch by batch."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from tpuexp.catalog.feature import Features, GeneratedFeature
from tpuexp.catalog.trainer import Hardware, Trainer
from tpuexp.core.errors import UserError
from tpuexp.core.events import Task, notify
from tpuexp.data.shards import Split, values_per_example
from tpuexp.deploy.placement import needs_float32, trainer_for
from tpuexp.runs.run_folder import RunFolder
from tpuexp.runs.spreadsheet import write_csv
from tpuexp.training import runtime

if TYPE_CHECKING:
    from tpuexp.data.batches import EvaluationBatch
    from tpuexp.evaluation.scoring import BatchPredictions, BatchScores

_BATCH_PER_REPLICA = 32
_VALUES_A_LARGE_BATCH = 65_536  # of small examples, when there are very many
_LARGEST_BATCH = 1024


class Member(NamedTuple):
    """One of the models whose scores are averaged, with the examples as it reads them."""

    run: RunFolder
    split: Split
    trainer: Trainer | None = None
    """In place of the one that the run would take."""
    keeps_precision: bool = False
    """Even where float32 suits the hardware better."""


def evaluate(members: Sequence[Member]) -> dict[str, float]:
    split = members[0].split
    if not split.labelled:
        raise UserError("These examples have no labels to score against. Use `tpuexp predict`.")
    if split.unlabelled:
        notify(f"{split.unlabelled:,} examples have no label, and are not scored.", warning=True)
    runtime.load_tensorflow(_trainer(members).environment())
    from tpuexp.evaluation.scoring import compute_metrics

    return compute_metrics(_outcomes(members, "Evaluating"), split.features)


def predictions(members: Sequence[Member], *, probabilities: bool) -> Iterator[Sequence[Any]]:
    """The names of the columns, and then a row for each example."""
    features = members[0].split.features
    unlabelled = [m._replace(split=replace(m.split, labelled=False)) for m in members]
    for number, batch in enumerate(_outcomes(unlabelled, "Predicting")):
        columns = _id_columns(features.id_columns, batch.ids)
        columns |= {name: f.decode(batch.scores[name]) for name, f in features.outputs.items()}
        for name, output in features.outputs.items() if probabilities else ():
            extra = output.probabilities(batch.scores[name])
            columns |= {features.metric_name(name, c): p for c, p in extra.items()}
        if number == 0:
            yield list(columns)
        yield from zip(*columns.values(), strict=True)


def predict(members: Sequence[Member], file: Path, *, probabilities: bool, verbatim: bool) -> None:
    rows = predictions(members, probabilities=probabilities)
    if escaped := write_csv(file, rows, verbatim=verbatim):
        notify(
            f"Put a ' before {escaped:,} cell{'s' * (escaped > 1)} that a spreadsheet would run as "
            "a formula. --verbatim leaves them as they are.",
            warning=True,
        )


def _id_columns(names: tuple[str, ...], ids: list[str]) -> dict[str, Any]:
    cells = [example.split(Features.id_separator, len(names) - 1) for example in ids]
    return {name: [row[position] for row in cells] for position, name in enumerate(names)}


def _trainer(members: Sequence[Member]) -> Trainer:
    return members[0].trainer or trainer_for(members[0].run)


def _outcomes(members: Sequence[Member], label: str) -> Iterator["BatchPredictions"]:
    hardware = runtime.connect(_trainer(members))
    from tpuexp.evaluation.scoring import drop_padding
    from tpuexp.training.objective import mean_scores, with_losses

    notify(f"Device: {hardware.description}")
    split = members[0].split
    if len(members) > 1 and any(
        isinstance(f, GeneratedFeature) for f in split.features.all.values()
    ):
        raise UserError("Generated text and sequences cannot be averaged. Leave out --average.")
    size = _batch_size(split) * hardware.replicas
    with Task(label, split.examples, "examples") as task:
        for each in zip(*(_scored(member, hardware, size) for member in members), strict=True):
            batch, scored = each[0]
            if any(other.ids != batch.ids for other, _ in each):
                raise UserError("These models read the data as different examples.")
            if each[1:]:
                mean = mean_scores([own.scores for _, own in each])
                scored = with_losses(split.features, batch.tensors, mean)
            task.advance(len(batch.ids))
            yield drop_padding(batch, scored)


def _batch_size(split: Split) -> int:
    affordable = _VALUES_A_LARGE_BATCH // values_per_example(split.features)
    return max(min(affordable, split.examples // 100, _LARGEST_BATCH), _BATCH_PER_REPLICA)


def _scored(
    member: Member, hardware: Hardware, size: int
) -> Iterator[tuple["EvaluationBatch", "BatchScores"]]:
    from tpuexp.data.batches import EvaluationBatches
    from tpuexp.evaluation.scoring import BatchScores
    from tpuexp.network.saved import load_model, split_model
    from tpuexp.training.engines.runners import runner, transforms_in_step
    from tpuexp.training.objective import Objective

    run, split = member.run, member.split
    float32 = needs_float32(run, hardware) and not member.keeps_precision
    with hardware.strategy.scope():
        whole = load_model(run.model_file, run.experiment().model, split.features, float32=float32)
    objective = Objective(split_model(whole, split.features), split.features)
    score = runner(objective.score, hardware, objective.variables)
    for batch in EvaluationBatches(split, size, in_step=transforms_in_step(hardware)):
        yield batch, BatchScores(**score(batch.tensors))
