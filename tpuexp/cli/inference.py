"""`tpuexp evaluate`, `predict` and `explain`, which run a trained model over a data set."""

import argparse
import json
import os
import re
import sys
from pathlib import Path

from tpuexp.catalog.problem import SPLITS
from tpuexp.cli.arguments import Parser, bounded, parse_problem_values, split_trainer_arguments
from tpuexp.core.errors import UserError
from tpuexp.data.budget import in_use
from tpuexp.deploy import explaining, inference
from tpuexp.deploy.inference import PARQUET_SUFFIXES, Member
from tpuexp.deploy.run_data import members_for
from tpuexp.deploy.submission import SampleSubmission
from tpuexp.report.summaries import display_path, show_explanation, show_metrics
from tpuexp.report.terminal import open_terminal
from tpuexp.runs.folder import readable_folder
from tpuexp.runs.overwriting import Input, check_destination
from tpuexp.typing import JsonObject


def evaluate(parser: Parser, arguments: list[str]) -> None:
    """Score a trained run on labelled examples."""
    _add_data_arguments(parser, "validation")
    parser.add_flag("--json", help="print only JSON on stdout")
    options = parser.parse(arguments)
    with open_terminal(sys.stderr if options.json else None) as terminal, in_use():
        members = _open_members(options, labelled=True)
        metrics, split = inference.evaluate(members), members[0].split
        if not options.json:
            show_metrics(terminal, {"value": metrics})
    if options.json:
        print(json.dumps({"examples": split.examples - split.unlabelled, "metrics": metrics}))


def predict(parser: Parser, arguments: list[str]) -> None:
    """Write a trained run's predictions to a CSV or Parquet file."""
    _add_data_arguments(parser, "test")
    parser.add_output("FILE", "the .csv or .parquet file to write")
    parser.add_flag("--probabilities", help="add a column with the probability of each class")
    parser.add_flag("--long", help="write a forecast with a row for each series and time")
    parser.add_argument(
        "--like", metavar="FILE", help="follow the columns and the row order of a sample submission"
    )
    parser.add_flag("--verbatim", help="do not escape cells that look like formulas")
    options = parser.parse(arguments)
    file = _writable(Path(options.output).expanduser().resolve())
    is_parquet = file.suffix.lower() in PARQUET_SUFFIXES
    if options.like and is_parquet:
        raise UserError("--like writes a CSV file. Give -o a .csv name.")
    if options.like:
        check_destination(file, [Input(options.like, "the sample submission", is_read_again=False)])
    sample = SampleSubmission.read(options.like) if options.like else None
    with open_terminal() as terminal, in_use():
        members = _open_members(options, labelled=False, output=file)
        if members[0].sample_submission and not (sample or is_parquet):
            sample = SampleSubmission.read(members[0].sample_submission)
        file.parent.mkdir(parents=True, exist_ok=True)
        inference.predict(
            members,
            file,
            probabilities=options.probabilities,
            verbatim=options.verbatim,
            long=options.long,
            sample=sample,
        )
        count = members[0].split.examples
        if options.long:
            count *= next(iter(members[0].split.features.outputs.values())).shape[0]
        count, how = (len(sample.rows), f", like {sample.name}") if sample else (count, "")
        terminal.line(f"Wrote {count:,} predictions to {display_path(file)}{how}", "bold")


def explain(parser: Parser, arguments: list[str]) -> None:
    """Measure how much a trained run's score depends on each column, by shuffling it.

    On the validation split, the result also goes into the run's report.
    """
    _add_data_arguments(parser, "validation", can_average=False)
    parser.add_argument(
        "--examples",
        type=bounded(int, explaining.MIN_EXAMPLES, 10**6),
        default=explaining.DEFAULT_EXAMPLES,
        metavar="N",
        help="the size of the sample (default: %(default)s)",
    )
    parser.add_flag("--json", help="print only JSON on stdout")
    options = parser.parse(arguments)
    with open_terminal(sys.stderr if options.json else None) as terminal, in_use():
        (member,) = _open_members(options, labelled=True)
        explanation = explaining.explain(member, options.examples)
        if not options.json:
            show_explanation(terminal, explanation)
        location = _positions(options)[1][0]
        if member.split_name == "validation" and "://" not in location:
            from tpuexp.report.page.render import add_explanation

            if file := add_explanation(readable_folder(location), member.run, explanation):
                more = ", with how the prediction moves" if explanation["dependence"] else ""
                terminal.line(f"This is now in {display_path(file)}{more}.")
    if options.json:
        print(json.dumps(explanation))


def _writable(file: Path) -> Path:
    folder = next(parent for parent in file.parents if parent.exists())
    if file.exists() and not file.is_file():
        raise UserError(f"Cannot write {file}: it is not a plain file.", "Give -o a file name.")
    if file.suffix.lower() not in (".csv", ".txt", "", *PARQUET_SUFFIXES) or file.name == "-":
        raise UserError(
            f"Predictions go to a CSV or Parquet file, not {file.name}.",
            "Give -o a .csv or .parquet name.",
        )
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise UserError(f"Cannot write {file}: {folder} is not a writable folder.")
    return file


def _add_data_arguments(parser: Parser, default_split: str, *, can_average: bool = True) -> None:
    parser.add_run()
    add = parser.add_argument
    add("data", nargs="?", metavar="DATA", help="new examples: a folder, file or database")
    parser.add_overrides("e.g. trainer=cpu, or how to read DATA")
    add("--split", choices=SPLITS, help=f"one of the run's own splits (default: {default_split})")
    if can_average:
        add("--average", type=int, metavar="N", help="average a sweep's best N models")
    parser.set_defaults(default_split=default_split, average=1)


def _positions(options: argparse.Namespace) -> tuple[JsonObject, list[str]]:
    """argparse cannot tell `trainer=cpu` from RUN or DATA, so the positions are assigned again."""
    given = [word for word in (options.run, options.data, *options.overrides) if word is not None]
    return split_trainer_arguments(given)


def _open_members(
    options: argparse.Namespace, *, labelled: bool, output: Path | None = None
) -> list[Member]:
    trainer, (run, *others) = _positions(options)
    has_data = others and not re.match(r"problem\.\w+=", others[0])
    data, split = others.pop(0) if has_data else None, options.split
    if (data or others) and split:
        raise UserError("Give either DATA or --split, not both.")
    if data in (*SPLITS, "val") and not Path(data).exists():
        data, split = None, "validation" if data == "val" else data
    reading = parse_problem_values(others)
    split, average = split or options.default_split, options.average
    return members_for(
        run,
        data,
        split,
        labelled=labelled,
        average=average,
        reading=reading,
        trainer=trainer,
        output=output,
    )
