"""The RUN and DATA arguments of `evaluate` and `predict`."""

import argparse
from pathlib import Path
from typing import Any

from tpuexp.catalog.problem import SPLITS
from tpuexp.cli.arguments import Parser, problem_values
from tpuexp.data.shards import Split
from tpuexp.deploy.inference import Member
from tpuexp.deploy.run_data import new_split, own_split
from tpuexp.errors import UserError
from tpuexp.events import notify
from tpuexp.runs.folder import readable_folder
from tpuexp.runs.run_folder import RunFolder
from tpuexp.runs.sweep_folder import open_best_runs, open_run


def add_arguments(parser: Parser, default_split: str) -> None:
    parser.add_argument("run", metavar="RUN", help="a run folder, or a sweep folder for its best")
    parser.add_argument("data", nargs="?", metavar="DATA", help="new examples: a folder or file")
    parser.add_argument(
        "overrides", nargs="*", metavar="KEY=VALUE", help="how to read DATA, if it is in doubt"
    )
    parser.add_argument(
        "--split", choices=SPLITS, help=f"one of the run's own splits (default: {default_split})"
    )
    parser.add_argument(
        "--average", type=int, default=1, metavar="N", help="of a sweep: its best N models' mean"
    )
    parser.set_defaults(default_split=default_split)


def open_data(options: argparse.Namespace, *, labelled: bool) -> list[Member]:
    if options.average < 1:
        raise UserError("--average takes how many models to average: 1 or more.")
    folder = readable_folder(options.run, with_trials=options.average > 1)
    runs = open_best_runs(folder, options.average) if options.average > 1 else [open_run(folder)]
    if len(runs) > 1:
        notify(f"Averaging {', '.join(str(run.path.relative_to(folder)) for run in runs)}")
    return [Member(run, _split(run, options, labelled=labelled)) for run in runs]


def _split(run: RunFolder, options: argparse.Namespace, *, labelled: bool) -> Split:
    data, split = options.data, options.split
    if data and split:
        raise UserError("Give either DATA or --split, not both.")
    if data in (*SPLITS, "val") and not Path(data).exists():
        data, split = None, "validation" if data == "val" else data
    if data:
        return new_split(run, data, _reading(run, options.overrides), labelled=labelled)
    return own_split(run, split or options.default_split)


def _reading(run: RunFolder, arguments: list[str]) -> dict[str, Any]:
    values = problem_values(arguments)
    allowed = run.experiment().problem.reading_keys
    for key in values.keys() - allowed:
        raise UserError(
            f"problem.{key} cannot be changed for a trained run.",
            f"These can: {', '.join(allowed) or 'none'}.",
        )
    return values
