"""`evaluate` and `predict`: a saved model over a split, streamed batch by batch."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tpuexp.catalog.feature import Features
from tpuexp.catalog.lookup import find
from tpuexp.data.shards import Split
from tpuexp.errors import UserError
from tpuexp.events import Task, notify
from tpuexp.runs.run_folder import RunFolder
from tpuexp.runs.spreadsheet import write_csv
from tpuexp.training import runtime

if TYPE_CHECKING:
    from tpuexp.training.evaluation import Outcomes

_BATCH_PER_REPLICA = 32


def evaluate(run: RunFolder, split: Split) -> dict[str, float]:
    if not split.labelled:
        raise UserError("These examples have no labels to score against. Use `tpuexp predict`.")
    if split.unlabelled:
        notify(f"{split.unlabelled:,} examples have no label, and are not scored.", warning=True)
    runtime.load_tensorflow(_trainer(run).environment())
    from tpuexp.training.evaluation import metrics_of

    return metrics_of(_outcomes(run, split, "Evaluating"), split.features)


def predict(
    run: RunFolder, split: Split, file: Path, *, probabilities: bool, verbatim: bool
) -> None:
    def rows() -> Iterator[Any]:
        for number, batch in enumerate(
            _outcomes(run, replace(split, labelled=False), "Predicting")
        ):
            columns = _id_columns(split.features.id_columns, batch.ids)
            outputs = split.features.outputs
            columns |= {name: output.decode(batch.scores[name]) for name, output in outputs.items()}
            for name, output in outputs.items() if probabilities else ():
                extra = output.probabilities(batch.scores[name])
                columns |= {split.features.metric_name(name, c): p for c, p in extra.items()}
            if number == 0:
                yield list(columns)
            yield from zip(*columns.values(), strict=True)

    if escaped := write_csv(file, rows(), verbatim=verbatim):
        notify(
            f"Put a ' before {escaped:,} cell{'s' * (escaped > 1)} that a spreadsheet would run as "
            "a formula. --verbatim leaves them as they are.",
            warning=True,
        )


def _id_columns(names: tuple[str, ...], ids: list[str]) -> dict[str, Any]:
    cells = [example.split(Features.id_separator, len(names) - 1) for example in ids]
    return {name: [row[position] for row in cells] for position, name in enumerate(names)}


def _trainer(run: RunFolder) -> Any:
    """A run predicts wherever it is copied to, so only a choice of the CPU is kept."""
    return find("trainer", "cpu" if run.experiment().trainer.name == "cpu" else "auto")()


def _outcomes(run: RunFolder, split: Split, label: str) -> Iterator["Outcomes"]:
    hardware = runtime.connect(_trainer(run))
    from tpuexp.data.batches import EvaluationBatches
    from tpuexp.training.engine import Scored
    from tpuexp.training.evaluation import outcomes
    from tpuexp.training.network import load_views
    from tpuexp.training.objective import Objective
    from tpuexp.training.runners import runner

    with hardware.strategy.scope():
        views = load_views(run.model_file, run.experiment().model, split.features)
    objective = Objective(views, split.features)
    score = runner(objective.score, hardware, objective.variables)
    batches = EvaluationBatches(split, _BATCH_PER_REPLICA * hardware.replicas)
    with Task(label, split.examples, "examples") as task:
        for batch in outcomes(lambda tensors: Scored(**score(tensors)), batches):
            task.advance(len(batch.ids))
            yield batch
