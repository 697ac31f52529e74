"""`evaluate` and `predict`: a saved model over a split, streamed batch by batch."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from tpuexp.catalog.trainer import Hardware, Trainer
from tpuexp.core.errors import UserError
from tpuexp.core.events import Task, notify
from tpuexp.data.shards import Split
from tpuexp.deploy.placement import needs_float32, trainer_for
from tpuexp.deploy.submission import SampleSubmission
from tpuexp.evaluation.prediction_columns import as_rows, long_columns, prediction_columns
from tpuexp.runs.run_folder import RunFolder
from tpuexp.runs.spreadsheet import write_csv
from tpuexp.training import runtime
from tpuexp.typing import Array

if TYPE_CHECKING:
    import pyarrow as pa

    from tpuexp.evaluation.scoring import BatchPredictions
    from tpuexp.training.predictors import KerasPredictor

PARQUET_SUFFIXES = (".parquet", ".pq")


class Member(NamedTuple):
    """One of the models whose scores are averaged, with the examples as it reads them."""

    run: RunFolder
    split: Split
    trainer: Trainer | None = None
    """The trainer to use instead of the one that suits the run."""
    keeps_precision: bool = False
    """Whether to compute in the run's precision even where float32 suits the hardware better."""
    split_name: str = ""
    """Which of the run's own splits it is. New data counts as a test split."""
    sample_submission: str | None = None
    """The file that the examples come from, if it also says how to write their predictions."""


def evaluate(members: Sequence[Member]) -> dict[str, float]:
    split = members[0].split
    if not split.labelled:
        raise UserError("These examples have no labels to score against. Use `tpuexp predict`.")
    if split.unlabelled:
        notify(f"{split.unlabelled:,} examples have no label, and are not scored.", warning=True)
    runtime.load_tensorflow(_trainer(members).environment())
    from tpuexp.evaluation.scoring import compute_metrics

    return compute_metrics(_predict_batches(members, "Evaluating"), split)


def predictions(
    members: Sequence[Member], *, probabilities: bool, long: bool = False
) -> Iterator[Sequence[object]]:
    """Yield the names of the columns, and then a row for each example."""
    return as_rows(_columns(members, None, probabilities, long))


def typed_predictions(
    members: Sequence[Member], *, probabilities: bool, long: bool = False
) -> Iterator["pa.RecordBatch"]:
    """Yield the same columns as `predictions`, in the types of the data."""
    import pyarrow as pa

    from tpuexp.data.arrow_types import recorded_types
    from tpuexp.deploy.typed_columns import typed_output, with_typed_ids

    features = members[0].split.features
    kinds = recorded_types(features)

    def decode(name: str, scores: Array) -> pa.Array:
        return typed_output(features.outputs[name], scores, kinds.get(name))

    return with_typed_ids(
        map(pa.record_batch, _columns(members, decode, probabilities, long)), features
    )


def _columns(
    members: Sequence[Member],
    decode: Callable[[str, Array], Sequence[object]] | None,
    probabilities: bool,
    long: bool,
) -> Iterator[dict[str, Sequence[object]]]:
    features = members[0].split.features
    unlabelled = [m._replace(split=replace(m.split, labelled=False)) for m in members]
    for batch in _predict_batches(unlabelled, "Predicting"):
        if long:
            yield long_columns(features, batch.ids, batch.scores)
        else:
            yield prediction_columns(
                features, batch.ids, batch.scores, probabilities=probabilities, decode=decode
            )


def predict(
    members: Sequence[Member],
    file: Path,
    *,
    probabilities: bool,
    verbatim: bool,
    long: bool = False,
    sample: SampleSubmission | None = None,
) -> None:
    if file.suffix.lower() in PARQUET_SUFFIXES:
        from tpuexp.deploy.typed_columns import write_parquet

        write_parquet(file, typed_predictions(members, probabilities=probabilities, long=long))
        return
    rows = predictions(members, probabilities=probabilities or bool(sample), long=long)
    if sample:
        rows = sample.arrange(rows, members[0].split.features, probabilities=probabilities)
    if escaped := write_csv(file, rows, verbatim=verbatim):
        cells = "1 cell" if escaped == 1 else f"{escaped:,} cells"
        notify(
            f"Put a ' before {cells} that a spreadsheet would run as a formula. "
            "--verbatim leaves them as they are.",
            warning=True,
        )


def _trainer(members: Sequence[Member]) -> Trainer:
    return members[0].trainer or trainer_for(members[0].run)


def _predict_batches(members: Sequence[Member], label: str) -> Iterator["BatchPredictions"]:
    hardware = runtime.connect(_trainer(members))
    from tpuexp.evaluation.scoring import drop_padding
    from tpuexp.training.predictors import average_scores, scoring_batch_size

    notify(f"Device: {hardware.description}")
    batch_size = scoring_batch_size(members[0].split, hardware)
    with Task(label, members[0].split.examples, "examples") as task:
        loaded = [
            (load_predictor(member, hardware, batch_size), member.split) for member in members
        ]
        for batch, scores in average_scores(loaded):
            task.advance(len(batch.ids))
            yield drop_padding(batch, scores)


def load_predictor(member: Member, hardware: Hardware, batch_size: int) -> "KerasPredictor":
    from tpuexp.network.saved import load_model
    from tpuexp.training.predictors import KerasPredictor

    run, features = member.run, member.split.features
    float32 = needs_float32(run, hardware) and not member.keeps_precision
    with hardware.scope():
        model = load_model(run.model_file, run.experiment().model, features, float32=float32)
    return KerasPredictor(model, features, hardware, batch_size)
