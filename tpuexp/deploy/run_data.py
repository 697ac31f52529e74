"""Loads the examples for a trained run: one of its own splits, or new data."""

from dataclasses import replace
from pathlib import Path

from tpuexp.config.experiment import entry_from_config
from tpuexp.core.errors import UserError
from tpuexp.core.events import notify
from tpuexp.data.mismatches import warn_of_mismatches
from tpuexp.data.prepare import cached_shards
from tpuexp.data.query_results import sharing_fresh_results
from tpuexp.data.run_shards import prepared_for_model
from tpuexp.data.shards import Prepared, Split
from tpuexp.deploy.inference import Member
from tpuexp.deploy.placement import trainer_for
from tpuexp.runs.folder import readable_folder
from tpuexp.runs.overwriting import Input, check_destination, inputs_in
from tpuexp.runs.run_folder import RunFolder
from tpuexp.runs.sweep_folder import open_best_runs, open_run
from tpuexp.typing import JsonObject

_BYTES_LOOKED_AT = 1024


@sharing_fresh_results()
def members_for(
    location: str,
    data: str | None,
    split: str,
    *,
    labelled: bool,
    average: int = 1,
    reading: JsonObject | None = None,
    trainer: JsonObject | None = None,
    output: Path | None = None,
    ids: tuple[str, ...] | None = None,
) -> list[Member]:
    """Open a run, or a sweep's best few, each with `data` or else with its own `split`.

    `output` is the file that the caller will write, which must be none of those that are read.
    `ids` are columns of `data` that take the place of the run's own ids.
    """
    if average < 1:
        raise UserError("The number of models to average must be 1 or more.")
    folder = readable_folder(location, with_trials=average > 1)
    runs = open_best_runs(folder, average) if average > 1 else [open_run(folder)]
    reading = reading or {}
    if data is None and reading:
        problem = runs[0].experiment().problem.to_config()
        if "query" not in reading.keys() & problem.keys():
            raise UserError(f"problem.{min(reading)} says how to read DATA, and there is none.")
        data = problem["path"]  # another query on the run's own database
    if output:
        _check_output(output, folder, runs[0], data)
    chosen = trainer_for(runs[0], trainer)
    chosen.check()
    if len(runs) > 1:
        notify(f"Averaging {', '.join(str(run.path.relative_to(folder)) for run in runs)}")
    if data is None:
        prepared = [prepared_for_model(run, accepts_data=True) for run in runs]
        splits = [_split_of(run, own, split) for run, own in zip(runs, prepared, strict=True)]
        if splits[0].folds and splits[0].features.generates:
            raise UserError(
                f"{runs[0].path} keeps one fold's model, which trained on most of these examples.",
                "Its result.json and out_of_fold.csv have the out-of-fold results.",
            )
    else:
        prepared = [_new_data(run, data, reading, ids, labelled=labelled) for run in runs]
        splits, split = [new.splits["test"] for new in prepared], "test"
    sample = None
    if split == "test":
        sample = runs[0].experiment().problem._sample_submission(data)
        shares = runs[0].manifest["data"].get("mismatches", {})
        warn_of_mismatches(prepared[0].samples.get(split, {}), shares)
    pairs = zip(runs, splits, strict=True)
    return [
        Member(run, own, chosen, split_name=split, sample_submission=sample) for run, own in pairs
    ]


def _check_output(file: Path, folder: Path, run: RunFolder, data: str | None) -> None:
    inputs = [*inputs_in(folder), *inputs_in(run.path)]
    if data:
        reads_any_file = run.experiment().problem.reads_any_file
        inputs.insert(0, Input(data, "the data to predict", reads_any_file, is_read_again=False))
    check_destination(file, inputs)
    # A photo or a recording that the data names may lie anywhere, under any name.
    if file.is_file():
        with file.open("rb") as content:
            start = content.read(_BYTES_LOOKED_AT)
        if b"\0" in start and not start.startswith(b"PAR1"):
            raise UserError(
                f"{file} is not a table, and would be overwritten.", "Choose another -o."
            )


def own_split(run: RunFolder, name: str, *, accepts_data: bool = True) -> Split:
    return _split_of(run, prepared_for_model(run, accepts_data=accepts_data), name)


def _split_of(run: RunFolder, prepared: Prepared, name: str) -> Split:
    problem = run.experiment().problem
    if name not in prepared.splits:
        others = " or ".join(f"--split {other}" for other in prepared.splits)
        raise UserError(
            f"{run.path} has no {name} split.",
            f"Give the path of new data after the run, or {others}.",
        )
    notify(f"Data: the run's {name} split, {prepared.splits[name].examples:,} examples")
    if name == "train" or (name == "validation" and problem.train_on_validation):
        notify("The model was trained on these examples.", warning=True)
    return prepared.splits[name]


def _new_data(
    run: RunFolder,
    location: str,
    reading: JsonObject,
    ids: tuple[str, ...] | None,
    *,
    labelled: bool,
) -> Prepared:
    """Prepare new data with the run's features. `reading` overrides how the data is read."""
    config, allowed = run.experiment().problem.to_config(), run.experiment().problem.reading_keys
    for key in reading.keys() - allowed:
        raise UserError(
            f"problem.{key} cannot be changed for a trained run.",
            f"These can: {', '.join(allowed) or 'none'}.",
        )
    if "query" in reading:  # it goes with the new location, and is checked against that
        config["path"] = location
    problem = entry_from_config("problem", {**config, **reading})
    features = run.features() if ids is None else replace(run.features(), id_columns=ids)
    source = problem.open_new(location, features.by_column(), labelled=labelled)
    if features.columns:
        extended = replace(source.features, inputs=features.inputs, columns=features.columns)
        source = replace(source, features=extended)
    prepared = cached_shards(problem, source)
    if "test" not in prepared.splits:
        raise UserError(f"There are no usable examples in {location}.")
    notify(f"Data: {source.description}, {prepared.splits['test'].examples:,} examples")
    return prepared
