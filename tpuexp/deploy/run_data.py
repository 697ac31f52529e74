"""The examples to give a trained run: one of its own splits, or new data."""

from dataclasses import replace

from tpuexp.data.prepare import prepare
from tpuexp.data.shards import Split, load_prepared
from tpuexp.errors import UserError
from tpuexp.events import notify
from tpuexp.runs.run_folder import RunFolder


def own_split(run: RunFolder, name: str) -> Split:
    problem, trained_on = run.experiment().problem, run.manifest["data"]
    prepared = load_prepared(trained_on["key"])
    if prepared is None:
        try:
            prepared = prepare(problem, problem.open())
        except UserError as error:
            hint = "That is the run's own data. To use other data, give its path after the run."
            raise UserError(error.args[0], hint) from error
    if prepared.digest != trained_on["digest"]:
        raise UserError(
            f"The data has changed since {run.path} was trained, and with it the {name} split.",
            "Give the path of the examples to use, after the run.",
        )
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


def new_split(run: RunFolder, location: str, *, labelled: bool) -> Split:
    problem, features = run.experiment().problem, run.features()
    source = problem.open_new(location, features, labelled=labelled)
    prepared = prepare(problem, source)
    if "test" not in prepared.splits:
        raise UserError(f"There are no usable examples in {location}.")
    notify(f"Data: {source.description}, {prepared.splits['test'].examples:,} examples")
    return replace(prepared.splits["test"], features=features)
